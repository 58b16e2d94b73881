"""Compares the separate runs below one folder, which may be the restarts of one job. Pure."""

import math
from collections.abc import Sequence
from functools import cmp_to_key
from typing import NamedTuple

from ckptflow.formats.common.hints import is_plain_save_name, is_save_holder, is_save_word_name
from ckptflow.formats.common.names import words_of
from ckptflow.formats.common.start_names import (
    counter_aside,
    is_named_like_a_start,
    numbers_in,
    shapes_of,
)
from ckptflow.lineage.order import is_best, is_later, is_plainly_later
from ckptflow.lineage.times import copy_time
from ckptflow.model.health import Diagnosis
from ckptflow.model.starts import Start
from ckptflow.model.versions import Version
from ckptflow.values.judging import judge


class Candidate(NamedTuple):
    path: str  # from the folder that was given
    versions: Sequence[Version]
    run: str = ""
    choice: Version | None = None  # the save that it would give
    starts: Sequence[Start] = ()
    settings: bytes | None = None  # its hyperparameters, if they are in sight
    rolled_back_at: float | None = None  # if no start has followed that yet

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
        return [version.step for version in saves if version.step is not None]

    @property
    def times(self) -> list[float]:
        return [time for version in self.saves if (time := version.trusted_time)]


def in_order(runs: Sequence[Candidate]) -> list[Candidate]:
    """Names, steps and times are the witnesses. Where they are even, times decide."""

    def compare(a: Candidate, b: Candidate) -> int:
        by_name = (numbers_in(a.path) > numbers_in(b.path)) - (
            numbers_in(a.path) < numbers_in(b.path)
        )
        by_time = by_step = 0
        if a.times and b.times and abs(max(a.times) - max(b.times)) > _margin(a, b):
            by_time = 1 if max(a.times) > max(b.times) else -1
        if a.steps and b.steps:
            by_step = (max(a.steps) > max(b.steps)) - (max(a.steps) < max(b.steps))
        return (by_name + by_time + by_step if by_time else by_name or by_step) or by_time

    return sorted(sorted(runs, key=lambda run: run.path), key=cmp_to_key(compare))


def _margin(a: Candidate, b: Candidate) -> float:
    return max(map(copy_time, [*a.saves, *b.saves]), default=0)


def goes_on(earlier: Candidate, later: Candidate) -> bool:
    """Whether the later one's steps continue the earlier one's, and do not begin anew."""
    a, b = earlier.steps, later.steps
    return bool(a and b) and max(b) > max(a) and min(b) > min(a) and not _overlap(earlier, later)


def may_pass_the_top(path: str) -> bool:
    """Whether a job that has saved into a folder may have gone on in this one below it."""
    is_start = is_named_like_a_start(path) and not is_plain_save_name(path)
    return is_start or all(map(is_save_holder, path.split("/")))


def is_of_one_launch(path: str) -> bool:
    """Named by a date or an id. Unlike `version_N`, every experiment may leave one there."""
    is_a_save = any(map(is_plain_save_name, path.split("/")))
    return is_named_like_a_start(counter_aside(path) or path) and not is_a_save


def has_passed(below: Candidate, own: Version) -> bool:
    """Whether it has gone on from a save in the folder above it."""
    if (row := below.choice) is None:
        return False
    if is_named_like_a_start(below.path) and is_plainly_later(own, row) and not is_best(own):
        return False
    # Arrivals within one run say nothing across two.
    own = own._replace(arrival=0, checkpoint=own.checkpoint._replace(series="/"))
    return is_later(row._replace(arrival=0), own)


def rolled_back(runs: Sequence[Candidate]) -> Candidate | None:
    """The one that a person has last sent back, unless another has begun since."""
    last = max((r for r in runs if r.choice), key=lambda r: r.rolled_back_at or 0, default=None)
    if last is None or not (at := last.rolled_back_at):
        return None
    began = (min(map(_known_since, run.saves)) for run in runs if run is not last and run.saves)
    return last if all(each <= at for each in began) else None


def _known_since(row: Version) -> float:
    return min(row.first_seen or math.inf, row.source_time)


