"""MessagePack, in which Flax keeps a tree of arrays."""

import re
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

from ckptflow.formats.common.damage import LimitError, corrupt, require_size
from ckptflow.formats.common.reader import read_at

_MAX_MSGPACK_ITEMS = 5_000_000
_HEAD_BYTES = 200  # enough for a key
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
    """One whose first key is a short text."""
    return bool(re.match(rb"(?s)(?:[\x81-\x8f]|\xde..|\xdf....)(?:[\xa1-\xbf]|\xd9.)[ -~]", head))


class Item(NamedTuple):
    """One value, without those that it contains."""

    code: int  # the type byte
    start: int  # of what follows the type and the length
    size: int
    head: bytes  # the first bytes from there, if they were at hand
    children: int  # a map has two for each entry

    @property
    def is_map(self) -> bool:
        return 0x80 <= self.code <= 0x8F or self.code in (0xDE, 0xDF)

    @property
    def is_text(self) -> bool:
        return 0xA0 <= self.code <= 0xBF or 0xD9 <= self.code <= 0xDB

    @property
    def is_extension(self) -> bool:
        """Its first byte is its type."""
        return 0xC7 <= self.code <= 0xC9 or 0xD4 <= self.code <= 0xD8

    @property
    def number(self) -> int | None:
        """Its value, if it is a whole number and not negative."""
        if 0xCC <= self.code <= 0xCF:
            return int.from_bytes(self.head, "big")
        return self.code if self.code < 0x80 else None


def items_of(file: BinaryIO, position: int, size: int) -> Iterator[Item]:
    """Those of the one value that lies between `position` and `size`. Arrays are stepped over."""
    pending = 1
    for _ in range(_MAX_MSGPACK_ITEMS):
        if not pending:
            require_size(size, position, "its content")
            return
        head = read_at(file, position, 1, size) + file.read(_HEAD_BYTES)
        code, width, length, children = head[0], 0, 0, 0
        if code in _MSGPACK_BLOBS:
            width, extra = _MSGPACK_BLOBS[code]
            length = extra + int.from_bytes(head[1 : 1 + width], "big")
        elif 0x80 <= code <= 0x9F:
            children = (code & 0x0F) * (2 if code < 0x90 else 1)
        elif 0xDC <= code <= 0xDF:
            width = 4 if code & 1 else 2
            children = int.from_bytes(head[1 : 1 + width], "big") * (2 if code >= 0xDE else 1)
        elif code == 0xC1:
            raise corrupt("not valid MessagePack")
        start = position + 1 + width
        yield Item(code, start, length, head[1 + width : 1 + width + length], children)
        position, pending = start + length, pending - 1 + children
    raise LimitError("the MessagePack content", _MAX_MSGPACK_ITEMS, "items")


def check_msgpack(file: BinaryIO, size: int) -> set[bytes]:
    """Returns the short strings met."""
    return {item.head for item in items_of(file, 0, size) if 0xA0 <= item.code <= 0xBF}
