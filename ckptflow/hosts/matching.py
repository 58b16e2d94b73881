"""Which parts are one save. Two witnesses must agree: the job's starts, and the parts' times."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import combinations
from typing import NamedTuple

from ckptflow.archive.parts import Slot
from ckptflow.lineage.times import writing_time

# Another attempt needs a restart and an interval's training to reach the same step again.
_TOLERANCE = (60.0, 1800.0)  # seconds, at least and at most
_TOLERANCE_AT_FIRST = 300.0
_SAME_OFFSET = 5.0


class Written(NamedTuple):
    """When a share was saved."""

    unit: str
    nodes: int
    since: int  # in one of the starts from `since` to `until`
    until: int
    saved_at: float
    size: int = 0


def tolerance(interval: float | None, size: int) -> float:
    usual = _TOLERANCE_AT_FIRST if interval is None else interval / 2
    return min(max(usual, _TOLERANCE[0]) + writing_time(size), _TOLERANCE[1])


def candidates(share: Written, slots: Iterable[Slot]) -> list[Slot]:
    return [
        slot
        for slot in slots
        if (slot.unit, slot.nodes) == (share.unit, share.nodes) and not slot.is_given_up
        if max(slot.since, share.since) <= min(slot.until, share.until)
    ]


def nearest(
    share: Written, slots: Iterable[Slot], within: float, opened_at: Callable[[Slot], float]
) -> Slot | None:
    """`opened_at` tells by this host's clock, through the store's, when a slot was opened."""
    found = candidates(share, slots)
    distances = {slot.id: abs(slot.saved_at - share.saved_at) for slot in found}
    if not any(distance <= within for distance in distances.values()):
        for slot in found:
            skew = opened_at(slot) - slot.opened_at
            distances[slot.id] = abs(slot.saved_at + skew - share.saved_at)
    near = (slot for slot in found if distances[slot.id] <= within)
    return min(near, key=lambda slot: distances[slot.id], default=None)


def steady_offset(shares: Sequence[Written], slots: Sequence[Slot], within: float) -> float:
    """By how much this host's times differ from the others', if several saves all show it."""
    offsets: Mapping[str, float] = {
        share.unit: slot.saved_at - share.saved_at
        for share in shares
        for slot in candidates(share, slots)
    }
    values = list(offsets.values())
    is_steady = all(abs(a - b) <= _SAME_OFFSET for a, b in combinations(values, 2))
    return values[0] if len(values) > 1 and is_steady and abs(values[0]) > within else 0.0
