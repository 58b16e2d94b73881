"""Puts each series in the order in which it was saved, and counts its attempts.

There are three witnesses: the order in which saves arrived, their steps and their times. Two
outvote the third. A vote is taken once, when a save is first seen. Its result is kept with the
version, so a machine that has only the manifests comes to the same order.
"""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby
from operator import attrgetter
from typing import Any

from ckptflow.history.rollbacks import is_saved_since
from ckptflow.history.times import progress_of
from ckptflow.model.history import Rollback
from ckptflow.model.versions import Presence, Version, by_series


@dataclass(frozen=True, slots=True)
class Occasion:
    """What is known, beside the saves themselves, when new ones are put in order."""

    now: float = math.inf
    arrival: int | None = None  # that of the saves which are seen for the first time
    took_over: int = 0  # their folder went on from saves up to this arrival
    rollback: Rollback | None = None


def arrange(versions: Iterable[Version], occasion: Occasion | None = None) -> tuple[Version, ...]:
    """With `sequence` and `attempt` set. Rows that already have a sequence keep their order."""
    occasion = occasion or Occasion()
    arranged: list[Version] = []
    for _, series in sorted(by_series(versions).items()):
        jobs = groupby(sorted(series, key=attrgetter("job")), attrgetter("job"))
        ordered = [version for _, rows in jobs for version in _order(list(rows), occasion)]
        attempt, last_step, job = 1, None, None
        for sequence, (version, step) in enumerate(
            zip(ordered, comparable_steps(ordered), strict=True)
        ):
            if version.sound:
                if job not in (None, version.job):
                    attempt, last_step = attempt + 1, None
                if step is not None:
                    attempt += last_step is not None and step < last_step
                    last_step = step
                job = version.job
            if version.sequence != sequence or version.attempt != attempt:
                version = version._replace(sequence=sequence, attempt=attempt)
            arranged.append(version)
    return tuple(arranged)


def is_plainly_earlier(a: Version, b: Version) -> bool:
    """Whether steps and times both say so."""
    return bool(_step_vote(b, a) and _time_vote(b, a, math.inf))


def name_numbers(version: Version) -> list[int]:
    return [int(number) for number in re.findall("[0-9]{1,18}", version.name)]


def comparable_steps(series: Sequence[Version]) -> list[int | None]:
    """A series' steps. Where files hold the step and names only count, a name's number is none."""
    if len({version.save.step_kind for version in series}) > 1 and any(
        v.save.step_kind == "step" and v.save.step not in name_numbers(v) for v in series
    ):
        return [v.save.step if v.save.step_kind == "step" else None for v in series]
    return [version.save.step for version in series]


def _order(series: Sequence[Version], occasion: Occasion) -> list[Version]:
    ordered = sorted((v for v in series if v.sequence is not None), key=lambda v: v.sequence or 0)
    list_end = max((v.save.position for v in ordered if v.save.position is not None), default=-1)
    appended: list[Version] = []
    loose: list[Version] = []
    for version in series:
        if version.sequence is None:
            position = version.save.position
            (appended if position is not None and position > list_end else loose).append(version)
    # A state file's list outranks its times: that is how a clock that went back shows.
    ordered += sorted(appended, key=attrgetter("save.position"))
    for version in _in_likely_order(loose, occasion.now):
        index = len(ordered)
        while index and not _follows(version, ordered[index - 1], ordered, occasion):
            index -= 1
        if version.arrival == occasion.arrival and index < len(ordered):
            passed = (v for v in ordered[index:] if v.sound and v.arrival != version.arrival)
            version = version._replace(outvoted=any(passed))
        ordered.insert(index, version)
    return ordered


def _step_key(version: Version) -> tuple[float, int, int]:
    return progress_of(version.save)


def _is_timed(version: Version) -> bool:
    # Damage changes mtimes too, so a broken save is placed by its step.
    return version.time is not None and version.status != "broken"


def _in_likely_order(versions: Sequence[Version], now: float) -> list[Version]:
    """Near enough to the final order that each insertion looks at few rows."""
    by_time = sorted(
        versions,
        key=lambda v: (v.arrival or 0, v.saved_at or 0, _step_key(v), v.name, v.archived_at or 0),
    )
    likely: list[Version] = []
    for (_, timed), group in groupby(
        by_time, lambda v: (v.arrival, _is_timed(v) and not v.is_ahead(now))
    ):
        rows = list(group)
        likely += rows if timed else sorted(rows, key=lambda v: (_step_key(v), v.name))
    return likely


def _follows(a: Version, b: Version, ordered: Sequence[Version], occasion: Occasion) -> bool:
    if a.save.position is not None and b.save.position is not None:
        return a.save.position > b.save.position
    if a.arrival == b.arrival:
        return _was_saved_over(a, b) or _by_time_or_step(a, b, occasion.now)
    if (a.arrival or 0) > (b.arrival or 0):
        return _stays_after(a, b, ordered, occasion)
    return not _stays_after(b, a, ordered, occasion)


def _by_time_or_step(a: Version, b: Version, now: float) -> bool:
    votes = (_time_vote(a, b, now), _step_vote(a, b))
    return next((vote for vote in votes if vote is not None), True)


def _stays_after(
    new: Version, old: Version, ordered: Sequence[Version], occasion: Occasion
) -> bool:
    """`new` arrived after `old`, so it follows unless both other witnesses are against that."""
    now, rollback = occasion.now, occasion.rollback
    if new.arrival != occasion.arrival and old.arrival:  # the vote was taken then
        return not new.outvoted or _by_time_or_step(new, old, now)
    # After a rollback, a step below those that were given up is no evidence.
    given_up = rollback and rollback.arrival is not None and (old.arrival or 0) <= rollback.arrival
    if rollback and given_up and is_saved_since(new, rollback):
        return True
    by_time, by_step = _time_vote(new, old, now), _step_vote(new, old)
    if by_time or by_step or _was_saved_over(new, old):
        return True
    if by_step is None:
        # Arrival is weak evidence from a folder that may have held the save all along.
        knew_it = new.writer == old.writer or 0 < (old.arrival or 0) <= occasion.took_over
        return by_time is None or knew_it
    if by_time is None and _is_timed(new) and (new.is_ahead(now) or old.is_ahead(now)):
        credible = (v.saved_at or 0 for v in ordered if _is_timed(v) and not v.is_ahead(now))
        return (new.saved_at or 0) >= max(credible, default=0)
    return False


def _was_saved_over(new: Version, old: Version) -> bool:
    is_gone = Presence(new.place, False) in old.presence
    return new.name == old.name and new.on_disk and is_gone


def _time_vote(a: Version, b: Version, now: float) -> bool | None:
    """Whether times say that `a` is the later; None if they say nothing."""
    if not (_is_timed(a) and a.saved_at and b.saved_at) or a.is_ahead(now) or b.is_ahead(now):
        return None
    if a.saved_at > b.saved_at:
        return True  # also if `b` is a copy, which is younger than the save that it copies
    return False if a.saved_at < b.saved_at and _is_timed(b) and b.sound else None


def _step_vote(a: Version, b: Version) -> bool | None:
    keys: tuple[Any, Any] = _step_key(a), _step_key(b)
    if a.save.step is None or b.save.step is None:
        keys = a.save.revision, b.save.revision
    elif a.save.step_kind != b.save.step_kind:
        keys = name_numbers(a), name_numbers(b)
    return None if keys[0] == keys[1] else bool(keys[0] > keys[1])
