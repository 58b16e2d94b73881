"""What stays and what goes, with a reason each. Pure: `prune` and `expire` carry the plan out."""

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from enum import StrEnum
from itertools import takewhile
from operator import attrgetter
from typing import Literal, NamedTuple

from ckptflow.lineage.comparison import fuller_layouts
from ckptflow.lineage.inference import may_be_the_last
from ckptflow.lineage.latest import rollback_targets
from ckptflow.model.checkpoints import FINAL_MODEL, Mode
from ckptflow.model.health import Diagnosis
from ckptflow.model.history import History
from ckptflow.model.labels import names_in_force
from ckptflow.model.nodes import WRITER
from ckptflow.model.versions import Version, by_line, by_series, fullest_versions, known_saves
from ckptflow.rules.ranking import ends_to_keep, has_metric, rank_by_metric
from ckptflow.rules.scores import awaiting_a_score
from ckptflow.settings import Policy
from ckptflow.text import human_duration, human_time, some

Scope = Literal["disk", "archive"]
Reasons = Iterator[tuple[Version, str]]


class Reason(StrEnum):
    """Those that other rules go by. Any other reason is only for people to read."""

    NO_RULE = "no rule was given"
    FINISHED = "the run has finished"
    UNKNOWN = "no rule applies to unknown files"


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
    unknown = [Decision(version, True, Reason.UNKNOWN) for version in held if version.is_unknown]
    return unknown + _plan(history, known_saves(held), policy, scope, now)


def _plan(
    history: History, held: list[Version], policy: Policy, scope: Scope, now: float
) -> list[Decision]:
    if not policy.has_rules:
        return [Decision(version, True, Reason.NO_RULE) for version in held]
    if scope == "archive" and history.rivals:
        return [Decision(version, True, "two folders save into this run") for version in held]
    whole = [v for v in held if v.status == "complete" and (scope == "disk" or not v.damaged)]
    may_wait = scope == "archive" or history.unlogged is None  # no log may fill the disk
    if may_wait and policy.metric and whole and not has_metric(history.versions, policy.metric):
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
    reasons |= _rest_of_each_save(held, whole, reasons.keys())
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
    saves, targets = fullest_versions(sound), rollback_targets(history)
    yield from _always_kept(history, held, saves, scope)
    yield from (
        (v, "a rollback goes back to it") for v in held if v.id in targets and not v.is_latest
    )
    yield from _whole_steps(history, saves, policy.min_keep)
    yield from _last_of_fuller_layouts(history, saves)
    may_wait = [] if policy.has_budget else saves  # a full disk would end the job
    for row, until in awaiting_a_score(history, may_wait, policy.metric, now):
        when = human_time(until) if until < math.inf else "a pass has read its log"
        yield row, f"awaits its {policy.metric} until {when}"
    ends = ends_to_keep(history.versions, policy.metric, policy.mode) if policy.metric else []
    for series in by_line(saves):
        yield from _by_rules(series, policy, ends, now)
        yield from _safety_net(series, policy.min_keep, scope)
        for target in (row for row in series if row.id in targets):
            before = [row for row in _led(series) if row.turn < target.turn]
            count = max(policy.min_keep, policy.keep_last or 0) - 1
            yield from ((v, "before the target of a rollback") for v in before[::-1][:count])


def _rest_of_each_save(
    held: list[Version], whole: list[Version], kept: Collection[str]
) -> dict[str, list[str]]:
    """A save stays with all its ranks and parts, each in its fullest version."""
    staying = {row.standing.save for row in held if row.id in kept and row.status == "complete"}
    fullest = {row.save_key: row for row in fullest_versions(whole)}
    own, more = {row.save_key for row in held if row.id in kept}, {}
    for row in (v for v in held if v.standing.save in staying and v.id not in kept):
        main = fullest.get(row.save_key)
        if main and main.id != row.id:
            paths = {file.path for file in main.checkpoint.files}
            if any(file.path not in paths for file in row.checkpoint.files):
                more[row.id] = ["has files that the fullest version lacks"]
        elif row.save_key in own:
            more[row.id] = ["the fullest version of a save that stays"]
        else:
            other = "part of this save" if row.rank is None else "rank of this step"
            more[row.id] = [f"another {other} is kept"]
    return more


def _whole_steps(history: History, whole: list[Version], min_keep: int) -> Reasons:
    """While one rank runs ahead, its newest saves are not ones that the run can resume from."""
    usable = {v.id: v for v in whole if v.can_resume and v.rank is not None}
    groups = (save.pick(lambda row: row.id in usable) for save in history.saves if usable)
    for firsts in by_line(group[0] for group in groups if group):
        yield from ((row, f"the newest {min_keep} always stay") for row in _led(firsts)[-min_keep:])


def _last_of_fuller_layouts(history: History, saves: list[Version]) -> Reasons:
    """Only a person knows whether the saves after it can do without a rank or a part."""
    accepted = {(v.series, v.job): v.turn for v in history.versions if v.is_accepted}
    for series in by_line(saves):
        since = accepted.get((series[0].series, series[0].job), 0)
        for version, lacking in fuller_layouts([row for row in series if row.turn >= since]):
            yield version, f"the last with {some(lacking, 2)}, until you accept a later save"


