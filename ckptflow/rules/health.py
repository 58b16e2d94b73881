"""Each save's health, from its values, its metrics, the saves before it and what people said.

A stretch of sick saves has one finding, for as long as it concerns the run.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

from ckptflow.lineage.cut_short import sign_of_a_cut
from ckptflow.lineage.grouping import is_regular
from ckptflow.model.health import Diagnosis, Ruling
from ckptflow.model.history import History
from ckptflow.model.saves import Save
from ckptflow.model.values import Values
from ckptflow.model.versions import Version, branch_to, by_series, known_saves
from ckptflow.text import count
from ckptflow.values.judging import creeping_growth, fatal_flaws, is_trained, judge

_SAVES_COMPARED = 5
_SPIKE_FACTOR = 3
_SPIKE_SHARE = 0.25  # of the first loss. Near zero, a loss triples by chance.
_WORST_FIRST = {"bad": 0, "suspect": 1}


def with_health(history: History, rulings: Sequence[Ruling], *, by_values: bool) -> History:
    """Without `by_values`, no tensor and no metric counts."""
    complete = [version for version in history.versions if version.status == "complete"]
    decided = _decided(history, rulings)
    found = _Diagnoses(decided).of(history) if by_values else decided
    found |= {key: each for key, each in _cut_short(history) if key not in decided}
    if any(each.health in _WORST_FIRST for each in found.values()):
        found = with_stretches(complete, _spread(history.saves, found))
    unread = Diagnosis()
    rows = (
        v if (new := found.get(v.id, unread)) == v.diagnosis else v._replace(diagnosis=new)
        for v in history.versions
    )
    return replace(history, versions=tuple(rows))


def _decided(history: History, rulings: Sequence[Ruling]) -> dict[str, Diagnosis]:
    rows = [row for row in history.versions if row.status == "complete"] if rulings else []
    decided: dict[str, Diagnosis] = {}
    unnamed: set[str] = set()
    for ruling in rulings:
        reason = "accepted" if ruling.accepted else "rejected"
        reason += f": {ruling.reason}" if ruling.reason else " by a person"
        diagnosis = Diagnosis("good" if ruling.accepted else "bad", reason, is_decided=True)
        keys = set(ruling.saves)
        named = [row for row in rows if row.save_key in keys or row.id in keys]
        later = _going_on_from(history, named, rows)
        if ruling.accepted:  # what went on from them is no longer rejected with them
            decided = {v: each for v, each in decided.items() if not (v in unnamed and v in later)}
        elif ruling.is_open_ended:
            covered = {
                v for v, row in later.items() if row.source_time <= (ruling.until or math.inf)
            }
            decided |= dict.fromkeys(covered, diagnosis)
            unnamed |= covered
        decided |= dict.fromkeys((row.id for row in named), diagnosis)
        unnamed -= {row.id for row in named}
    return decided


def _cut_short(history: History) -> Iterator[tuple[str, Diagnosis]]:
    """Of the saves that cannot be checked. One that its job has gone on from was meant."""
    if all(row.checkpoint.checkable for row in history.versions):
        return
    rows = [v for v in known_saves(history.versions) if v.status == "complete"]
    starts = {start.id: start for start in history.starts}
    for series in by_series(rows).values():
        whole: list[Version] = []
        for row, after in zip(series, [*series[1:], None], strict=True):
            is_last = after is None or (after.start != row.start and starts[after.start].is_launch)
            is_open = is_last and not row.checkpoint.checkable
            if is_open and (sign := sign_of_a_cut(row, whole, history)):
                yield row.id, Diagnosis("bad", sign)
            else:
                whole.append(row)


def _going_on_from(
    history: History, named: Sequence[Version], rows: Sequence[Version]
) -> dict[str, Version]:
    """The later saves of their starts, and of those that were inferred to continue these."""
    after: dict[str, int] = {}
    for row in named:
        after[row.start] = max(row.turn, after.get(row.start, -1))
    ids = {row.id for row in named}
    for start in (each for each in history.starts if each.is_inferred):
        parent = history.version(start.parent.version) if start.parent else None
        if parent and (parent.id in ids or parent.turn > after.get(parent.start, math.inf)):
            after.setdefault(start.id, -1)
    return {row.id: row for row in rows if row.turn > after.get(row.start, math.inf)}


class _Line(NamedTuple):
    """What a save is compared with, of those that led to it."""

    last_good: Values | None = None
    first: Version | None = None
    recent: tuple[Version, ...] = ()
    good: tuple[Version, ...] = ()


class _Diagnoses:
    def __init__(self, decided: dict[str, Diagnosis]) -> None:
        self._decided = decided
        self._found: dict[str, Diagnosis] = {}
        self._sound: dict[str, Values] = {}  # the values that later saves are compared with
        self._early: dict[str, Values | None] = {}  # those, of the first save that led to each
        self._models: dict[tuple[object, ...], list[Version]] = {}  # those, of finished series

    def of(self, history: History) -> dict[str, Diagnosis]:
        sound = (row for row in history.versions if row.sound)
        # Long series first: a `last.ckpt` or a final model has only them to be compared with.
        for series in sorted(by_series(sound).values(), key=len, reverse=True):
            lines: dict[str | None, _Line] = {}
            for version in series:
                line = lines.get(version.standing.previous, _Line())
                if version.status == "complete":
                    found = self._found[version.id] = self._diagnose(version, line)
                    is_good = found.health not in _WORST_FIRST
                    line = _Line(
                        self._sound.get(version.id, line.last_good),
                        line.first or version,
                        (*line.recent, version)[-_SAVES_COMPARED:],
                        (*line.good, version)[-_SAVES_COMPARED:] if is_good else line.good,
                    )
                lines[version.save_key] = line
            for version in (each for each in series if each.id in self._sound):
                self._models.setdefault(_model_of(version), []).append(version)
        return self._found

    def _diagnose(self, version: Version, branch: _Line) -> Diagnosis:
        line, last_good = branch.recent, branch.last_good
        found, values = self._by_values(version, line, last_good), version.values
        early = self._early[version.id] = self._early[line[-1].id] if line else None
        if values and found.health == "good" and (growth := creeping_growth(values, early)):
            found = Diagnosis("suspect", growth, "suspect_values")
        decided = self._decided.get(version.id)
        if values and not values.unread and (decided or found).health == "good":
            self._sound[version.id] = values
            if is_trained(values) and (decided or early is None):
                self._early[version.id] = values
        if decided and decided.health == found.health == "bad":
            return found._replace(reason=f"{found.reason}; {decided.reason}", is_decided=True)
        if decided or found.health in _WORST_FIRST:
            return decided or found
        if note := nonfinite_metrics(version):
            return Diagnosis("suspect", note)
        if branch.first and (spike := _loss_spike(version, branch.first, branch.good[::-1])):
            return Diagnosis("suspect", spike, "loss_spike")
        return found

    def _by_values(
        self, version: Version, line: Sequence[Version], last_good: Values | None
    ) -> Diagnosis:
        if (values := version.values) is None:
            return Diagnosis()
        earlier = [(v.step, v.values) for v in line if v.values]
        verdict = judge(values, version.step, last_good, earlier)
        if last_good is None and verdict.health != "bad":
            alike = reversed(self._models.get(_model_of(version), ()))
            other = next((v for v in alike if _is_before(v, version)), None)
            second = judge(values, version.step, other.values) if other else verdict
            verdict = second if second.health == "bad" else verdict
        kind = f"{verdict.health}_values" if verdict.health in _WORST_FIRST else None
        fatal = values.flaws and fatal_flaws(values, last_good, earlier[-1][1] if earlier else None)
        return Diagnosis(verdict.health, verdict.reason, kind, is_nonfinite=bool(fatal))


def _model_of(version: Version) -> tuple[object, ...]:
    return version.job, version.rank, version.values and version.values.parameters


def _is_before(a: Version, b: Version) -> bool:
    if a.step is None or b.step is None or a.checkpoint.step_kind != b.checkpoint.step_kind:
        return a.turn < b.turn
    return a.step < b.step


def nonfinite_metrics(version: Version) -> str | None:
    save = version.checkpoint
    if save.notes and (note := version.nonfinite):
        return note
    return ", ".join(f"{k} is {v}" for k, v in save.metrics if not math.isfinite(v)) or None


def _loss_spike(version: Version, first: Version, good: Iterable[Version]) -> str | None:
    losses = [(name, value) for name, value in version.checkpoint.metrics if "loss" in name.lower()]
    recent = [dict(v.checkpoint.metrics) for v in good] if losses else []
    for name, value in losses:
        before = [metrics[name] for metrics in recent if name in metrics]
        if len(before) < 2 or min(before) <= 0 or "scale" in name.lower():
            continue
        usual, start = (
            sorted(before)[len(before) // 2],
            dict(first.checkpoint.metrics).get(name, max(before)),
        )
        if value > max(_SPIKE_FACTOR * usual, usual + _SPIKE_SHARE * start, *before):
            return f"{name} rose from {before[0]:.4g} to {value:.4g}"
    return None


def _spread(saves: Sequence[Save], found: dict[str, Diagnosis]) -> dict[str, Diagnosis]:
    """A save is judged as one: each of its ranks and parts is as sick as the sickest."""

    def rank(row: Version) -> int:
        return _WORST_FIRST.get(found.get(row.id, Diagnosis()).health or "", 2)

    spread = dict(found)
    for save in (each for each in saves if len(each.versions) > 1):
        rows = [v for v in save.versions if v.rank is not None or is_regular(v)]
        rows = [row for row in rows if row.status == "complete"]
        sickest = min(rows, key=rank, default=None)
        for row in rows:
            if sickest and row.part != sickest.part and rank(row) > rank(sickest):
                sick = found[sickest.id]
                reason = f"{sickest.name} of the same save is {sick.health}"
                if not found.get(row.id, Diagnosis()).is_decided:
                    spread[row.id] = Diagnosis(sick.health, reason, is_decided=sick.is_decided)
    return spread


class _Stretch(NamedTuple):
    kind: str
    saves: list[Version]
    last_good: Version | None

    @property
    def steps(self) -> tuple[float, float]:
        steps = [version.step for version in self.saves if version.step is not None]
        return min(steps, default=math.inf), max(steps, default=math.inf)


def with_stretches(
    versions: Sequence[Version], found: dict[str, Diagnosis]
) -> dict[str, Diagnosis]:
    versions = [v._replace(diagnosis=found.get(v.id, Diagnosis())) for v in versions]
    found, stretches = dict(found), list[_Stretch]()
    for series in by_series(versions).values():
        for version in _given_up(series):
            found[version.id] = version.diagnosis._replace(given_up=True)
        if led := [v for v in series if not v.standing.is_left and v.job == series[-1].job]:
            stretches += _open_stretches(branch_to(led[-1], series))
    # A final model has no step for a restart to go back behind.
    newest_good = max((v.arrival for v in versions if v.counts_as_good), default=0)
    stretches = [
        each
        for each in stretches
        if each.steps[0] != math.inf or (each.saves[-1].arrival) >= newest_good
    ]
    reported: list[_Stretch] = []
    for stretch in sorted(stretches, key=lambda each: (each.steps[0], each.saves[0].name)):
        if not any(_covers(other, stretch) for other in reported):
            reported.append(stretch)
            first = stretch.saves[0]
            # On the save's first version, so that a file added later raises nothing new.
            first = next(version for version in versions if version.save_key == first.save_key)
            found[first.id] = first.diagnosis._replace(kind=stretch.kind, finding=_say(stretch))
    return found


def _given_up(series: Sequence[Version]) -> Iterator[Version]:
    """Suspect saves only if the run went back to just the last good one, and not by accident."""
    by_key = {version.save_key: version for version in series}
    for (_, is_left), rows in groupby(series, attrgetter("start", "standing.is_left")):
        left = list(rows) if is_left else []
        before = by_key.get(left[0].standing.previous or "") if left else None
        is_meant = before and before.counts_as_good and not any(v.counts_as_good for v in left)
        yield from (version for version in left if version.is_bad or is_meant)


def _open_stretches(line: Sequence[Version]) -> Iterator[_Stretch]:
    last_good = None
    newest_good = max((v.arrival for v in line if v.counts_as_good), default=0)
    for kind, rows in groupby(line, lambda version: version.diagnosis.kind):
        saves = list(rows)
        is_healed = kind == "bad_values" and saves[-1] is not line[-1]
        is_healed = is_healed and newest_good > (saves[-1].arrival)
        is_dealt_with = is_healed or all(version.diagnosis.is_decided for version in saves)
        if kind and not is_dealt_with and any(v.on_disk or v.stored for v in saves):
            yield _Stretch(kind, saves, last_good)
        last_good = next((v for v in reversed(saves) if v.counts_as_good), last_good)


def _covers(a: _Stretch, b: _Stretch) -> bool:
    """Another series shows the same trouble: `last.ckpt`, a rank, the final model."""
    is_other_series = a.saves[0].series != b.saves[0].series
    overlaps = b.steps[0] <= a.steps[1] or b.steps[0] == math.inf
    return a.kind == b.kind and is_other_series and overlaps


def _say(stretch: _Stretch) -> str:
    first, *later = stretch.saves
    health = first.health if stretch.kind != "bad_values" else "bad"
    rest = f", and {'so is' if len(later) == 1 else 'so are'} {count(len(later), 'later save')}"
    good = stretch.last_good
    before = f"The last good save is {_named(good)}" if good else "No good save is known before it"
    return f"{_named(first)} is {health}{rest if later else ''}: {first.diagnosis.reason}. {before}"


def _named(version: Version) -> str:
    save = version.checkpoint
    kind = "epoch" if save.step_kind == "epoch" else "step"
    return version.name if save.step is None else f"{version.name} ({kind} {save.step})"
