"""Trainers that save into a new folder at each start, as Lightning does with `version_N`.

Each folder stays a run with a name of its own. At their root they count as attempts of one.
"""

import re
from collections.abc import Iterable, Sequence
from functools import cmp_to_key
from typing import NamedTuple

from ckptflow.formats.common.hints import is_save_holder, is_save_word_name, without_ids
from ckptflow.formats.common.names import DATE, words_of
from ckptflow.lineage.order import is_later
from ckptflow.lineage.times import copy_time
from ckptflow.model.health import Diagnosis
from ckptflow.model.versions import Version
from ckptflow.values.judging import judge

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
    def is_bad(self) -> bool:
        return bool(self.saves) and all(version.is_bad for version in self.saves)

    @property
    def steps(self) -> list[int]:
        """A later start goes on from before the bad saves, so they do not show how far it came."""
        saves = [version for version in self.saves if not version.is_bad] or self.saves
        return [version.save.step for version in saves if version.save.step is not None]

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


def shapes_of(paths: Iterable[str]) -> set[str]:
    """Beside a logger's id, eight other letters are one too, though they may lack a digit."""
    shapes = {shape_of(path) for path in paths}
    loose = {shape: re.sub(r"(?<![^/])[a-z\d]{8}(?=/checkpoints)", "*", shape) for shape in shapes}
    return {masked if masked in shapes else shape for shape, masked in loose.items()}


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


def has_passed(below: Start, own: Version) -> bool:
    """Whether a folder such as `checkpoints/` has gone on from a save in the folder above it."""
    if not all(map(is_save_holder, below.path.split("/"))):
        return False
    # Arrivals within one run say nothing across two.
    own = own._replace(arrival=0, save=own.save._replace(series="/"))
    return any(is_later(row._replace(arrival=0), own) for row in below.versions if row.is_latest)


def is_a_side_folder(path: str) -> bool:
    """Such as `best/` or `pretrained/`, which lie beside the folder that a run goes on from."""
    return any(
        words_of(name) - {"model", "models", "weights"} == {"pretrained"}
        or ("best" in words_of(name) and is_save_word_name(name))
        for name in path.split("/")
    )


def _overlap(a: Start, b: Start) -> bool:
    if not (a.times and b.times):
        return False
    return min(max(a.times) - min(b.times), max(b.times) - min(a.times)) > _margin(a, b)


def _settings_differ(a: Start, b: Start) -> bool:
    return None not in (a.settings, b.settings) and a.settings != b.settings


def why_separate(starts: Sequence[Start]) -> str | None:
    """For starts in order: why they are no attempts of one run, if they are not."""
    if len(shapes_of(start.path for start in starts)) > 1:
        return "their folders are not named like the starts of one run"
    saved = [start for start in starts if start.saves]
    for index, b in enumerate(saved[1:]):
        if _overlap(a := saved[index], b):
            return f"{a.path} and {b.path} were saved into at the same time"
        a = next((start for start in saved[index::-1] if not start.is_bad), a)
        if goes_on(a, b):
            continue
        if _settings_differ(a, b):
            return f"{b.path} has other settings than {a.path}, and does not go on from its steps"
        if counter_aside(b.path) is None:
            return f"{b.path} does not go on from the steps of {a.path}"
    return None


def judged_together(starts: Sequence[Start]) -> list[Start]:
    """For starts in order. One that blew up before its first save has no good one to show it."""
    judged: list[Start] = []
    for start in starts:
        before = next((each for each in reversed(judged) if each.saves and not each.is_bad), None)
        judged.append(_judged_by(before, start) if before and goes_on(before, start) else start)
    return judged


def _judged_by(before: Start, start: Start) -> Start:
    good = {(v.save.series, v.save.rank): v.values for v in before.saves if v.health == "good"}
    found = {}
    for row in start.saves:
        last_good = good.get((row.save.series, row.save.rank))
        if row.values and last_good and not row.is_bad:
            verdict = judge(row.values, row.save.step, last_good)
            if verdict.health != "bad" or row.diagnosis.is_decided:
                return start  # it has a save of its own to judge the others by
            found[row.id] = Diagnosis("bad", verdict.reason, "bad_values")
    if not found:
        return start
    first = next(iter(found.values()))
    rows = [v if v.is_bad else v._replace(diagnosis=found.get(v.id, first)) for v in start.versions]
    return start._replace(versions=rows)
