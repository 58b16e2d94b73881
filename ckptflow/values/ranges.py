"""A file, or a part of one, through nothing but a source's `read_range`."""

import io
from typing import TYPE_CHECKING, BinaryIO

from ckptflow.sources.base import FileSource

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

SHRANK = "it is shorter than when it was found"
_READ_WHOLE = 1 << 16  # in one read, where seeking about in a zip would take several


class SourceError(Exception):
    """No `OSError`, which zipfile would report as damage to the file."""


def open_range(source: FileSource, location: str, start: int, size: int) -> BinaryIO:
    file = io.BufferedReader(_Range(source, location, start, size))
    return io.BytesIO(file.read(size)) if size <= _READ_WHOLE else file


class _Range(io.RawIOBase):
    def __init__(self, source: FileSource, location: str, start: int, size: int) -> None:
        self._source, self._location = source, location
        self._start, self._size = start, size
        self._position = 0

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
        if count <= 0:
            return 0
        start = self._start + self._position
        try:
            data = b"".join(self._source.read_range(self._location, start, count, count))
        except Exception as error:
            raise SourceError(cause_of(error)) from error
        if len(data) < count:
            raise SourceError(SHRANK)
        view[:count] = data
        self._position += count
        return count


def cause_of(error: Exception) -> str:
    text = error.strerror if isinstance(error, OSError) else None
    return text or str(error) or type(error).__name__
