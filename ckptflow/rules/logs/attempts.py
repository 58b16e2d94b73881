"""Which row is which save's, where a run or its log has passed a step more than once."""

import math
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from ckptflow.model.history import History
from ckptflow.model.starts import Start
from ckptflow.model.versions import Version
from ckptflow.rules.logs.counting import Counting
from ckptflow.rules.logs.curves import Curve, End, Point


@dataclass(frozen=True, eq=False)
class Leg:
    """What one start did, in the numbers of the log."""

    start: Start
    after: float  # the number of its parent
    saves: dict[int, list[Version]]
    not_before: float  # no row of it is older
    began: float  # by then it had begun

    @cached_property
    def reached(self) -> float:
        return max(self.saves, default=self.after)

    @cached_property
    def _unreached(self) -> dict[End, bool]:
        return {}

    def outruns(self, end: End, counting: Counting, has_slack: bool) -> bool:
        """Whether it has a save that the log's writer would have got to, had it made that save."""
        if end not in self._unreached:
            reach = end.number + end.gap * has_slack
            beyond = (v for number, rows in self.saves.items() if number > reach for v in rows)
            is_double = counting.behind and has_slack and self.reached > max(reach, 2 * end.number)
            is_earlier = any(row.trusted_time and row.trusted_time < end.at for row in beyond)
            self._unreached[end] = bool(is_double or is_earlier)
        return self._unreached[end]


def legs_of(
    history: History,
    saves: Iterable[Version],
    number_of: Callable[[Version], int | None],
) -> list[Leg]:
    """Of the starts that made these saves, and of those that have not saved. Oldest first."""
    by_start: dict[str, dict[int, list[Version]]] = {}
    for row in saves:
        if (number := number_of(row)) is not None:
            by_start.setdefault(row.start, {}).setdefault(number, []).append(row)
    have_saved = {row.start for row in history.versions if row.sound}
    legs, last_saved = [], -math.inf
    for start in history.starts:
        own = by_start.get(start.id, {})
        if not own and (start.id in have_saved or start.by in ("inference", "undo")):
            continue
        parent = history.version(start.parent.version) if start.parent else None
        after = number_of(parent) if parent and not parent.is_copy else None
        if after is None or after > min(own, default=after):
            after = -2  # it counts from the beginning
        times = [at for rows in own.values() for row in rows if (at := row.trusted_time)]
        recorded = None if start.is_inferred else start.started_at
        began = min([*times, recorded or math.inf])
        since = began if recorded else min(last_saved, min(times, default=-math.inf))
        legs.append(Leg(start, after, own, since, began))
        last_saved = max(times, default=last_saved)
    return legs


def is_same(a: float, b: float) -> bool:
    """An event file keeps 32 bits of a number."""
    return math.isclose(a, b, rel_tol=1e-6) or (math.isnan(a) and math.isnan(b))


class Passing:
    """One number of one curve, and the starts that may have logged it."""

    def __init__(
        self,
        number: int,
        legs: Sequence[Leg],
        curve: Curve,
        counting: Counting,
        *,
        is_ordered: bool,
        has_slack: bool,
    ) -> None:
        self._number, self._curve, self._counting = number, curve, counting
        self._is_ordered, self._has_slack = is_ordered, has_slack
        self.is_live = counting.is_trainers or curve.is_dense
        self._below = [leg for leg in legs if leg.after < number or number in leg.saves]
        sure = [leg for leg in self._below if leg.reached >= number]
        # A start that has not saved it yet may have logged it, but nobody has evaluated it.
        later = self._below[self._below.index(sure[-1]) + 1 :] if self.is_live else []
        self.legs = [*sure, *later]
        self.is_outrun = self.is_stale = False  # why a row has not fitted

    def match(self, points: Sequence[Point], metric: str, *, is_fork: bool) -> dict[Leg, Point]:
        """Only the pairs that every reading of the log agrees on."""
        legs, is_repeated = self.legs, len(points) > 1
        points = [p for p in points if any(self._fits(p, leg, is_repeated) for leg in legs)]
        found: dict[Leg, Point] = {}
        if len(legs) == 1 and all(is_same(each.value, points[0].value) for each in points):
            points = points[-1:]
        elif points:
            found, points, legs = self._without_the_known(points, metric)
        if self._is_ordered and len(legs) == len(self.legs) == 1 and legs[0].start.is_launch:
            # An earlier start logged it too, and was killed before its save was whole.
            points = points[-1:] if len(points) <= len(self._below) + is_fork else points
        fits = {(id(p), leg) for p in points for leg in legs if self._fits(p, leg, is_repeated)}
        if self._is_ordered:
            earliest, latest = (_in_turn(points[::n], legs[::n], fits) for n in (1, -1))
            found |= {leg: p for leg, p in earliest.items() if latest.get(leg) is p}
        elif len(points) == len(fits) == 1:
            found |= {leg: points[0] for _, leg in fits}
        last = found.get(self.legs[-1])
        went_back = self._counting.is_trainers or (self.is_live and self._curve.may_repeat)
        if last and last.redone_at == math.inf and went_back and not is_repeated:
            del found[self.legs[-1]]  # the start that went back over it may be the save's
        return found

    def _without_the_known(
        self, points: Sequence[Point], metric: str
    ) -> tuple[dict[Leg, Point], list[Point], list[Leg]]:
        """A save that has its value claims that row, and one that has it from a log no other."""
        found, rest, legs = dict[Leg, Point](), list(points), []
        for leg in self.legs:
            rows = leg.saves.get(self._number, ())
            known = [row.metrics[metric] for row in rows if metric in row.metrics]
            if own := next((p for p in rest if known and is_same(p.value, known[0])), None):
                found[leg], rest = own, [each for each in rest if each is not own]
            elif not any(s.is_logged and s.metric == metric for row in rows for s in row.scores):
                legs.append(leg)
        return found, rest, legs

    def _fits(self, point: Point, leg: Leg, is_repeated: bool) -> bool:
        """False if that start cannot have logged that row."""
        stretch, end, is_trainers = point.stretch, point.stretch.end, self._counting.is_trainers
        place = self.legs.index(leg)
        if point.written_at < leg.not_before:
            self.is_stale = len(self.legs) == 1
            return False
        # Going back would have begun a new stretch. Where an inferred start went is only a guess.
        is_older = place and stretch.first <= leg.after and not (end and leg.start.is_inferred)
        if is_older and self.is_live:
            return False
        for later in self.legs[place + 1 :]:
            is_its_log = is_trainers and end and stretch.first > later.after
            if point.written_at > later.began and (point.time or is_its_log):
                return False
        since = stretch.since if is_trainers or is_repeated else -math.inf  # an evaluator is late
        times = (row.trusted_time for row in leg.saves.get(self._number, ()))
        if not all(since <= at <= (point.redone_at or at) for at in times if at):
            return False
        counts_by_one = point.time and self._curve.gap == 1 and self._curve.strays
        if end and (is_trainers or counts_by_one):
            is_outrun = leg.outruns(end, self._counting, self._has_slack)
            self.is_outrun |= is_outrun
            return not is_outrun
        return True


def _in_turn(
    points: Iterable[Point], legs: Iterable[Leg], fits: Container[tuple[int, Leg]]
) -> dict[Leg, Point]:
    """Each row for the next start that fits it. None at all if one is left over."""
    found, rest = {}, iter(legs)
    for point in points:
        if (leg := next((each for each in rest if (id(point), each) in fits), None)) is None:
            return {}
        found[leg] = point
    return found
