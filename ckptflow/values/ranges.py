"""A file, or a part of one, through nothing but a source's `read_range`."""

import io
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, BinaryIO, NamedTuple, Protocol

from ckptflow.formats.common.damage import MIB, DamageError, corrupt
from ckptflow.formats.containers.slices import Window

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

SHRANK = "it is shorter than when it was found"
_READ_WHOLE = 1 << 16  # in one read, where seeking about in a zip would take several


class SourceError(Exception):
    """No `OSError`, which zipfile would report as damage to the file."""


class Ranges(Protocol):
    def read_range(
        self, location: str, start: int, size: int, chunk_size: int
    ) -> Iterator[bytes]: ...


class Region(NamedTuple):
    """Bytes that can be read at any time."""

    source: Ranges
    location: str
    start: int
    size: int
    is_plain: bool = False  # `start` is their place in the file whose layout is being made

    def part(self, start: int, size: int) -> "Region":
        if not 0 <= start <= start + size <= self.size:
            raise corrupt("it refers to bytes that lie outside it")
        return self._replace(start=self.start + start, size=size)

    def file(self) -> BinaryIO:
        if self.size <= _READ_WHOLE:
            return io.BytesIO(self.read())
        return io.BufferedReader(Window(self.size, lambda at, count: self.part(at, count).read()))

    def read(self) -> bytes:
        return b"".join(self.chunks(self.size))

    def at_hand(self) -> "Region":
        """If it is small, it is read now and never again."""
        if self.size > _READ_WHOLE:
            return self
        return self._replace(source=_Held(self.read(), self.start))

    def head(self, count: int) -> bytes:
        return self.part(0, min(count, self.size)).read()

    def chunks(self, chunk_size: int = MIB) -> Iterator[bytes]:
        left = self.size
        try:
            if left:
                for chunk in self.source.read_range(self.location, self.start, left, chunk_size):
                    left -= len(chunk)
                    yield chunk
        except DamageError:
            raise
        except Exception as error:
            raise SourceError(cause_of(error)) from error
        if left:
            raise SourceError(SHRANK)


class _Held(NamedTuple):
    data: bytes
    base: int = 0

    def read_range(self, location: str, start: int, size: int, chunk_size: int) -> Iterator[bytes]:
        start -= self.base
        for first in range(start, start + size, chunk_size):
            yield self.data[first : min(first + chunk_size, start + size)]


def region_of(data: bytes) -> Region:
    return Region(_Held(data), "", 0, len(data))


def open_range(source: Ranges, location: str, start: int, size: int) -> BinaryIO:
    return Region(source, location, start, size).file()


def open_stream(chunks: Iterable[bytes]) -> BinaryIO:
    """To be read once, from start to end."""
    return io.BufferedReader(_Stream(iter(chunks)))


class _Stream(io.RawIOBase):
    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks, self._rest = chunks, memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: "WriteableBuffer") -> int:
        view = memoryview(buffer)
        self._rest = self._rest or memoryview(next(filter(None, self._chunks), b""))
        count = min(len(view), len(self._rest))
        view[:count], self._rest = self._rest[:count], self._rest[count:]
        return count


def cause_of(error: Exception) -> str:
    text = error.strerror if isinstance(error, OSError) else None
    return text or str(error) or type(error).__name__