def _last_good_saves(history: History, whole: list[Version]) -> Reasons:
    """Of each series that ends in saves that are not good."""
    held = {version.id for version in whole}
    for series in by_line(v for v in history.versions if v.status == "complete"):
        last = _led(series)[-1]
        if last.counts_as_good:
            continue
        saves = fullest_versions(v for v in series if v.id in held and v.counts_as_good)
        good = _led(saves)
        resumable = [version for version in good if version.can_resume]
        yield from ((version, "the last good save") for version in good[-1:] + resumable[-1:])
        if last.diagnosis.kind == "bad_values":
            unread = takewhile(attrgetter("is_unread"), reversed(resumable or good))
            read = [version for version in resumable or good if not version.is_unread]
            yield from ((v, "may be the last good save") for v in [*unread, *read[-1:]])


def _led(series: list[Version]) -> list[Version]:
    """Those on the job's branch or, if that has none, all."""
    return [row for row in series if not row.standing.is_left] or series


def _always_kept(
    history: History, held: list[Version], saves: list[Version], scope: Scope
) -> Reasons:
    newest_of_name = {version.name: version for version in held}
    named = {"a pointer file names it": history.pointers, "a link leads to it": history.linked}
    for reason, names in named.items():
        yield from ((newest_of_name[name], reason) for name in names if name in newest_of_name)
    complete = (version for version in history.versions if version.status == "complete")
    for last in [*(_led(series)[-1] for series in by_line(complete)), *history.latest]:
        yield from ((version, "the trainer's best") for version in best_named_by(last, saves))
    finals = {version.standing.line: version for version in held if version.name == FINAL_MODEL}
    yield from ((version, "the final model") for version in finals.values())
    for name, versions in names_in_force(history.namings).items():
        yield from ((version, f"named {name}") for version in held if version.id in versions)
    for version in held:
        if version.forks and scope == "archive":
            yield version, f"the parent of {some(version.forks, 3)}"
        checks = {
            "the latest": version.is_latest,
            "pinned": version.pinned,
            version.status: version.status != "complete",
            "not archived": version.status == "complete"
            and not (version.stored or _is_given_up(version)),
            "its archived copy is damaged": version.damaged,
            f"still on disk on {version.place.host}": scope == "archive" and version.on_disk,
        }
        yield from ((version, reason) for reason, applies in checks.items() if applies)


def _is_given_up(row: Version) -> bool:
    """A host's share is of no use once the rest has expired, and can never be archived again."""
    return row.writer == WRITER and row.expired_at is not None


def best_named_by(last: Version, versions: Iterable[Version]) -> list[Version]:
    """The version that `last` calls its best: the one that had that name then, if it is known."""
    if not last.checkpoint.best:
        return []
    named = fullest_versions(
        v for v in versions if (v.name, v.job) == (last.checkpoint.best, last.job)
    )
    return ([version for version in named if version.turn <= last.turn] or named)[-1:]


def _last(saves: list[Version], count: int) -> Iterator[tuple[Version, str]]:
    """The last ones of the branch. Only a rollback gives up the others for sure."""
    last = {row.id: (row, "") for row in _led(saves)[-count:]}
    undecided = [row for row in saves if not row.standing.is_rolled_back]
    others = [(row, "start") for row in undecided[-count:]]
    for row, sign in [*others, *may_be_the_last(undecided, count)]:
        last.setdefault(row.id, (row, f" by {sign}"))
    return iter(last.values())


def _safety_net(series: list[Version], min_keep: int, scope: Scope) -> Reasons:
    resumable = [version for version in series if version.can_resume]
    newest = {version.id: (version, by) for version, by in _last(series, min_keep)}
    yield from ((v, f"the newest {min_keep}{by} always stay") for v, by in newest.values())
    for version, by in _last(resumable, min_keep):
        if version.id not in newest:
            yield version, f"the newest {min_keep} resumable{by} always stay"
    if scope == "archive":
        ends = {row.attempt: row for row in resumable if not row.standing.is_rolled_back}
        yield from ((row, f"last resumable of attempt {attempt}") for attempt, row in ends.items())


def _by_rules(series: list[Version], policy: Policy, ends: list[Mode], now: float) -> Reasons:
    if policy.keep_last:
        yield from (
            (v, f"last {policy.keep_last}{by}") for v, by in _last(series, policy.keep_last)
        )
    if policy.keep_within is not None:
        reason = f"within {human_duration(policy.keep_within)}"
        yield from ((version, reason) for version in _within(series, policy.keep_within, now))
    if policy.keep_every:
        milestones = _milestones(series, policy.keep_every)
        milestones += _milestones(_led(series), policy.keep_every)
        yield from ((version, f"every {policy.keep_every:,}") for version in milestones)
    unsure = " (either end may be the good one: give a mode)" * (len(ends) > 1)
    for mode in ends:
        for version in rank_by_metric(series, policy.metric or "", mode)[: policy.keep_best]:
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
    numbered = [(v.step, v) for v in series if v.step is not None]
    exact = [(step, version) for step, version in numbered if step % stride == 0]
    covered = {0, *(step // stride for step, _ in exact)}
    firsts = {(step // stride, v.attempt): v for step, v in reversed(numbered)}
    return [v for _, v in exact] + [v for (number, _), v in firsts.items() if number not in covered]
