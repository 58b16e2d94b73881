"""Which save is a run's best, and by which metric, where nobody has asked for one."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ckptflow.history.latest import newest_group
from ckptflow.history.metrics import telling_metrics
from ckptflow.history.retention import best_named_by, default_mode, rank_by_metric
from ckptflow.model.versions import Version, fullest_versions
from ckptflow.settings import Mode, Policy


class Best(NamedTuple):
    version: str
    metric: str | None  # None if the trainer named it, and no metric says why
    is_the_trainers: bool = False


def mode_of(metric: str, policy: Policy | None) -> Mode:
    return (policy.mode if policy and policy.metric == metric else None) or default_mode(metric)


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
    names = {name for row in saves for name, value in row.save.metrics if math.isfinite(value)}
    wanted = names & {*telling_metrics(names), policy and policy.metric}
    leaders = {name: rank_by_metric(saves, name, mode_of(name, policy))[0].id for name in wanted}
    last = newest_group([row] for row in saves if row.save.best)
    named = best_named_by(last[0], saves) if last else []
    return choose_best(leaders, named[0].id if named else None, policy)
