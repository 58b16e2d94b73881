"""The last stage: plan or apply a run's policies for the disk and for the archive."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, get_args

from ckptflow.errors import CkptflowError, UsageError, collecting
from ckptflow.log import log
from ckptflow.pipeline.catalog import write_catalog
from ckptflow.pipeline.deleting import Deleted
from ckptflow.pipeline.expire import expire, plan_expiry
from ckptflow.pipeline.prune import plan_prune, prune, refuse_same_disk
from ckptflow.pipeline.results import Plan, PolicyName, RunResult
from ckptflow.pipeline.slim import plan_slimming, slim
from ckptflow.pipeline.values import ready_for_retention
from ckptflow.rules.ranking import require_mode
from ckptflow.rules.scores import awaiting_a_score
from ckptflow.runs.loading import load, refreshed
from ckptflow.runs.skipping import policies_digest
from ckptflow.runs.state import RunState
from ckptflow.settings import Policy, Slim
from ckptflow.stores.disk import DiskFullError

_Way = Callable[[RunState, Any], Deleted]  # to plan one policy, or to carry it out


class Policies(NamedTuple):
    prune: Policy | None = None
    expire: Policy | None = None
    slim: Slim | None = None
    is_metric_typed: bool = False  # by a person, who is told if it cannot rank the saves

    def require_ranking(self, state: RunState) -> None:
        policy, versions = self.prune or self.expire, state.history.versions
        is_due = self.is_metric_typed and any(row.status == "complete" for row in versions)
        if is_due and policy and policy.metric:
            require_mode(versions, policy.metric, policy.mode)


def due_policies(result: RunResult) -> Policies | None:
    """The config's, unless they already ran on this very state. A budget is left for later."""
    run, settings, note = result.run, result.run.settings, result.unchanged_since
    on_disk = None if settings.prune and settings.prune.has_budget else settings.prune
    has_rules = settings.slim or any(p and p.has_rules for p in (on_disk, settings.expire))
    if result.errors or run.folder is None or run.scan.only or not has_rules:
        return None
    has_run = note and note.retained == policies_digest(settings)
    return None if has_run else Policies(on_disk, settings.expire, settings.slim)


def plan_retention(result: RunResult, policies: Policies) -> RunResult:
    """What `retain_run` would do now. Nothing is written."""
    state = result.state or load(result.run)
    policies.require_ranking(state)
    state = ready_for_retention(state, policies.prune, policies.expire, record=False)
    planned, _ = _decide(result, state, policies, (_plan_prune, plan_expiry, plan_slimming))
    return planned.with_errors(state.record_errors)


def retain_run(result: RunResult, policies: Policies) -> RunResult:
    state, has_scanned = result.state or load(result.run), False
    state.require_sound()
    policies.require_ranking(state)

    def carry_out(delete: _Way, state: RunState, rules: Any) -> Deleted:
        """Deleting needs one scan of its own: the pass's may be older than a long upload."""
        nonlocal has_scanned
        if not (has_scanned or delete is prune):  # that scans by itself
            state = refreshed(state, scan_again=True)
        state.require_sound()
        done, has_scanned = delete(state, rules), True
        return done

    ways = [partial(carry_out, delete) for delete in (prune, expire, slim)]
    after, done = _decide(result, state, policies, ways)
    gone = defaultdict(list, {name: each.versions for name, each in done.items()})
    return replace(
        after,
        pruned=[*result.pruned, *gone["prune"]],
        expired=[*result.expired, *gone["expire"]],
        slimmed=[*result.slimmed, *gone["slim"]],
    ).through(partial(_record, done.values()))


def _decide(
    result: RunResult, state: RunState, policies: Policies, ways: Sequence[_Way]
) -> tuple[RunResult, dict[PolicyName, Deleted]]:
    """One policy's error does not stop the next."""
    errors: list[CkptflowError] = []
    done: dict[PolicyName, Deleted] = {}
    plans, expired = [], set[str]()
    for name, way in zip(get_args(PolicyName), ways, strict=True):
        with collecting(errors, result.name):
            if rules := getattr(policies, name):
                each = done[name] = way(state, rules)
                state = each.state
                errors += each.errors
                decisions = [d for d in each.decisions if d.version.id not in expired]
                plans.append(Plan(result.name, name, decisions, each.due, each.freed, each.dropped))
                if name == "expire":  # there is nothing left of those to slim
                    expired = {row.id for row in each.versions}
    return replace(result, state=state, plans=plans).with_errors(errors), done


def _plan_prune(state: RunState, policy: Policy) -> Deleted:
    done = Deleted(state, plan_prune(state, policy))
    try:
        if done.versions:
            refuse_same_disk(state.run, policy)
    except UsageError as refusal:
        log.warning(f"--apply would be refused. {refusal}")
    return done


def _record(done: Collection[Deleted], result: RunResult) -> RunResult:
    assert result.state
    if result.run.node and result.run.node.number:
        return result  # the catalog knows only the first host's disk
    try:
        with result.run.workspace.lock(result.name) as lock:
            state = refreshed(result.state)
            # If others wrote meanwhile, the policies have yet to see that.
            is_final = state is result.state and all(each.is_final for each in done)
            is_final = is_final and not result.errors
            state = write_catalog(
                state,
                lock,
                finished=not result.errors,
                retained=policies_digest(result.run.settings) if is_final else None,
                due_at=min(_times_due(state, done), default=None),
            )
    except DiskFullError as error:
        if not result.pruned:
            raise
        log.warning(f"The next pass will catalog what was pruned. {error}")
        return result
    return replace(result, state=state)


def _times_due(state: RunState, done: Collection[Deleted]) -> Iterator[float]:
    """At which a policy decides otherwise, though nothing else has changed."""
    yield from (at for each in done for at in each.due.values())
    held = [row for row in state.history.versions if row.stored or row.on_disk]
    for metric in state.run.settings.policy_metrics:
        waiting = awaiting_a_score(state.history, held, metric, state.run.workspace.now())
        yield from (until for _, until in waiting if until < math.inf)
