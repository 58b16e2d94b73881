"""A part of a file as a file, so that a large tensor is not read into memory."""

import io
from collections.abc import Callable
from typing import IO, TYPE_CHECKING, BinaryIO

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer


def read_from(file: IO[bytes], offset: int, count: int) -> bytes:
    file.seek(offset)
    return file.read(count)


def open_slice(file: IO[bytes], offset: int, length: int) -> BinaryIO:
    return io.BufferedReader(Window(length, lambda at, count: read_from(file, offset + at, count)))


class Window(io.RawIOBase):
    """`read` takes an offset and a count, which stay within `size`."""

    def __init__(self, size: int, read: Callable[[int, int], bytes]) -> None:
        self._size, self._read, self._position = size, read, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._size)[whence])
        return self._position

    def readinto(self, buffer: "WriteableBuffer") -> int:
        view = memoryview(buffer)
        count = min(len(view), self._size - self._position)
        data = self._read(self._position, count) if count > 0 else b""
        view[: len(data)] = data
        self._position += len(data)
        return len(data)
