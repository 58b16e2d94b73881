"""Sums up one file from chunks that come in any order, from any thread, and perhaps twice."""

import threading
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from itertools import accumulate
from sys import float_info
from typing import Generic, TypeVar

from zlib_ng.zlib_ng import crc32, crc32_combine

from ckptflow.values.layout import WIDTHS, Counted, Layout, Member, Span, UnreadError
from ckptflow.values.sums import PAGE, Sums

E = TypeVar("E", Span, Member)
_HOLE = 7 * PAGE  # 32 KiB of zeros, wherever they begin
_MAX_PASSES = 64  # views that overlap are measured one by one


class Tally:
    def __init__(self, layout: Layout, size: int, weights: set[Span]) -> None:
        """Zeros are looked for only in `weights`."""
        self.layout = layout
        self.sums = {tensor.span: Sums() for tensor in layout.tensors}
        self.crcs = dict.fromkeys([*layout.members, *(t.member for t in layout.tensors)], 0)
        self._size, self._weights = size, weights
        self._spans, self._members = _Extents(self.sums), _Extents(self.crcs)
        if self._spans.length + self._members.length > _MAX_PASSES * size:
            raise UnreadError("too many of its tensors overlap")
        self._mutex = threading.Lock()
        self._taken: list[int] = []  # the sorted starts and ends of what was fed
        self._zeros: list[tuple[int, int]] = []  # runs that are holes, or may be part of one
        self._split: dict[tuple[Span, int], bytes] = {}  # the half that came first of an element

    def feed(self, offset: int, chunk: bytes) -> None:
        """Ignores a chunk that overlaps an earlier one, or that does not hold whole pages."""
        end = offset + len(chunk)
        is_whole = offset % PAGE == 0 and (end == self._size or end % PAGE == 0)
        if not (chunk and is_whole and end <= self._size and self._take(offset, end)):
            return
        view = memoryview(chunk)
        for member in self._members.within(offset, end):
            start, stop = max(member.start, offset), min(member.end, end)
            # A CRC is linear: each part adds its own, moved on by the bytes that follow it.
            part = crc32_combine(crc32(view[start - offset : stop - offset]), 0, member.end - stop)
            with self._mutex:
                self.crcs[member] ^= part
        spans = self._spans.within(offset, end)
        for span in spans:
            self._measure(span, view, offset)
        if not self._weights.isdisjoint(spans):
            from ckptflow.values.numbers import zero_runs

            for start, stop in zero_runs(chunk):
                if stop - start >= _HOLE or start == 0 or stop == len(chunk):
                    self._zeros.append((offset + start, offset + stop))

    def unfed(self) -> Iterator[tuple[int, int]]:
        """The starts and sizes of what is still to be read."""
        bounds = [0, *self._taken, self._size]
        for start, end in zip(bounds[::2], bounds[1::2], strict=True):
            if start < end and self._members.within(start, end):
                yield start, end - start

    def counted(self) -> Counted:
        holes, layout = self._holes(), self.layout
        sums = {
            at: s._replace(squares=min(s.squares, float_info.max)) for at, s in self.sums.items()
        }
        tensors = [
            (t, sums[t.span], self.crcs[t.member], holes.get(t.span, [])) for t in layout.tensors
        ]
        wrong = (member.crc not in (0, crc) for member, crc in self.crcs.items())
        return Counted(tensors, layout.is_damaged or any(wrong), layout.is_damaged)

    def _holes(self) -> dict[Span, list[tuple[int, int]]]:
        """Each tensor's part in the long runs of zeros: the offset within it, and the length."""
        runs: list[tuple[int, int]] = []
        for start, end in sorted(self._zeros):
            runs.append((runs.pop()[0] if runs and runs[-1][1] == start else start, end))
        holes: dict[Span, list[tuple[int, int]]] = {}
        for start, end in runs:
            for span in self._spans.within(start, end) if end - start >= _HOLE else ():
                first = max(start, span.start)
                holes.setdefault(span, []).append((first - span.start, min(end, span.end) - first))
        return holes

    def _take(self, start: int, end: int) -> bool:
        with self._mutex:
            taken = self._taken
            index = bisect_right(taken, start)
            if index % 2 or (index < len(taken) and taken[index] < end):
                return False
            low = index - (index > 0 and taken[index - 1] == start)
            high = index + (index < len(taken) and taken[index] == end)
            taken[low:high] = [start] * (low == index) + [end] * (high == index)
            return True

    def _measure(self, span: Span, view: memoryview, offset: int) -> None:
        width = WIDTHS[span.dtype]
        start, stop = max(span.start, offset), min(span.end, offset + len(view))
        data = view[start - offset : stop - offset]
        head, tail = (span.start - start) % width, (stop - span.start) % width
        if head:
            self._join(span, start, after=bytes(data[:head]))
        if tail:
            self._join(span, stop, before=bytes(data[-tail:]))
        self._add(span, data[head : len(data) - tail], start + head)

    def _join(self, span: Span, boundary: int, before: bytes = b"", after: bytes = b"") -> None:
        """An element that is not aligned in its file can lie in two chunks."""
        with self._mutex:
            other = self._split.pop((span, boundary), None)
            if other is None:
                self._split[span, boundary] = before or after
                return
        self._add(span, memoryview(before + other + after), boundary - len(before or other))

    def _add(self, span: Span, data: memoryview, start: int) -> None:
        first = (start - span.start) // WIDTHS[span.dtype]
        from ckptflow.values.numbers import measure

        sums = measure(data, span, first)
        with self._mutex:
            self.sums[span] = self.sums[span].plus(sums)


class _Extents(Generic[E]):
    def __init__(self, extents: Iterable[E]) -> None:
        self._sorted: list[E] = sorted(each for each in extents if each.start < each.end)
        self._starts = [each.start for each in self._sorted]
        self._reached = list(accumulate((each.end for each in self._sorted), max))
        self.length = sum(each.end - each.start for each in self._sorted)

    def within(self, start: int, end: int) -> list[E]:
        near = self._sorted[bisect_right(self._reached, start) : bisect_left(self._starts, end)]
        return [each for each in near if each.end > start]
