"""Each save's health: from its values, its metrics, the saves before it, and what people said."""

import math
from collections.abc import Iterable, Sequence
from itertools import islice

from ckptflow.history.latest import is_newer
from ckptflow.history.lineage import descents
from ckptflow.history.parts import SaveParts, is_regular
from ckptflow.history.stretches import with_stretches
from ckptflow.model.health import Diagnosis, Ruling
from ckptflow.model.values import Values
from ckptflow.model.versions import Version, by_series
from ckptflow.values.judging import creeping_growth, fatal_flaws, is_trained, judge

_SAVES_COMPARED = 5
_SPIKE_FACTOR = 3
_SPIKE_SHARE = 0.25  # of the first loss. Near zero, a loss triples by chance.
_WORST_FIRST = {"bad": 0, "suspect": 1}


def with_health(
    versions: Sequence[Version], rulings: Sequence[Ruling], *, by_values: bool
) -> Sequence[Version]:
    """`versions` are in order. Without `by_values`, only what people said counts."""
    complete = [version for version in versions if version.status == "complete"]
    decided = _decided(complete, rulings)
    found = _Diagnoses(decided).of(complete) if by_values else decided
    if any(each.health in _WORST_FIRST for each in found.values()):
        found = with_stretches(complete, _spread(complete, found))
    unread = Diagnosis()
    return [
        v if (new := found.get(v.id, unread)) == v.diagnosis else v._replace(diagnosis=new)
        for v in versions
    ]


def _decided(versions: Sequence[Version], rulings: Sequence[Ruling]) -> dict[str, Diagnosis]:
    decided: dict[str, Diagnosis] = {}
    for ruling in rulings:
        reason = "accepted" if ruling.accepted else "rejected"
        reason += f": {ruling.reason}" if ruling.reason else " by a person"
        diagnosis = Diagnosis("good" if ruling.accepted else "bad", reason, is_decided=True)
        decided |= dict.fromkeys((v.id for v in _ruled_on(versions, ruling)), diagnosis)
    return decided


def _ruled_on(versions: Sequence[Version], ruling: Ruling) -> list[Version]:
    keys = set(ruling.saves)
    named = [v for v in versions if v.save_key in keys or v.id in keys]
    last = {version.save.series: version for version in named} if ruling.is_open_ended else {}

    def was_only_seen_late(version: Version) -> bool:
        written_at = version.save.source_changed_at or version.saved_at or math.inf
        if version.save.step is None:
            return any(
                v.writer == version.writer and (v.saved_at or 0) < (version.saved_at or 0)
                for v in last.values()
                if written_at <= ruling.at
            )
        before = last.get(version.save.series)
        if before is None or (version.attempt, version.writer) != (before.attempt, before.writer):
            return False
        goes_on = (version.save.step or 0) > (before.save.step or 0)
        return goes_on and written_at <= ruling.at

    return [*named, *filter(was_only_seen_late, versions if last else ())]


class _Diagnoses:
    def __init__(self, decided: dict[str, Diagnosis]) -> None:
        self._decided = decided
        self._found: dict[str, Diagnosis] = {}
        self._sound: dict[str, Values] = {}  # the values that later saves are compared with
        self._early: dict[str, Values | None] = {}  # those, of the first save that led to each
        self._models: dict[tuple[object, ...], list[Version]] = {}  # those, of finished series

    def of(self, versions: Sequence[Version]) -> dict[str, Diagnosis]:
        # Long series first: a `last.ckpt` or a final model has only them to be compared with.
        for series in sorted(by_series(versions).values(), key=len, reverse=True):
            references: dict[str, Values | None] = {}
            for version, line, _ in descents(series):
                last_good = references[line[-1].id] if line else None
                self._found[version.id] = self._diagnose(version, line, last_good)
                references[version.id] = self._sound.get(version.id, last_good)
            for version in (each for each in series if each.id in self._sound):
                self._models.setdefault(_model_of(version), []).append(version)
        return self._found

    def _diagnose(
        self, version: Version, line: Sequence[Version], last_good: Values | None
    ) -> Diagnosis:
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
        good = (v for v in reversed(line) if self._found[v.id].health not in _WORST_FIRST)
        if line and (spike := _loss_spike(version, line[0], good)):
            return Diagnosis("suspect", spike, "loss_spike")
        return found

    def _by_values(
        self, version: Version, line: Sequence[Version], last_good: Values | None
    ) -> Diagnosis:
        if (values := version.values) is None:
            return Diagnosis()
        earlier = [(v.save.step, v.values) for v in line[-_SAVES_COMPARED:] if v.values]
        verdict = judge(values, version.save.step, last_good, earlier)
        if last_good is None and verdict.health != "bad":
            alike = reversed(self._models.get(_model_of(version), ()))
            other = next((v for v in alike if _is_before(v, version)), None)
            second = judge(values, version.save.step, other.values) if other else verdict
            verdict = second if second.health == "bad" else verdict
        kind = f"{verdict.health}_values" if verdict.health in _WORST_FIRST else None
        fatal = values.flaws and fatal_flaws(values, last_good, earlier[-1][1] if earlier else None)
        return Diagnosis(verdict.health, verdict.reason, kind, is_nonfinite=bool(fatal))


