"""Varints, protobuf's wire format and CRC-32C, which TensorFlow and Orbax build on."""

from collections.abc import Iterator
from typing import BinaryIO

from ckptflow.formats.common.damage import MAX_STATE_BYTES, corrupt, truncated


class Cursor:
    def __init__(self, data: bytes) -> None:
        self.data = data
        self.position = 0

    @property
    def remaining(self) -> int:
        return len(self.data) - self.position

    def take(self, count: int) -> bytes:
        if not 0 <= count <= self.remaining:
            raise truncated("a record breaks off")
        self.position += count
        return self.data[self.position - count : self.position]

    def varint(self) -> int:
        value = 0
        for index, byte in enumerate(self.data[self.position : self.position + 10]):
            value |= (byte & 0x7F) << (7 * index)
            if byte < 0x80:
                self.position += index + 1
                return value
        raise truncated("a record breaks off") if self.remaining < 10 else corrupt("bad number")

    def varints(self, count: int) -> list[int]:
        return [self.varint() for _ in range(count)]


def protobuf_fields(data: bytes) -> Iterator[tuple[int, int | bytes]]:
    """The top-level fields of a message, by number."""
    cursor = Cursor(data)
    while cursor.remaining:
        number, wire_type = divmod(cursor.varint(), 8)
        if number == 0 or wire_type not in (0, 1, 2, 5):
            raise corrupt("not a protocol buffer")
        if wire_type == 0:
            yield number, cursor.varint()
        elif wire_type == 2:
            yield number, cursor.take(cursor.varint())
        else:
            yield number, int.from_bytes(cursor.take(8 if wire_type == 1 else 4), "little")


def crc32c(data: bytes, previous: int = 0) -> int:
    import google_crc32c

    return int(google_crc32c.extend(previous, data))


def check_protobuf(file: BinaryIO, size: int) -> None:
    if size <= MAX_STATE_BYTES:  # a graph with constants in it is too large to hold for a check
        for _ in protobuf_fields(file.read(size)):
            pass
