"""MessagePack, in which Flax keeps a tree of arrays."""

from typing import BinaryIO

from ckptflow.formats.common.damage import LimitError, corrupt, require_size
from ckptflow.formats.common.reader import read_at

_MAX_MSGPACK_ITEMS = 5_000_000
# Type byte -> the width of its length field, and the bytes that follow besides that length.
_MSGPACK_BLOBS = {
    **{0xC4 + i: (1 << i, 0) for i in range(3)},
    **{0xC7 + i: (1 << i, 1) for i in range(3)},
    **{0xD9 + i: (1 << i, 0) for i in range(3)},
    **{first + i: (0, 1 << i) for first in (0xCC, 0xD0) for i in range(4)},
    **{0xD4 + i: (0, 1 + (1 << i)) for i in range(5)},
    **{0xA0 + i: (0, i) for i in range(32)},
    0xCA: (0, 4),
    0xCB: (0, 8),
}


def is_msgpack_map(head: bytes) -> bool:
    return bool(head) and (0x81 <= head[0] <= 0x8F or head[0] in (0xDE, 0xDF))


def check_msgpack(file: BinaryIO, size: int) -> set[bytes]:
    """Steps over every value without reading the arrays. Returns the short strings met."""
    strings: set[bytes] = set()
    position, pending = 0, 1
    for _ in range(_MAX_MSGPACK_ITEMS):
        if not pending:
            require_size(size, position, "its content")
            return strings
        head = read_at(file, position, 1, size) + file.read(32)
        code = head[0]
        position, pending = position + 1, pending - 1
        if code in _MSGPACK_BLOBS:
            width, extra = _MSGPACK_BLOBS[code]
            position += width + extra + int.from_bytes(head[1 : 1 + width], "big")
            if 0xA0 <= code <= 0xBF:
                strings.add(head[1 : 1 + extra])
        elif 0x80 <= code <= 0x9F:
            pending += (code & 0x0F) * (2 if code < 0x90 else 1)
        elif 0xDC <= code <= 0xDF:
            width = 4 if code & 1 else 2
            position += width
            pending += int.from_bytes(head[1 : 1 + width], "big") * (2 if code >= 0xDE else 1)
        elif code == 0xC1:
            raise corrupt("not valid MessagePack")
    raise LimitError("the MessagePack content", _MAX_MSGPACK_ITEMS, "items")