def _model_of(version: Version) -> tuple[object, ...]:
    return version.job, version.save.rank, version.values and version.values.parameters


def _is_before(a: Version, b: Version) -> bool:
    if a.save.step is None or b.save.step is None or a.save.step_kind != b.save.step_kind:
        return not is_newer(a, b)
    return a.save.step < b.save.step


def nonfinite_metrics(version: Version) -> str | None:
    save = version.save
    if save.notes and (note := version.nonfinite):
        return note
    return ", ".join(f"{k} is {v}" for k, v in save.metrics if not math.isfinite(v)) or None


def _loss_spike(version: Version, first: Version, good: Iterable[Version]) -> str | None:
    losses = [(name, value) for name, value in version.save.metrics if "loss" in name.lower()]
    recent = [dict(v.save.metrics) for v in islice(good, _SAVES_COMPARED)] if losses else []
    for name, value in losses:
        before = [metrics[name] for metrics in recent if name in metrics]
        if len(before) < 2 or min(before) <= 0 or "scale" in name.lower():
            continue
        usual, start = (
            sorted(before)[len(before) // 2],
            dict(first.save.metrics).get(name, max(before)),
        )
        if value > max(_SPIKE_FACTOR * usual, usual + _SPIKE_SHARE * start, *before):
            return f"{name} rose from {before[0]:.4g} to {value:.4g}"
    return None


def _spread(versions: Sequence[Version], found: dict[str, Diagnosis]) -> dict[str, Diagnosis]:
    """A save is judged as one: each of its ranks and parts is as sick as the sickest."""
    parts, spread = SaveParts(versions), dict(found)
    ranks: dict[tuple[object, ...], list[Version]] = {}
    for version in (each for each in versions if each.save.rank is not None):
        save = version.save
        ranks.setdefault((save.family, save.step, version.attempt), []).append(version)
    for version in versions:
        sick, save = found.get(version.id, Diagnosis()), version.save
        if sick.health not in _WORST_FIRST:
            continue
        others = [v for v in parts.of(version) if is_regular(v) and is_regular(version)]
        others += [*ranks.get((save.family, save.step, version.attempt), ())]
        for other in (each for each in others if _came_together(each, version, parts, ranks)):
            own = spread.get(other.id, Diagnosis())
            is_better = _WORST_FIRST.get(own.health or "", 2) > _WORST_FIRST[sick.health]
            if is_better and not own.is_decided:
                reason = f"{version.name} of the same save is {sick.health}"
                spread[other.id] = Diagnosis(sick.health, reason, is_decided=sick.is_decided)
    return spread


def _came_together(
    other: Version,
    version: Version,
    parts: SaveParts,
    ranks: dict[tuple[object, ...], list[Version]],
) -> bool:
    """Not if the step was saved again, and `other` belongs with that save."""
    save = version.save
    at_step = parts.at_step_of(version) or ranks[save.family, save.step, version.attempt]
    namesakes = [each for each in at_step if each.save.series == save.series]
    nearest = min(namesakes, key=lambda v: abs((v.saved_at or 0) - (other.saved_at or 0)))
    return other.save.series != save.series and nearest.save_key == version.save_key
