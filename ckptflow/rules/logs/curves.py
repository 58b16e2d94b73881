"""What is kept of a log as it streams by: its values near the saves, and where it went back."""

import math
from collections.abc import Container
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from ckptflow.model.logs import Entry, Log, Style

Axis = Literal["step", "epoch"]
_MOST_REPEATS = 100  # of one number; so many are no restarts
_STRAYS_KEPT = 10
_LONGEST_SHEET = 500  # rows


class End(NamedTuple):
    """The last that was written to a file."""

    number: int
    gap: int  # the widest between two of its rows
    at: float


@dataclass(slots=True)
class Stretch:
    """Rows of one file whose numbers rise."""

    first: int
    since: float  # from about then on it was written, if its rows have times
    end: End | None = None  # if no other follows it in its file


@dataclass(slots=True)
class Point:
    number: int
    value: float
    epoch: float | None
    time: float | None
    written_at: float  # at the latest
    stretch: Stretch
    # If the log went back over it: about when, or infinity if its rows have no times.
    redone_at: float | None = None


@dataclass(slots=True)
class Curve:
    """One metric, through the files of a log in the order in which they were written."""

    points: dict[int, list[Point]] = field(default_factory=dict)
    rows: int = 0
    strays: int = 0  # rows whose number is that of no save
    first_strays: list[int] = field(default_factory=list)
    gap: int = 0
    last: int = 0
    last_time: float | None = None
    is_typed: bool = True  # no value has more than a few decimals
    stretch: Stretch | None = None  # None between two files
    _first_numbers: set[int] = field(default_factory=set)
    _standing: list[Point] = field(default_factory=list)  # not gone back over; they rise

    def add(self, number: int, value: float, entry: Entry, opened: float | None) -> None:
        time = entry.time
        if self.stretch is None or number <= self.last:
            self._begin_stretch(number, time, opened if self.stretch is None else None)
        elif number - self.last > self.gap:
            self.gap = number - self.last
        self.rows, self.last, self.last_time = self.rows + 1, number, time
        if self.rows <= _LONGEST_SHEET:
            self._first_numbers.add(number)
        if self.is_typed and math.isfinite(value) and round(value, 6) != value:
            self.is_typed = False

    def keep(self, value: float, entry: Entry, log: Log) -> None:
        """The row that was added last."""
        assert self.stretch
        points = self.points.setdefault(self.last, [])
        if len(points) < _MOST_REPEATS:
            at = entry.time or log.written_at
            points.append(Point(self.last, value, entry.epoch, entry.time, at, self.stretch))
            self._standing.append(points[-1])

    def _begin_stretch(self, number: int, time: float | None, opened: float | None) -> None:
        since = None
        if time and self.last_time and self.last_time <= (opened or time):  # or two write at once
            since = opened or (self.last_time + time) / 2
        while self._standing and self._standing[-1].number >= number:
            self._standing.pop().redone_at = since or math.inf
        self.stretch = Stretch(number, since or -math.inf)

    @property
    def is_dense(self) -> bool:
        """As only a trainer logs. People and evaluators have rows for saves."""
        return 2 * self.strays > self.rows

    @property
    def may_repeat(self) -> bool:
        """A restart logs some number again. Rows that are only out of order do not."""
        return len(self._first_numbers) < self.rows


@dataclass(slots=True)
class Course:
    """The curves of a log that count alike."""

    style: Style
    axis: Axis
    has_both: bool  # a step and an epoch in each row
    saved: Container[int]
    wanted: Container[int]
    curves: dict[str, Curve] = field(default_factory=dict)
    lowest: float = math.inf
    is_sparse: bool = False  # several rows in a row have one number
    _last: int | None = None  # in this file
    _gap: int = 0

    def add(self, number: int, entry: Entry, log: Log, opened: float | None) -> None:
        if self._last is not None:
            self.is_sparse |= number == self._last
            self._gap = max(self._gap, number - self._last)
        self._last, self.lowest = number, min(self.lowest, number)
        is_stray, is_wanted = number not in self.saved, number in self.wanted
        for metric, value in entry.values.items():
            curve = self.curves.get(metric) or self.curves.setdefault(metric, Curve())
            curve.add(number, value, entry, opened)
            curve.strays += is_stray
            if is_stray and curve.strays < _STRAYS_KEPT:
                curve.first_strays.append(number)
            if is_wanted:
                curve.keep(value, entry, log)

    def end_file(self, log: Log) -> None:
        if self._last is None:
            return
        for curve in self.curves.values():
            if curve.stretch and curve.last_time:
                curve.stretch.end = End(curve.last, curve.gap, curve.last_time)
            elif curve.stretch and curve.last <= self._last:
                curve.stretch.end = End(self._last, self._gap, log.written_at)
            curve.stretch = None
        self._last = None

    @property
    def numbers(self) -> set[int]:
        """Of the rows that were kept."""
        return {number for curve in self.curves.values() for number in curve.points}

    @property
    def has_strays(self) -> bool:
        return any(curve.strays for curve in self.curves.values())
