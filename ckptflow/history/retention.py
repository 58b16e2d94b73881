"""What stays and what goes, with a reason each. Pure: `prune` and `expire` carry the plan out."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import groupby, takewhile
from operator import attrgetter
from typing import Literal, NamedTuple

from ckptflow.history.comparison import fuller_layouts
from ckptflow.history.folders import newest_job
from ckptflow.history.latest import is_newer, whole_groups
from ckptflow.history.lineage import line_of
from ckptflow.history.order import comparable_steps
from ckptflow.history.parts import SaveParts
from ckptflow.history.ranking import ends_to_keep, has_metric, rank_by_metric
from ckptflow.model.health import Diagnosis
from ckptflow.model.history import History
from ckptflow.model.saves import FINAL_MODEL, Mode
from ckptflow.model.versions import Group, Version, by_series, fullest_versions
from ckptflow.settings import Policy
from ckptflow.text import human_duration, some

Scope = Literal["disk", "archive"]
Reasons = Iterator[tuple[Version, str]]


class Decision(NamedTuple):
    version: Version
    keep: bool
    reason: str


def plan(
    history: History, policy: Policy, scope: Scope, now: float, among: set[str] | None = None
) -> list[Decision]:
    """A decision for every checkpoint that is on disk, or in the archive, and `among` versions."""
    held = [v for v in history.versions if (v.on_disk if scope == "disk" else v.stored)]
    held = [version for version in held if among is None or version.id in among]
    if not policy.has_rules:
        return [Decision(version, True, "no rule was given") for version in held]
    if scope == "archive" and any(f.kind == "two_writers" for f in history.open_findings):
        return [Decision(version, True, "two folders save into this run") for version in held]
    whole = [v for v in held if v.status == "complete" and (scope == "disk" or not v.damaged)]
    if policy.metric and whole and not has_metric(history.versions, policy.metric):
        return [Decision(v, True, f"no checkpoint has the metric {policy.metric}") for v in held]
    sound = [version for version in whole if not version.is_bad]
    kept = [
        *_last_good_saves(history, whole),
        *_kept(history, held, sound, policy, scope, now),
    ]
    if bad := {version.id for version in whole if version.is_bad}:
        # A verdict may be wrong, so it takes from no save what the rules would have given it.
        cleared = [v._replace(diagnosis=Diagnosis()) if v.id in bad else v for v in whole]
        had_they_been_good = _kept(history, held, cleared, policy, scope, now)
        kept += ((v, reason) for v, reason in had_they_been_good if v.id in bad)
    reasons: dict[str, list[str]] = {}
    for version, reason in kept:
        reasons.setdefault(version.id, []).append(reason)
    reasons |= _rest_of_each_save(held, fullest_versions(whole), reasons.keys())
    return [
        Decision(
            v, v.id in reasons, ", ".join(dict.fromkeys(reasons.get(v.id, ["no rule keeps it"])))
        )
        for v in held
    ]


def in_their_place(decisions: Sequence[Decision]) -> list[list[Version]]:
    """Of each series, the archived saves that stay and that the run would go on from."""
    kept = (row for row, keep, _ in decisions if keep and row.restorable and not row.is_bad)
    return [[v for v in rows if v.can_resume] or rows for rows in by_series(kept).values()]


def _kept(
    history: History,
    held: list[Version],
    sound: list[Version],
    policy: Policy,
    scope: Scope,
    now: float,
) -> Reasons:
    """`sound` are those of `held` that count toward the rules."""
    saves, newest = fullest_versions(sound), newest_job(history.versions)
    yield from _always_kept(history, held, saves, scope)
    yield from _whole_steps(history, saves, policy.min_keep)
    yield from _last_of_fuller_layouts(history, saves)
    ends = ends_to_keep(history.versions, policy.metric, policy.mode) if policy.metric else []
    for series in by_series(saves).values():
        series.sort(key=lambda version: version.job == newest)
        yield from _by_rules(series, policy, ends, now)
        yield from _safety_net(series, policy.min_keep, scope)


def _rest_of_each_save(
    held: list[Version], saves: list[Version], kept: Collection[str]
) -> dict[str, list[str]]:
    """A save stays whole: with all its ranks and parts, in its fullest version."""
    fullest, parts = {version.save_key: version for version in saves}, SaveParts(saves)
    together: dict[object, list[Version]] = {}
    for version in held:
        together.setdefault(version.save_key, []).append(version)
        if version.save.rank is not None:
            together.setdefault(_step_across_ranks(version), []).append(version)
    more: dict[str, list[str]] = {}
    pending = [version for version in held if version.id in kept]
    for version in pending:
        if (main := fullest.get(version.save_key)) is None:
            continue
        paths = {file.path for file in main.save.files}
        others = together.pop(version.save_key, [])
        wanted = {
            "the fullest version of a save that stays": [main],
            "has files that the fullest version lacks": [
                v for v in others if any(file.path not in paths for file in v.save.files)
            ],
            "another rank of this step is kept": together.pop(_step_across_ranks(version), []),
            "another part of this save is kept": parts.of(version),
        }
        for reason, versions in wanted.items():
            for other in versions:
                if other.id not in kept and other.id not in more:
                    more[other.id] = [reason]
                    pending.append(other)
    return more


def _whole_steps(history: History, whole: list[Version], min_keep: int) -> Reasons:
    """While one rank runs ahead, its newest saves are not ones that the run can resume from."""
    usable = {v.id for v in whole if v.can_resume and v.save.rank is not None}
    families: dict[str | None, list[Group]] = {}
    for group in whole_groups(history.versions, lambda version: version.id in usable):
        families.setdefault(group[0].save.family, []).append(group)
    for groups in families.values():
        yield from (
            (v, f"the newest {min_keep} always stay") for group in groups[-min_keep:] for v in group
        )


def _step_across_ranks(version: Version) -> tuple[str | None, int | None, int]:
    return version.save.family, version.save.step, version.attempt


def _last_of_fuller_layouts(history: History, saves: list[Version]) -> Reasons:
    """Only a person knows whether the saves after it can do without a rank or a part."""
    accepted = {(v.save.series, v.job): v.sequence or 0 for v in history.versions if v.is_accepted}
    for name, series in by_series(saves).items():
        for job, of_job in groupby(series, attrgetter("job")):
            since = [v for v in of_job if (v.sequence or 0) >= accepted.get((name, job), 0)]
            for version, lacking in fuller_layouts(since):
                yield version, f"the last with {some(lacking, 2)}, until you accept a later save"


def _last_good_saves(history: History, whole: list[Version]) -> Reasons:
    """Of each series that ends in saves that are not good."""
    held = {version.id for version in whole}
    for series in by_series(v for v in history.versions if v.status == "complete").values():
        for _, of_job in groupby(series, attrgetter("job")):
            line = line_of(list(of_job))
            if line[-1].counts_as_good:
                continue
            keys = {version.save_key for version in line}
            saves = fullest_versions(v for v in series if v.id in held and v.save_key in keys)
            good = [version for version in saves if version.counts_as_good]
            if not good:  # after a restart that was sick from its first save
                good = [v for v in series if v.id in held and v.counts_as_good]
                good = fullest_versions(v for v in good if v.job == line[-1].job)
            resumable = [version for version in good if version.can_resume]
            yield from ((version, "the last good save") for version in good[-1:] + resumable[-1:])
            if line[-1].diagnosis.kind == "bad_values":
                unread = takewhile(attrgetter("is_unread"), reversed(resumable or good))
                read = [version for version in resumable or good if not version.is_unread]
                yield from ((v, "may be the last good save") for v in [*unread, *read[-1:]])


def _always_kept(
    history: History, held: list[Version], saves: list[Version], scope: Scope
) -> Reasons:
    newest_of_name = {version.name: version for version in held}
    named = {"a pointer file names it": history.pointers, "a link leads to it": history.linked}
    for reason, names in named.items():
        yield from ((newest_of_name[name], reason) for name in names if name in newest_of_name)
    complete = [version for version in history.versions if version.status == "complete"]
    last_saves = {(version.save.series, version.job): version for version in complete}
    for last in [*last_saves.values(), *history.latest]:
        yield from ((version, "the trainer's best") for version in best_named_by(last, saves))
    finals = {version.job: version for version in held if version.name == FINAL_MODEL}
    yield from ((version, "the final model") for version in finals.values())
    if any(finding.kind == "two_writers" for finding in history.findings):
        last_saves_by = {(v.save.series, v.writer): v for v in saves if v.can_resume}
        yield from ((version, "the last of its folder") for version in last_saves_by.values())
    for version in held:
        checks = {
            "the latest": version.is_latest,
            "pinned": version.pinned,
            version.status: version.status != "complete",
            "not archived": version.status == "complete" and not version.stored,
            "its archived copy is damaged": version.damaged,
            f"still on disk on {version.place.host}": scope == "archive" and version.on_disk,
        }
        yield from ((version, reason) for reason, applies in checks.items() if applies)


def best_named_by(last: Version, versions: Iterable[Version]) -> list[Version]:
    """The version that `last` calls its best: the one that had that name then, if it is known."""
    if not last.save.best:
        return []
    named = fullest_versions(v for v in versions if (v.name, v.job) == (last.save.best, last.job))
    return ([version for version in named if not is_newer(version, last)] or named)[-1:]


def _last(saves: list[Version], count: int) -> Iterator[tuple[Version, str]]:
    """The last ones in order, and those that one witness alone would take for the last."""
    if not saves:
        return
    last = saves[-count:]
    yield from ((version, "") for version in last)
    of_job = [version for version in saves if version.job == saves[-1].job]
    witnesses: dict[str, list[float | None]] = {
        "step": list(comparable_steps(of_job)),
        "time": [version.time for version in of_job],
        "arrival": [version.arrival for version in of_job],
    }
    kept = {version.id for version in last}
    yield from ((v, " by descent") for v in line_of(of_job)[-count:] if v.id not in kept)
    for name, values in witnesses.items():
        if sum(value is None for value in values[-count:]) == len(values[-count:]):
            continue  # it has nothing to say of the newest saves
        order = sorted((value, i) for i, value in enumerate(values) if value is not None)
        lowest = min(value for value in values[-count:] if value is not None)
        for value, index in order[-count:]:
            if value > lowest and of_job[index].id not in kept:
                yield of_job[index], f" by {name}"


def _safety_net(series: list[Version], min_keep: int, scope: Scope) -> Reasons:
    resumable = [version for version in series if version.can_resume]
    newest = {version.id: (version, by) for version, by in _last(series, min_keep)}
    yield from ((v, f"the newest {min_keep}{by} always stay") for v, by in newest.values())
    for version, by in _last(resumable, min_keep):
        if version.id not in newest:
            yield version, f"the newest {min_keep} resumable{by} always stay"
    if scope == "archive":
        for attempt, version in {version.attempt: version for version in resumable}.items():
            yield version, f"last resumable of attempt {attempt}"
    for version in list({version.job: version for version in series}.values())[:-1]:
        yield version, "the last of an earlier job"


def _by_rules(series: list[Version], policy: Policy, ends: list[Mode], now: float) -> Reasons:
    if policy.keep_last:
        yield from (
            (v, f"last {policy.keep_last}{by}") for v, by in _last(series, policy.keep_last)
        )
    if policy.keep_within is not None:
        reason = f"within {human_duration(policy.keep_within)}"
        yield from ((version, reason) for version in _within(series, policy.keep_within, now))
    for _, rows in groupby(series, attrgetter("job")):
        of_job = list(rows)
        if policy.keep_every:
            milestones = _milestones(of_job, policy.keep_every)
            milestones += _milestones(line_of(of_job), policy.keep_every)
            yield from ((version, f"every {policy.keep_every:,}") for version in milestones)
        unsure = " (either end may be the good one: give a mode)" * (len(ends) > 1)
        for mode in ends:
            for version in rank_by_metric(of_job, policy.metric or "", mode)[: policy.keep_best]:
                yield version, f"best {policy.keep_best} by {mode} {policy.metric}{unsure}"


def _within(series: list[Version], duration: float, now: float) -> Iterator[Version]:
    """Ages count back from the newest save, so that an idle run does not age away.

    Any clock may be wrong, so a save's age is the least that its own time or its place allows.
    """
    newest, after = min(now, series[-1].saved_at or now), 0.0
    for version in series:
        after = max(after, version.trusted_time or 0)
        if version.saved_at is None or newest - max(after, version.saved_at) <= duration:
            yield version


def _milestones(series: list[Version], stride: int) -> list[Version]:
    """Each multiple of the stride or, where that was not saved, the first save past it."""
    numbered = [(v.save.step, v) for v in series if v.save.step is not None]
    exact = [(step, version) for step, version in numbered if step % stride == 0]
    covered = {0, *(step // stride for step, _ in exact)}
    firsts = {(step // stride, v.attempt): v for step, v in reversed(numbered)}
    return [v for _, v in exact] + [v for (number, _), v in firsts.items() if number not in covered]
