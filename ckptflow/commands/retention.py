"""`prune`, `expire` and the retention flow: a plan for each run, carried out only with `apply`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import partial
from typing import Literal

from ckptflow.archive.ledger import Ledger
from ckptflow.archive.records import MANIFESTS
from ckptflow.commands.run import parse_step
from ckptflow.commands.steps import DIRECT, Steps
from ckptflow.errors import CkptflowError, Errors, UsageError, collecting, distinct_errors
from ckptflow.history.retention import Decision
from ckptflow.history.starts import counter_aside
from ckptflow.lifecycle.budget import within_budgets
from ckptflow.lifecycle.expire import plan_expiry
from ckptflow.lifecycle.pending import clear_hopeless
from ckptflow.lifecycle.prune import plan_prune, refuse_same_disk
from ckptflow.lifecycle.retain import Retained, retain_run
from ckptflow.lifecycle.values import ready_for_retention
from ckptflow.log import log
from ckptflow.runs.loading import load
from ckptflow.runs.opening import open_run
from ckptflow.runs.starts import Below, runs_named
from ckptflow.runs.state import Run, RunState
from ckptflow.runs.workspace import Workspace
from ckptflow.settings import Policy

# From the policy that the config gives a run to the one that applies; None for none at all.
Choice = Callable[[Policy | None], Policy | None]


@dataclass(frozen=True, slots=True)
class Plan:
    run: str
    policy: Literal["prune", "expire"]
    decisions: Sequence[Decision]
    due: Mapping[str, float] = field(default_factory=dict)  # when each marked version may go
    frees_space: bool = True  # False where the bucket keeps what is deleted

    def goes_after(self, version_id: str) -> str | None:
        at = self.due.get(version_id)
        return None if at is None else datetime.fromtimestamp(at, UTC).isoformat()


@dataclass(frozen=True, slots=True)
class Plans:
    plans: Sequence[Plan]
    applied: bool
    errors: Errors


def _none(configured: Policy | None) -> None:
    return None


def retain_sources(
    workspace: Workspace,
    sources: Sequence[str],
    name: str | None = None,
    *,
    prune: Choice = _none,
    expire: Choice = _none,
    apply: bool,
    steps: Steps = DIRECT,
) -> Plans:
    parsed = parse_step(workspace, sources, name, "upload" if apply else "look", steps)
    plans: list[Plan] = []
    errors = parsed.errors
    wanted = [prune(each.run.settings.prune) for each in parsed.runs]
    on_disk = within_budgets(parsed.runs, wanted, record=apply)
    for each, policy in zip(parsed.runs, on_disk, strict=True):
        errors += each.errors
        if each.state and not each.errors:
            policies = policy, expire(each.run.settings.expire)
            decide = partial(_decide, each.run, each.state, *policies, apply)
            done = steps.attempts("retain" if apply else "plan", each.run.name, decide)[-1]
            plans, errors = [*plans, *done.plans], errors + done.errors
    return Plans(plans, apply, distinct_errors(errors))


def expire_run(workspace: Workspace, name: str, expire: Choice, *, apply: bool) -> Plans:
    """`name` may also be the one above a run's starts, as `exp` is above `exp/version_0`."""
    registry = workspace.require_archive()
    starts = sorted(each for each in runs_named(registry, name) if counter_aside(each.path))
    is_one_run = len({counter_aside(each.path) for each in starts}) == 1
    if not is_one_run or Ledger(workspace.archive, name).names(MANIFESTS):
        starts = [Below("", name)]
    done = []
    for path, run_name in starts:
        run = replace(open_run(workspace, registry, run_name), path_below=path)
        done.append(_decide(run, None, None, expire(run.settings.expire), apply))
    errors = distinct_errors([error for each in done for error in each.errors])
    return Plans([plan for each in done for plan in each.plans], apply, errors)


def _decide(
    run: Run, state: RunState | None, prune: Policy | None, expire: Policy | None, apply: bool
) -> Plans:
    if not (prune or expire):
        return Plans([], apply, ())
    done = retain_run(run, state, prune, expire) if apply else _plan(run, state, prune, expire)
    plans = [Plan(run.name, "prune", done.pruned)] if prune else []
    archive = run.workspace.archive
    if expire:
        frees_space = all(each.keep for each in done.expired) or not archive.keeps_deleted()
        plans.append(Plan(run.name, "expire", done.expired, done.due, frees_space))
    if not apply and (doubt := archive.doubt()):
        log.warning(doubt)
    return Plans([plan for plan in plans if plan.decisions or not done.errors], apply, done.errors)


def _plan(
    run: Run, state: RunState | None, prune: Policy | None, expire: Policy | None
) -> Retained:
    errors: list[CkptflowError] = []
    with collecting(errors, run.name):
        state = ready_for_retention(state or load(run), prune, expire, record=False)
        pruned = plan_prune(state, prune) if prune else ()
        try:
            if prune and not all(decision.keep for decision in pruned):
                refuse_same_disk(run, prune)
        except UsageError as refusal:
            log.warning(f"--apply would be refused. {refusal}")
        if not expire:
            return Retained(state, pruned, errors=state.record_errors)
        expired = plan_expiry(state, expire)
        decisions = [*expired.decisions, *clear_hopeless(state, expire, apply=False)]
        return Retained(state, pruned, decisions, state.record_errors, expired.due)
    return Retained(state, errors=tuple(errors))
