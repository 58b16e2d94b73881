"""Trainers that save into a new folder at each start, as Lightning does with `version_N`.

Each folder stays a run with a name of its own. At their root they count as attempts of one.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cmp_to_key
from itertools import pairwise
from typing import NamedTuple

from ckptflow.formats.common.hints import without_ids
from ckptflow.formats.common.names import DATE
from ckptflow.history.times import copy_time
from ckptflow.model.history import History
from ckptflow.model.versions import Version

_NUMBERED_START = r"(?i)(?:version|attempt|restart|retry)[-_]?\d+|v\d+[-_]\*"
_JOB_OR_LOGGER_ID = (
    r"(?<![a-z\d.])\d{5,}(?![a-z\d.])|(?<![^/])(?=\w*\d[a-z])[a-z\d]{8}(?=/checkpoints)"
)


class Start(NamedTuple):
    path: str  # from the root
    versions: Sequence[Version]
    settings: bytes | None = None  # its hyperparameters, if they are in sight
    run: str | None = None

    @property
    def saves(self) -> list[Version]:
        return [version for version in self.versions if version.status == "complete"]

    @property
    def steps(self) -> list[int]:
        return [version.save.step for version in self.saves if version.save.step is not None]

    @property
    def times(self) -> list[float]:
        return [time for version in self.saves if (time := version.trusted_time)]


def _masked(name: str) -> str:
    return re.sub(DATE, "*", name)


def shape_of(path: str) -> str:
    """The path without what changes from start to start: a counter, a date, an id, a job number."""
    names = [_masked(name) for name in path.split("/")]
    names = ["*" if re.fullmatch(_NUMBERED_START, name) else without_ids(name) for name in names]
    return re.sub(_JOB_OR_LOGGER_ID, "*", "/".join(names))


def counter_aside(path: str) -> str | None:
    """The path without its `version_N`, if it has one. Dates and ids may as well be experiments."""
    names = path.split("/")
    masked = ["*" if re.fullmatch(_NUMBERED_START, _masked(name)) else name for name in names]
    return None if masked == names else "/".join(masked)


def in_order(starts: Sequence[Start]) -> list[Start]:
    """Names, steps and times are the witnesses. Where they are even, times decide."""

    def name_of(start: Start) -> list[int]:
        has_id = any(re.search(r"\d[a-z]", name) for name in _masked(start.path).split("/"))
        return [] if has_id else [int(each) for each in re.findall(r"[0-9]{1,18}", start.path)]

    def compare(a: Start, b: Start) -> int:
        by_name = (name_of(a) > name_of(b)) - (name_of(a) < name_of(b))
        by_time = by_step = 0
        if a.times and b.times and abs(max(a.times) - max(b.times)) > _margin(a, b):
            by_time = 1 if max(a.times) > max(b.times) else -1
        if a.steps and b.steps:
            by_step = (max(a.steps) > max(b.steps)) - (max(a.steps) < max(b.steps))
        return (by_name + by_time + by_step if by_time else by_name or by_step) or by_time

    return sorted(sorted(starts, key=lambda start: start.path), key=cmp_to_key(compare))


def _margin(a: Start, b: Start) -> float:
    return max(map(copy_time, [*a.saves, *b.saves]), default=0)


def goes_on(earlier: Start, later: Start) -> bool:
    """Whether the later one's steps continue the earlier one's, and do not begin anew."""
    a, b = earlier.steps, later.steps
    return bool(a and b) and max(b) > max(a) and min(b) > min(a) and not _overlap(earlier, later)


def _overlap(a: Start, b: Start) -> bool:
    if not (a.times and b.times):
        return False
    return min(max(a.times) - min(b.times), max(b.times) - min(a.times)) > _margin(a, b)


def _settings_differ(a: Start, b: Start) -> bool:
    return None not in (a.settings, b.settings) and a.settings != b.settings


def why_separate(starts: Sequence[Start]) -> str | None:
    """For starts in order: why they are no attempts of one run, if they are not."""
    if len({shape_of(start.path) for start in starts}) > 1:
        return "their folders are not named like the starts of one run"
    for a, b in pairwise(start for start in starts if start.saves):
        if _overlap(a, b):
            return f"{a.path} and {b.path} were saved into at the same time"
        if goes_on(a, b):
            continue
        if _settings_differ(a, b):
            return f"{b.path} has other settings than {a.path}, and does not go on from its steps"
        if counter_aside(b.path) is None:
            return f"{b.path} does not go on from the steps of {a.path}"
    return None


def continuing(own: Start, starts: Sequence[Start]) -> list[Start]:
    """The later starts that go on from this one, each from the one before."""
    ordered = in_order([own, *(start for start in starts if start.steps)])
    chain = [own]
    for start in ordered[ordered.index(own) + 1 :]:
        if not goes_on(chain[-1], start) or _settings_differ(chain[-1], start):
            break
        chain.append(start)
    return chain[1:]


def continued_by(history: History, later: Sequence[Start]) -> History:
    """As if the later starts had saved into the same folder."""
    rows = [row._replace(is_latest=False) for row in history.versions]
    job = max(row.job for row in rows)
    for start in later:
        sequence = max(row.sequence or 0 for row in rows) + 1
        attempt = max(row.attempt for row in rows)
        arrival = max(row.arrival or 0 for row in rows) + 1
        rows += [
            row._replace(
                sequence=sequence + (row.sequence or 0),
                attempt=attempt + row.attempt,
                arrival=arrival + (row.arrival or 0),
                job=job,
                is_latest=row.is_latest and start is later[-1],
            )
            for row in start.saves
        ]
    return replace(history, versions=tuple(rows))
