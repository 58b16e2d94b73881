"""`max_size` and `min_free`: which saves go, oldest first across runs, until there is room."""

import math
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from ckptflow.errors import CkptflowError, collecting
from ckptflow.lineage.times import size_of
from ckptflow.log import log
from ckptflow.model.versions import Version
from ckptflow.pipeline.deleting import doomed
from ckptflow.pipeline.prune import Pruning, plan_prune
from ckptflow.pipeline.results import RunResult
from ckptflow.pipeline.values import ready_for_retention
from ckptflow.rules.retention import Reason
from ckptflow.runs.loading import load
from ckptflow.runs.search import configured_source
from ckptflow.runs.state import Run
from ckptflow.settings import Policy
from ckptflow.text import human_size
from ckptflow.workdir.space import disk_of, size_at


class _Limit(NamedTuple):
    title: str
    scope: Hashable  # runs for which this is equal share the limit


class _Candidate(NamedTuple):
    """A save with all its ranks and parts."""

    at: float
    run: int
    versions: Sequence[Version]


def within_budgets(
    runs: Sequence[RunResult], policies: Sequence[Policy | None], *, record: bool
) -> list[Policy | None]:
    """Each run's policy: as given, or else told which saves go. Runs with errors lose none."""
    excess: Counter[_Limit] = Counter()
    limits: dict[int, list[_Limit]] = {}
    for index, (each, policy) in enumerate(zip(runs, policies, strict=True)):
        if policy and policy.has_budget and each.run.folder:
            limits[index] = _note_excess(each.run, policy, excess)

    def is_over(index: int) -> bool:
        return any(excess[limit] > 0 for limit in limits[index])

    candidates = [
        candidate
        for index in limits
        if is_over(index) and not runs[index].errors and (policy := policies[index])
        for candidate in _candidates(index, runs[index], policy, record)
    ]
    chosen: dict[int, set[str]] = {}
    for _, index, versions in sorted(candidates, key=lambda each: each.at):
        if is_over(index):
            chosen.setdefault(index, set()).update(version.id for version in versions)
            excess.subtract(dict.fromkeys(limits[index], sum(v.size or 0 for v in versions)))
    for limit, size in (+excess).items():
        log.warning(f"{limit.title} is missed by {human_size(size)}: no more saves may go.")
    return [
        replace(Pruning.of(policy), needed=frozenset(chosen[index]))
        if policy and index in chosen
        else policy
        for index, policy in enumerate(policies)
    ]


def _note_excess(run: Run, policy: Policy, excess: Counter[_Limit]) -> list[_Limit]:
    scan, limits = run.scan, []
    if policy.max_size is not None:
        table = configured_source(run.workspace.settings, scan.origin)
        is_its_own = table and table.prune and table.prune.max_size == policy.max_size
        scope = policy.max_size, table.path if table and is_its_own else None
        limits.append(limit := _Limit(f"A size of at most {human_size(policy.max_size)}", scope))
        excess.setdefault(limit, -int(policy.max_size))
        excess[limit] += sum(
            size_of(save) for save in scan.checkpoints if save.name not in scan.followed
        )
        excess[limit] += sum(
            size_at(scan.locate(at)) for each in scan.aside for _, at in each.places
        )
    if policy.min_free is not None and (disk := disk_of(scan.root)):
        scope = policy.min_free, str(disk.device)
        limits.append(limit := _Limit(f"Free space of {human_size(policy.min_free)}", scope))
        excess.setdefault(limit, int(policy.min_free) - disk.free)
    elif policy.min_free is not None:
        log.warning(f"{scan.root} does not tell its free space, so min_free deletes nothing there.")
    return limits


def _candidates(
    index: int, parsed: RunResult, policy: Policy, record: bool
) -> Iterator[_Candidate]:
    rules = replace(Pruning.of(policy), keep_last=policy.keep_last or 0)
    saves: dict[Hashable, list[Version]] = {}
    errors: list[CkptflowError] = []
    with collecting(errors, parsed.run.name):
        state = ready_for_retention(parsed.state or load(parsed.run), rules, record=record)
        state.require_sound()
        decisions = plan_prune(state, replace(rules, needed=frozenset(state.here)))
        if any(each.reason is Reason.FINISHED for each in decisions):  # it goes whatever the budget
            yield _Candidate(-math.inf, index, doomed(decisions))
            return
        for row in doomed(decisions):
            key = row.id if row.step is None else (row.job, row.attempt, row.step)
            saves.setdefault(key, []).append(row)
    for error in errors:
        log.warning(f"{parsed.run.name} gives up no save for the budget: {error}")
    # A wrong clock may put one run before another, but not a run's saves out of order.
    at: dict[str, float] = {}
    for rows in saves.values():
        series = rows[0].series
        at[series] = max(at.get(series, 0), rows[0].trusted_time or 0)
        yield _Candidate(at[series], index, rows)
