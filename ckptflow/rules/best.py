"""Which save is a run's best, and by which metric, where nobody has asked for one."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from ckptflow.model.checkpoints import Mode
from ckptflow.model.findings import Finding, about_run
from ckptflow.model.history import History
from ckptflow.model.labels import PATIENCE
from ckptflow.model.versions import Version, fullest_versions, newest
from ckptflow.rules.ranking import (
    has_metric,
    lacking_metric,
    mode_of,
    rank_by_metric,
    telling_metrics,
)
from ckptflow.rules.retention import best_named_by
from ckptflow.settings import Policy, Settings


class Best(NamedTuple):
    version: str
    metric: str | None  # None if the trainer named it, and no metric says why
    is_the_trainers: bool = False


def given_mode(metric: str, policy: Policy | None) -> Mode | None:
    return policy.mode if policy and policy.metric == metric else None


def choose_best(
    leaders: Mapping[str, str], trainers: str | None, policy: Policy | None
) -> Best | None:
    """`leaders` has the best version by each metric. A rule outranks the trainer's word."""
    if policy and policy.metric and policy.metric in leaders:
        return Best(leaders[policy.metric], policy.metric)
    metrics = telling_metrics(leaders)
    if trainers:
        agreeing = [metric for metric in metrics if leaders[metric] == trainers]
        return Best(trainers, next(iter(agreeing or metrics), None), is_the_trainers=True)
    return Best(leaders[metrics[0]], metrics[0]) if metrics else None


def best_of(versions: Sequence[Version], policy: Policy | None = None) -> Best | None:
    saves = fullest_versions(v for v in versions if v.status == "complete" and not v.is_bad)
    names = {name for row in saves for name, value in row.metrics.items() if math.isfinite(value)}
    wanted = names & {*telling_metrics(names), policy and policy.metric}
    modes = {name: mode_of(versions, name, given_mode(name, policy)) for name in wanted}
    leaders = {n: rank_by_metric(saves, n, mode)[0].id for n, mode in modes.items() if mode}
    last = newest(row for row in saves if row.checkpoint.best)
    named = best_named_by(last, saves) if last else []
    return choose_best(leaders, named[0].id if named else None, policy)


def metric_findings(history: History, settings: Settings, now: float) -> Iterator[Finding]:
    """A policy cannot keep the best of a run that lacks its metric, so it keeps all."""
    versions = history.versions
    if settings.on_archived and now < (history.first_seen or now) + PATIENCE:
        return  # the hook may be about to score the first save
    for metric in settings.policy_metrics if any(v.status == "complete" for v in versions) else ():
        if not has_metric(versions, metric):
            message = f"The policy keeps every save, since {lacking_metric(versions, metric)}"
            yield about_run(metric, "metric_missing", message.removesuffix("."), "disk")
