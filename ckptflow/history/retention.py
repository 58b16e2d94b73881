"""What stays and what goes, with a reason each. Pure: `prune` and `expire` carry the plan out."""

import math
import re
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Literal, NamedTuple

from ckptflow.errors import UsageError
from ckptflow.history.latest import whole_groups
from ckptflow.model.history import History
from ckptflow.model.saves import FINAL_MODEL
from ckptflow.model.versions import Group, Version, by_series
from ckptflow.settings import Mode, Policy
from ckptflow.text import human_duration, near_names

Scope = Literal["disk", "archive"]
Reasons = Iterator[tuple[Version, str]]

_HIGHER_IS_BETTER = (
    r"acc|accuracy|f1|auc|auroc|bleu|rouge\w*|precision|recall|map\d*|m?iou|dice|psnr|ssim|"
    r"reward|return|score"
)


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
    whole = [v for v in held if v.status == "complete" and (scope == "disk" or not v.damaged)]
    if policy.metric and whole:
        require_metric(history.versions, policy.metric)
    reasons: dict[str, list[str]] = {}
    kept = [*_always_kept(history, held, scope)]
    every_save = by_series(history.versions)
    for name, series in by_series(whole).items():
        kept += _by_rules(series, every_save[name], policy, now)
        kept += _safety_net(series, policy.min_keep, scope)
    kept += _whole_steps(history, whole, policy.min_keep)
    for version, reason in kept:
        reasons.setdefault(version.id, []).append(reason)
    # One rank's file is no use without the others'.
    steps = {_save_key(v) for v in whole if v.id in reasons and v.save.rank is not None}
    for version in held:
        if version.id not in reasons and _save_key(version) in steps:
            reasons[version.id] = ["another rank of this step is kept"]
    return [
        Decision(
            v, v.id in reasons, ", ".join(dict.fromkeys(reasons.get(v.id, ["no rule keeps it"])))
        )
        for v in held
    ]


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


def _save_key(version: Version) -> tuple[str | None, int | None, int]:
    return version.save.family, version.save.step, version.attempt


def _always_kept(history: History, held: list[Version], scope: Scope) -> Reasons:
    newest_of_name = {version.name: version for version in held}
    named = {
        "a pointer file names it": history.pointers,
        "a link leads to it": history.linked,
        "the trainer's best": tuple(_trainers_best(history)),
    }
    for reason, names in named.items():
        yield from ((newest_of_name[name], reason) for name in names if name in newest_of_name)
    for version in held:
        checks = {
            "the final model": version.name == FINAL_MODEL,
            "the latest": version.is_latest,
            "pinned": version.pinned,
            version.status: version.status != "complete",
            "not archived": version.status == "complete" and not version.stored,
            "its archived copy is damaged": version.damaged,
            "still on disk": scope == "archive" and version.on_disk,
        }
        yield from ((version, reason) for reason, applies in checks.items() if applies)


def _trainers_best(history: History) -> Iterator[str]:
    complete = [version for version in history.versions if version.status == "complete"]
    newest = [series[-1] for series in by_series(complete).values()]
    return (version.save.best for version in [*newest, *history.latest] if version.save.best)


def _once_each(series: Sequence[Version]) -> list[Version]:
    """A save to which a file was added is two versions, and still one save."""
    return list({(version.name, version.saved_at): version for version in series}.values())


def _safety_net(series: Sequence[Version], min_keep: int, scope: Scope) -> Reasons:
    resumable = _once_each([version for version in series if version.can_resume])
    series = _once_each(series)
    yield from ((version, f"the newest {min_keep} always stay") for version in series[-min_keep:])
    for version in resumable[-min_keep:]:
        if version not in series[-min_keep:]:
            yield version, f"the newest {min_keep} resumable always stay"
    if scope == "archive":
        for attempt, version in {version.attempt: version for version in resumable}.items():
            yield version, f"last resumable of attempt {attempt}"


def _by_rules(
    series: Sequence[Version], every_save: list[Version], policy: Policy, now: float
) -> Reasons:
    if policy.keep_last:
        yield from (
            (v, f"last {policy.keep_last}") for v in _once_each(series)[-policy.keep_last :]
        )
    if policy.keep_every:
        milestones = _milestones(every_save, policy.keep_every)
        yield from ((v, f"every {policy.keep_every:,}") for v in series if v.id in milestones)
    if policy.keep_within is not None:
        # Ages count back from the newest save, so that an idle run does not age away.
        newest = min(now, max(version.saved_at or 0 for version in series))
        for version in series:
            if version.saved_at is None or newest - version.saved_at <= policy.keep_within:
                yield version, f"within {human_duration(policy.keep_within)}"
    if policy.keep_best and policy.metric:
        mode = policy.mode or default_mode(policy.metric)
        for version in rank_by_metric(series, policy.metric, mode)[: policy.keep_best]:
            yield version, f"best {policy.keep_best} by {mode} {policy.metric}"


def _milestones(every_save: list[Version], stride: int) -> set[str]:
    """Saves at multiples of the stride or, for a trainer that rarely hits one, just past them."""
    numbered = [(v.save.step, v) for v in every_save if v.sound and v.save.step is not None]
    exact = {version.id for step, version in numbered if step % stride == 0}
    first_past = {
        version.id
        for (before, _), (step, version) in pairwise(numbered)
        if step // stride > before // stride
    }
    return exact | first_past if 4 * len(first_past & exact) < len(first_past) else exact


def default_mode(metric: str) -> Mode:
    words = re.split(r"[^a-z0-9]+", metric.lower())
    is_score = any(re.fullmatch(_HIGHER_IS_BETTER, word) for word in words)
    return "max" if is_score and not {"loss", "error"} & set(words) else "min"


def require_metric(versions: Sequence[Version], metric: str) -> None:
    known = {name for version in versions for name, _ in version.save.metrics}
    if metric not in known:
        raise UsageError(f"no checkpoint has a metric {metric!r}. {near_names(metric, known)}")


def rank_by_metric(versions: Sequence[Version], metric: str, mode: Mode) -> list[Version]:
    """Those that have the metric, best first. NaN is worst; of equals the later one is better."""
    sign = 1 if mode == "min" else -1
    scored = [
        ((not math.isfinite(value), sign * value if math.isfinite(value) else 0, -index), version)
        for index, version in enumerate(versions)
        if (value := dict(version.save.metrics).get(metric)) is not None
    ]
    return [version for _, version in sorted(scored, key=lambda pair: pair[0])]
