"""A part of a file as a file, so that a large tensor is not read into memory."""

import io
from typing import IO, TYPE_CHECKING, BinaryIO

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer


def open_slice(file: IO[bytes], offset: int, length: int) -> BinaryIO:
    return io.BufferedReader(_Slice(file, offset, length))


class Window(io.RawIOBase):
    """Keeps the position in a known number of bytes. A subclass reads them."""

    def __init__(self, size: int) -> None:
        self._size, self._position = size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._size)[whence])
        return self._position


class _Slice(Window):
    def __init__(self, file: IO[bytes], offset: int, length: int) -> None:
        super().__init__(length)
        self._file, self._offset = file, offset

    def readinto(self, buffer: "WriteableBuffer") -> int:
        view = memoryview(buffer)
        self._file.seek(self._offset + self._position)
        data = self._file.read(max(0, min(len(view), self._size - self._position)))
        view[: len(data)] = data
        self._position += len(data)
        return len(data)
