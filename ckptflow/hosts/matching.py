"""Which parts are one save: they are of one start and one try, and were saved at about one time."""

from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from statistics import median_low
from typing import NamedTuple

from ckptflow.archive.parts import Part, Parts, Slot, Start
from ckptflow.lineage.times import writing_time

# Another attempt needs a restart and an interval's training to reach the same step again.
_TOLERANCE = (60.0, 1800.0)  # seconds, at least and at most
_TOLERANCE_AT_FIRST = 300.0
_STORE_CLOCK_STEP = 3.0  # it tells only seconds. Within that, the hosts' own clocks agree.
_SAME_OFFSET = 5.0


class Written(NamedTuple):
    """When a share was saved, by its host's clock."""

    unit: str
    nodes: int
    start: int
    saved_at: float
    size: int


def ahead_by(at: float, age: float, now: float) -> float:
    """The clock that showed `at` so long ago, against this host's."""
    return offset if abs(offset := at + age - now) > _STORE_CLOCK_STEP else 0.0


def start_times(parts: Parts, start: Start | None, now: Callable[[], float]) -> dict[int, float]:
    """Of the last starts, by their numbers and by this host's clock."""
    if start is None:
        return {}
    offset, times = ahead_by(start.at, parts.start_age(), now()), [*start.earlier, start.at]
    return {number: at - offset for number, at in enumerate(times, start.number + 1 - len(times))}


def tolerance(times: Sequence[float], size: int) -> float:
    gaps = [b - a for a, b in pairwise(sorted(times)) if b > a]
    usual = median_low(gaps) / 2 if gaps else _TOLERANCE_AT_FIRST
    return min(max(usual, _TOLERANCE[0]) + writing_time(size), _TOLERANCE[1])


def nearest(
    share: Written, slots: Iterable[Slot], within: float, ahead: Callable[[Slot], float]
) -> Slot | None:
    """`ahead` tells by how much the clock of a slot's opener is."""
    own = share.unit, share.nodes, share.start
    slots = [s for s in slots if (s.unit, s.nodes, s.until) == own and not s.is_given_up]
    for slot in sorted(slots, key=lambda slot: abs(slot.saved_at - share.saved_at)):
        apart = slot.saved_at - share.saved_at
        if abs(apart) <= within or abs(apart - ahead(slot)) <= within:
            return slot
    return None


def steady_offset(offsets: Sequence[float]) -> float:
    """One that two saves in a row show, and that the tolerance would not cover."""
    pairs = (
        b for a, b in pairwise(offsets) if abs(b - a) <= _SAME_OFFSET and abs(b) > _TOLERANCE[0]
    )
    return next(pairs, 0.0)


def of_another_try(parts: Sequence[Part]) -> list[int]:
    """The nodes whose parts may be older than a restart that the launcher made by itself."""
    last, replaced = max(p.written_at for p in parts), max(p.replaces for p in parts)
    return [
        node
        for node, part in enumerate(parts)
        if part.current_at is not None and (part.current_at < last or part.written_at < replaced)
    ]
