"""Puts each series in the order in which it was saved, and counts its attempts."""

import re
from collections.abc import Iterable, Sequence
from itertools import groupby
from operator import attrgetter

from ckptflow.model.versions import Version, by_series


def arrange(versions: Iterable[Version]) -> tuple[Version, ...]:
    """With `sequence` and `attempt` set. Rows that already have a sequence keep their order."""
    arranged: list[Version] = []
    for _, series in sorted(by_series(versions).items()):
        ordered = _order(series)
        attempt, last_step = 1, None
        for sequence, (version, step) in enumerate(
            zip(ordered, comparable_steps(ordered), strict=True)
        ):
            if step is not None and version.sound:
                attempt += last_step is not None and step < last_step
                last_step = step
            if version.sequence != sequence or version.attempt != attempt:
                version = version._replace(sequence=sequence, attempt=attempt)
            arranged.append(version)
    return tuple(arranged)


def name_numbers(version: Version) -> list[int]:
    return [int(number) for number in re.findall("[0-9]{1,18}", version.name)]


def comparable_steps(series: Sequence[Version]) -> list[int | None]:
    """A series' steps. Where files hold the step and names only count, a name's number is none."""
    if len({version.save.step_kind for version in series}) > 1 and any(
        v.save.step_kind == "step" and v.save.step not in name_numbers(v) for v in series
    ):
        return [v.save.step if v.save.step_kind == "step" else None for v in series]
    return [version.save.step for version in series]


def _order(series: Sequence[Version]) -> list[Version]:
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
    for version in _in_likely_order(loose):
        index = len(ordered)
        while index and not _follows(version, ordered[index - 1]):
            index -= 1
        ordered.insert(index, version)
    return ordered


def _step_key(version: Version) -> tuple[int, int]:
    return -1 if version.save.step is None else version.save.step, version.save.revision


def _is_timed(version: Version) -> bool:
    # Damage changes mtimes too, so a broken save is placed by its step.
    return version.time is not None and version.status != "broken"


def _in_likely_order(versions: Sequence[Version]) -> list[Version]:
    """Near enough to the final order that each insertion looks at few rows."""
    by_time = sorted(versions, key=lambda v: (v.saved_at or 0, _step_key(v), v.name))
    likely: list[Version] = []
    for timed, group in groupby(by_time, _is_timed):
        rows = list(group)
        likely += rows if timed else sorted(rows, key=lambda v: (_step_key(v), v.name))
    return likely


def _follows(version: Version, other: Version) -> bool:
    mine, theirs = version.save.position, other.save.position
    if mine is not None and theirs is not None:
        return mine > theirs
    in_its_place = version.name == other.name and version.place == other.place
    if in_its_place and version.on_disk and not other.on_disk:
        return True  # it was saved over the other, whatever the clock says
    if _is_timed(version) and version.saved_at and other.saved_at:
        if version.saved_at > other.saved_at:
            return True
        if version.saved_at < other.saved_at and _is_timed(other) and other.sound:
            return False
    if version.save.step is None or other.save.step is None:
        return version.save.revision >= other.save.revision
    if version.save.step_kind != other.save.step_kind:
        return name_numbers(version) >= name_numbers(other)
    return _step_key(version) >= _step_key(other)