def decided_for(runs: Sequence[Candidate]) -> Candidate | None:
    """The one that `resume` has chosen after all that the others saved."""

    def decided_at(run: Candidate) -> float:
        folders = {row.place.path for row in run.versions}
        for start in reversed(run.starts):
            # A launch in the run's own folder is no choice among folders.
            below = (folder.partition(f"{start.place.path}/")[2] for folder in folders)
            if start.is_launch and any(map(is_named_like_a_start, below)):
                return start.started_at or 0
        return 0

    last = max((run for run in runs if run.choice), key=decided_at, default=None)
    if last is None or not (at := decided_at(last)):
        return None
    others = (row for run in runs if run is not last for row in run.saves)
    return last if all(_known_since(row) <= at for row in others) else None


def tie_among(runs: Sequence[Candidate]) -> tuple[Candidate, Candidate] | None:
    """The one that saved last and one with a higher step, if nothing else tells them apart."""
    usable = [run for run in runs if run.choice and run.times and run.steps and not run.is_bad]
    if not usable or len(shapes_of(run.path for run in runs)) > 1 or counter_aside(runs[0].path):
        return None
    newer = max(usable, key=lambda run: max(run.times))
    higher = max(usable, key=lambda run: max(run.steps))
    is_later = max(newer.times) - max(higher.times) > _margin(newer, higher)
    are_apart = _overlap(newer, higher) or _settings_differ(newer, higher)
    return (
        (newer, higher)
        if is_later and max(higher.steps) > max(newer.steps) and not are_apart
        else None
    )


def is_a_side_folder(path: str) -> bool:
    """Such as `best/` or `pretrained/`, which lie beside the folder that a run goes on from."""
    return any(
        words_of(name) - {"model", "models", "weights"} == {"pretrained"}
        or ("best" in words_of(name) and is_save_word_name(name))
        for name in path.split("/")
    )


def _overlap(a: Candidate, b: Candidate) -> bool:
    if not (a.times and b.times):
        return False
    return min(max(a.times) - min(b.times), max(b.times) - min(a.times)) > _margin(a, b)


def _settings_differ(a: Candidate, b: Candidate) -> bool:
    return None not in (a.settings, b.settings) and a.settings != b.settings


def why_separate(runs: Sequence[Candidate]) -> str | None:
    """For runs in order: why they are no attempts of one run, if they are not."""
    if len(shapes_of(run.path for run in runs)) > 1:
        return "their folders are not named like the starts of one run"
    saved = [run for run in runs if run.saves]
    for index, b in enumerate(saved[1:]):
        if _overlap(a := saved[index], b):
            return f"{a.path} and {b.path} were saved into at the same time"
        a = next((run for run in saved[index::-1] if not run.is_bad), a)
        if goes_on(a, b):
            continue
        if _settings_differ(a, b):
            return f"{b.path} has other settings than {a.path}, and does not go on from its steps"
        if counter_aside(b.path) is None:
            return f"{b.path} does not go on from the steps of {a.path}"
    return None


def judged_together(runs: Sequence[Candidate]) -> list[Candidate]:
    """For runs in order. One that blew up before its first save has no good one to show it."""
    judged: list[Candidate] = []
    for run in runs:
        before = next((each for each in reversed(judged) if each.saves and not each.is_bad), None)
        judged.append(_judged_by(before, run) if before and goes_on(before, run) else run)
    return judged


def _judged_by(before: Candidate, run: Candidate) -> Candidate:
    good = {(v.series, v.rank): v.values for v in before.saves if v.health == "good"}
    found = {}
    for row in run.saves:
        last_good = good.get((row.series, row.rank))
        if row.values and last_good and not row.is_bad:
            verdict = judge(row.values, row.step, last_good)
            if verdict.health != "bad" or row.diagnosis.is_decided:
                return run  # it has a save of its own to judge the others by
            found[row.id] = Diagnosis("bad", verdict.reason, "bad_values")
    if not found:
        return run
    first = next(iter(found.values()))
    rows = [v if v.is_bad else v._replace(diagnosis=found.get(v.id, first)) for v in run.versions]
    return run._replace(versions=rows)
