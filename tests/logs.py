"""Event files with chosen times. Those of real writers are in tests/data/logs."""

import struct

from tests.formats.builders import _masked_crc, varint


def _field(number, data):
    return varint(number << 3 | 2) + varint(len(data)) + data


def _record(time, rest):
    data = b"\x09" + struct.pack("<d", time) + rest
    length = struct.pack("<Q", len(data))
    return length + _masked_crc(length) + data + _masked_crc(data)


def event_file(rows):
    """Each row is a step, a time and its values."""
    records = [_record(rows[0][1], _field(3, b"brain.Event:2"))]
    for step, time, values in rows:
        for tag, value in values.items():
            scalar = _field(1, tag.encode()) + b"\x15" + struct.pack("<f", value)
            records.append(_record(time, b"\x10" + varint(step) + _field(5, _field(1, scalar))))
    return b"".join(records)
