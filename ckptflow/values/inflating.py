"""Deflated bytes to seek in: a gzipped file, or a compressed member of a zip."""

import threading
from collections import deque
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

from zlib_ng import zlib_ng

from ckptflow import pulse
from ckptflow.formats.common.damage import MIB, DamageError
from ckptflow.values.ranges import Region

GZIP_MAGIC = b"\x1f\x8b"
_GZIP, _RAW = 31, -15
_STEP = 1 << 15  # of input. A copy of the inflater keeps what it has not used of it.
_SPACED_MARKS, _RECENT_MARKS = 128, 16


class InflateError(DamageError):
    def __init__(self, cause: str = "its compressed data break off") -> None:
        super().__init__("corrupt", cause)


class _Mark(NamedTuple):
    """Where a block of the output begins."""

    position: int  # in the input
    inflater: Any  # None at the start of a stream
    crc: int  # of the output so far


def gunzipped(region: Region) -> Region:
    """It has to be inflated once to learn its size."""
    inflated, size = _Inflated(region, _GZIP), 0
    while size % MIB == 0 and (block := _block(inflated, size // MIB)):
        size += len(block)
    return Region(inflated, "", 0, size)


def inflated(region: Region, size: int, crc: int) -> Region:
    return Region(_Inflated(region, _RAW, (size, crc)), "", 0, size)


class _Inflated:
    """Going back starts from the nearest of a bounded number of saved states."""

    def __init__(self, region: Region, kind: int, expected: tuple[int, int] | None = None) -> None:
        self._region, self._kind, self._expected = region, kind, expected
        self._spaced, self._spacing = {0: _Mark(0, None, 0)}, 16
        self._mutex = threading.Lock()

    def read_range(self, location: str, start: int, size: int, chunk_size: int) -> Iterator[bytes]:
        for first in range(start, start + size, chunk_size):
            end = min(first + chunk_size, start + size)
            data = b"".join(
                _block(self, number)[max(0, first - number * MIB) : end - number * MIB]
                for number in range(first // MIB, (end - 1) // MIB + 1)
            )
            if len(data) < end - first:
                raise InflateError
            yield data

    def block(self, wanted: int) -> bytes:
        recent = {number: mark for owner, number, mark in _RECENT.copy() if owner is self}
        with self._mutex:
            marks = self._spaced | recent
        first = max(number for number in marks if number <= wanted)
        mark = marks[first]
        for number in range(first, wanted + 1):
            data, mark = self._inflate(mark)
            if self._expected:
                size, crc = self._expected
                if number == (size - 1) // MIB and crc not in (0, mark.crc):
                    raise InflateError("a member of the zip fails its checksum")
            if len(data) < MIB:
                return data if number == wanted else b""
            self._remember(number + 1, mark)
        return data

    def _inflate(self, mark: _Mark) -> tuple[bytes, _Mark]:
        position, inflater = mark.position, mark.inflater and mark.inflater.copy()
        parts, room, ahead = [], MIB, memoryview(b"")
        pulse.beat()
        while room:
            if not ahead:
                count = min(MIB + _STEP, self._region.size - position)
                ahead = memoryview(self._region.part(position, count).read())
            if inflater is None:
                # A gzip file may be several streams, and be padded.
                if position and (self._kind == _RAW or ahead[:1] != GZIP_MAGIC[:1]):
                    break
                inflater = zlib_ng.decompressobj(self._kind)
            given = ahead[:_STEP]
            try:
                parts.append(data := inflater.decompress(given, room))
            except zlib_ng.error as error:  # type: ignore[misc]
                raise InflateError(f"its compressed data are damaged ({error})") from None
            if not (given or data or inflater.eof):
                raise InflateError
            used = len(given) - len(inflater.unused_data or inflater.unconsumed_tail)
            position, ahead, room = position + used, ahead[used:], room - len(data)
            inflater = None if inflater.eof else inflater
        data = b"".join(parts)
        return data, _Mark(position, inflater, zlib_ng.crc32(data, mark.crc))

    def _remember(self, number: int, mark: _Mark) -> None:
        _RECENT.append((self, number, mark))
        with self._mutex:
            if number % self._spacing == 0:
                self._spaced[number] = mark
            if len(self._spaced) > _SPACED_MARKS:
                self._spacing *= 2
                self._spaced = {n: m for n, m in self._spaced.items() if n % self._spacing == 0}


# These two are shared, so that a zip of many members takes no more memory than a zip of one.
_RECENT: deque[tuple[_Inflated, int, _Mark]] = deque(maxlen=_RECENT_MARKS)
_block = lru_cache(16)(_Inflated.block)
