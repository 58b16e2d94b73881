"""A save's health, from its values and those of the saves before it. Nothing here reads a file."""

import math
import re
from collections.abc import Sequence

from ckptflow.model.values import Flaw, Judgement, Shards, Values
from ckptflow.text import count, some

# A step, None where it is unknown, and the values of that save.
Earlier = tuple[int | None, Values]

NORM_GROWTH = 100
_SUSPECT_GROWTH = 10
_NEW_ZEROS = 16 << 10
# Root mean squares. Parameters below the first have hardly left a start at zero, and weights
# below the second are of a size that healthy models have.
_UNTRAINED, _ORDINARY = 1e-3, 1.0


def judge(
    values: Values, step: int | None, last_good: Values | None, earlier: Sequence[Earlier] = ()
) -> Judgement:
    """`earlier` has the last few saves of the series, oldest first and of any health.

    `last_good` is of the newest of all earlier saves that was read and is good.
    """
    previous = earlier[-1][1] if earlier else None
    if fatal := fatal_flaws(values, last_good, previous):
        return Judgement("bad", _describe(fatal, values))
    flaws = [flaw for flaw in values.flaws if not _is_known(flaw, last_good, previous)]
    if values.crc_errors:
        return Judgement("bad", f"a checksum fails in {some(values.crc_errors)}")
    if growth := _growth(values, last_good):
        return growth
    reason = (
        (flaws and _describe(flaws, values))
        or _hole(values, last_good, previous)
        or (not values.unread and _standstill(values, step, earlier))
    )
    if reason:
        return Judgement("suspect", reason)
    if values.unread:
        return Judgement(None, f"its values were not read: {values.unread}")
    return Judgement("good")


def fatal_flaws(values: Values, last_good: Values | None, previous: Values | None) -> list[Flaw]:
    """The NaN and infinity from which no training recovers."""
    if 2 * values.nan_parameters > (values.parameters or math.inf):  # whatever they are called
        return list(values.flaws)
    new = (flaw for flaw in values.flaws if not _is_known(flaw, last_good, previous))
    return [flaw for flaw in new if _is_fatal(flaw, last_good)]


def pattern_of(name: str) -> str:
    return re.sub(r"\d+", "0", name)


def _is_known(flaw: Flaw, last_good: Values | None, previous: Values | None) -> bool:
    """Whether the run was sound with this flaw: a person said so, or it has always been there."""
    if flaw.kind == "unsure" and not last_good:
        return True  # a buffer may start out as anything
    witness = last_good or (previous if flaw.kind == "frozen" else None)
    for old in witness.flaws if witness else ():
        if pattern_of(old.name) == pattern_of(flaw.name):
            if flaw.kind == "unsure":
                return bool(old.nan or not flaw.nan)
            if flaw.nan <= old.nan and flaw.inf <= old.inf:
                return True
    return False


def _is_fatal(flaw: Flaw, last_good: Values | None) -> bool:
    if flaw.kind == "optimizer":
        return flaw.nan > 0
    if flaw.kind == "frozen":  # it may never have been initialised, and never be used
        return last_good is not None and all(old.kind != "frozen" for old in last_good.flaws)
    return flaw.kind == "parameter"


def _describe(flaws: list[Flaw], values: Values) -> str:
    found = ["NaN"] * any(flaw.nan for flaw in flaws) + ["infinity"] * any(f.inf for f in flaws)
    shown = flaws[:3]
    names = [f"{flaw.name} of {flaw.of}" if flaw.of else flaw.name for flaw in shown]
    excused = sum(flaw.tensors for flaw in values.flaws if flaw not in flaws)
    others = values.flawed - excused - len(shown)
    rest = f" and {count(others, 'other tensor')}" if others > 0 else ""
    return f"{' and '.join(found)} in {', '.join(names)}{rest}"


def _growth(values: Values, last_good: Values | None) -> Judgement | None:
    factor = _times_larger(values, last_good)
    if factor < _SUSPECT_GROWTH or not (last_good and values.norm and values.parameters):
        return None
    reason = (
        f"the parameters' norm is {values.norm:.3g}, "
        f"and was {last_good.norm or 0:.3g} in the last good save"
    )
    is_sure = values.norm >= _ORDINARY * math.sqrt(values.parameters) and not values.guessed
    return Judgement("bad" if is_sure and factor >= NORM_GROWTH else "suspect", reason)


def creeping_growth(values: Values, early: Values | None) -> str | None:
    """Small steps add up too, and each would make the next look small."""
    if early is None or _times_larger(values, early) < NORM_GROWTH:
        return None
    return f"the parameters' norm is {values.norm:.3g}, and was {early.norm:.3g} early in the run"


def is_trained(values: Values) -> bool:
    """Whether its norm is a measure for later ones."""
    return (values.norm or 0) >= _UNTRAINED * math.sqrt(values.parameters or math.inf)


def _times_larger(values: Values, before: Values | None) -> float:
    """0 if they cannot be compared."""
    if not (values.norm and values.parameters and before and before.parameters):
        return 0
    if not 0.5 <= values.parameters / before.parameters <= 2:
        return 0  # another model
    scale = before.norm if is_trained(before) else None
    return values.norm / (scale or _ORDINARY * math.sqrt(values.parameters))


def _hole(values: Values, last_good: Values | None, previous: Values | None) -> str | None:
    before = last_good or previous
    # Zeros that stay where they were in the save before are pruning, not a lost write.
    if not before or before.unread or values.holes_mark == (previous or before).holes_mark:
        return None
    new = values.hole_bytes - before.hole_bytes
    # Zeros are counted in pages, so a hole that has only moved in its file may seem a page longer.
    if new < _NEW_ZEROS + 4096 * before.holes:
        return None
    return f"{new >> 10:,} KiB of the weights have turned to zeros"


def _standstill(values: Values, step: int | None, earlier: Sequence[Earlier]) -> str | None:
    # A copy of a save, or a save of unknown step, proves nothing.
    older = [(at, old) for at, old in earlier if step is not None and at is not None and at < step]
    for at, old in reversed(older):
        if _is_same(values, old):
            what = "weights and optimizer state" if values.optimizer_mark else "weights"
            return f"the {what} are those of step {at}"
        if stale := _equal(values.optimizer_shards, old.optimizer_shards):
            return f"the optimizer state in {some(stale, 3)} is that of step {at}"
    if len(older) >= 2:
        # Frozen layers never change. These did until now, and other shards still do.
        (_, first), (at, second) = older[-2:]
        frozen = _equal(values.weight_shards, first.weight_shards)
        equal = _equal(values.weight_shards, second.weight_shards)
        stale = [name for name in equal if name not in frozen]
        if stale and len(equal) < len(values.weight_shards.marks) and first.weight_shards.marks:
            return f"the weights in {some(stale, 3)} are those of step {at}"
    return None


def _is_same(values: Values, old: Values) -> bool:
    marks = values.weights_mark, values.optimizer_mark
    return marks != (None, None) and marks == (old.weights_mark, old.optimizer_mark)


def _equal(shards: Shards, old: Shards) -> list[str]:
    return [
        shards.names[index] if index < len(shards.names) else f"shard {index + 1}"
        for index, mark in enumerate(shards.marks)
        if mark in old.marks
    ]
