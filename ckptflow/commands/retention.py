"""`prune`, `expire` and the retention flow: a plan for each run, carried out only with `apply`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import partial
from typing import Any, Literal

from ckptflow.archive.records import MANIFESTS
from ckptflow.archive.registry import Registry
from ckptflow.commands.run import parse_step
from ckptflow.commands.several import for_each_run, naming
from ckptflow.commands.steps import DIRECT, Steps
from ckptflow.errors import CkptflowError, Errors, UsageError, collecting, distinct_errors
from ckptflow.history.best import Best, best_of
from ckptflow.history.ranking import require_mode
from ckptflow.history.retention import Decision
from ckptflow.history.starts import counter_aside
from ckptflow.lifecycle.budget import within_budgets
from ckptflow.lifecycle.expire import plan_expiry
from ckptflow.lifecycle.pending import clear_hopeless
from ckptflow.lifecycle.prune import plan_prune, refuse_same_disk
from ckptflow.lifecycle.retain import Retained, retain_run
from ckptflow.lifecycle.slim import plan_slimming
from ckptflow.lifecycle.values import ready_for_retention
from ckptflow.log import log
from ckptflow.model.command_lines import name_flag
from ckptflow.model.versions import Version
from ckptflow.runs.loading import load
from ckptflow.runs.matching import archived_runs_meant
from ckptflow.runs.opening import open_run
from ckptflow.runs.starts import renamed_away, runs_named
from ckptflow.runs.state import Run, RunState
from ckptflow.runs.workspace import Workspace
from ckptflow.settings import Policy, Slim

# From the policy that the config gives a run to the one that applies; None for none at all.
Choice = Callable[[Policy | None], Policy | None]


@dataclass(frozen=True, slots=True)
class Plan:
    run: str
    policy: Literal["prune", "expire", "slim"]
    decisions: Sequence[Decision]
    due: Mapping[str, float] = field(default_factory=dict)  # when each marked version may go
    frees_space: bool = True  # False where the bucket keeps what is deleted
    best: Best | None = None  # among all the run's saves that are somewhere
    exactly_freed: int | None = None  # bytes, where compressed versions go
    to_archive: str | None = None  # the command, if saves stay on disk for lack of a copy
    dropped: Mapping[str, int] = field(default_factory=dict)  # by `slim`: bytes of each version

    def action(self, keep: bool) -> str:
        return "keep" if keep else "slim" if self.policy == "slim" else "delete"

    def size_of(self, row: Version) -> int:
        """What deleting it, or slimming it, takes away, before compression."""
        return self.dropped.get(row.id, row.size or 0)

    @property
    def freed(self) -> int:
        sizes = sum(self.size_of(each.version) for each in self.decisions if not each.keep)
        return (sizes if self.exactly_freed is None else self.exactly_freed) * self.frees_space

    def facts_of(self, row: Version) -> dict[str, Any]:
        """What a person needs to judge a decision."""
        metric = self.best and self.best.metric
        return {
            "attempt": row.attempt,
            "health": row.health,
            "metric": metric,
            "metric_value": dict(row.save.metrics).get(metric or ""),
            "is_best": bool(self.best and self.best.version == row.id),
        }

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
    slims: bool = False,
    apply: bool,
    asks: bool = False,
    steps: Steps = DIRECT,
) -> Plans:
    """With `asks`, a person has typed the metric, so one that cannot rank saves is refused."""
    parsed = parse_step(workspace, sources, name, "upload" if apply else "look", steps)
    plans: list[Plan] = []
    errors = parsed.errors
    wanted = [prune(each.run.settings.prune) for each in parsed.runs]
    on_disk = within_budgets(parsed.runs, wanted, record=apply)
    for each, policy in zip(parsed.runs, on_disk, strict=True):
        errors += each.errors
        if each.state and not each.errors:
            settings = each.run.settings
            policies = policy, expire(settings.expire), settings.slim if slims else None
            decide = partial(_decide, each.run, each.state, *policies, apply, asks)
            done = steps.attempts("retain" if apply else "plan", each.run.name, decide)[-1]
            plans, errors = [*plans, *done.plans], errors + done.errors
    return Plans(plans, apply, distinct_errors(errors))


def expire_run(
    workspace: Workspace, name: str, expire: Choice, *, apply: bool, asks: bool = False
) -> Plans:
    return _in_archive(
        workspace, name, apply, lambda run: (expire(run.settings.expire), None), asks
    )


def slim_run(workspace: Workspace, name: str, rule: Slim | None, *, apply: bool) -> Plans:
    def rules_for(run: Run) -> tuple[None, Slim]:
        if chosen := rule or run.settings.slim:
            return None, chosen
        raise UsageError("Say with --keep-full N how many of the newest saves stay resumable.")

    return _in_archive(workspace, name, apply, rules_for)


def _in_archive(
    workspace: Workspace,
    name: str,
    apply: bool,
    rules_for: Callable[[Run], tuple[Policy | None, Slim | None]],
    asks: bool = False,
) -> Plans:
    """`name` may also be a tree's or a pattern."""
    registry = workspace.require_archive()
    paths = runs_with_paths(workspace, registry, name)

    def decide(run_name: str) -> Plans:
        run = replace(open_run(workspace, registry, run_name), path_below=paths[run_name])
        return _decide(run, None, None, *rules_for(run), apply, asks)

    done, errors = for_each_run(list(paths), decide)
    for run, each in done.items():
        errors += tuple(naming(run, error) if len(paths) > 1 else error for error in each.errors)
    plans = [plan for each in done.values() for plan in each.plans]
    return Plans(plans, apply, distinct_errors(errors))


def runs_with_paths(workspace: Workspace, registry: Registry, given: str) -> dict[str, str]:
    """The runs that are meant, each with its `path_below` if it may be one of a run's starts.

    A run without saves that lies above starts, as `exp` is above `exp/version_0`, stands for them.
    """
    top = given if given in registry.runs else given.rstrip("/")
    below = sorted(runs_named(registry, top))
    left = renamed_away(registry, top, below)
    starts = {run: path for path, run in below if counter_aside(path) and run not in left}
    is_one_run = len(set(map(counter_aside, starts.values()))) == 1
    if top in registry.runs:
        has_saves = workspace.ledger(top).names(MANIFESTS)
        return starts if is_one_run and not has_saves else {top: ""}
    names = archived_runs_meant(given, registry, workspace.archive.uri())
    paths = {run: starts.get(run, run.partition("/")[2]) for run in names}
    return {run: path if counter_aside(path) else "" for run, path in paths.items()}


def _decide(
    run: Run,
    state: RunState | None,
    prune: Policy | None,
    expire: Policy | None,
    slim: Slim | None,
    apply: bool,
    asks: bool,
) -> Plans:
    if not (prune or expire or slim):
        return Plans([], apply, ())
    refusals: list[CkptflowError] = []
    if asks and (policy := prune or expire):
        with collecting(refusals, run.name):
            state = state or load(run)
            require_ranking(state, policy)
    if refusals:
        return Plans([], apply, tuple(refusals))
    done = (retain_run if apply else _plan)(run, state, prune, expire, slim)
    history = done.state.history.versions if done.state else ()
    judged = {each.version.id for each in [*done.pruned, *done.expired]}
    saves = [row for row in history if row.id in judged or row.on_disk or row.restorable]
    on_disk = Plan(run.name, "prune", done.pruned, to_archive=_to_archive(run, done.pruned))
    plans = [replace(on_disk, best=best_of(saves, prune))] if prune else []
    archive = run.workspace.archive
    in_archive = [Plan(run.name, "expire", done.expired, done.due)] if expire else []
    for plan in in_archive + (
        [Plan(run.name, "slim", done.slimmed, dropped=done.dropped)] if slim else []
    ):
        frees_space = all(each.keep for each in plan.decisions) or not archive.keeps_deleted()
        best, freed = best_of(saves, expire or run.settings.expire), done.freed.get(plan.policy)
        plans.append(replace(plan, frees_space=frees_space, best=best, exactly_freed=freed))
    if not apply and (doubt := archive.doubt()):
        log.warning(doubt)
    return Plans([plan for plan in plans if plan.decisions or not done.errors], apply, done.errors)


def require_ranking(state: RunState, policy: Policy) -> None:
    versions = state.history.versions
    if policy.metric and any(row.status == "complete" for row in versions):
        require_mode(versions, policy.metric, policy.mode)


def _to_archive(run: Run, decisions: Sequence[Decision]) -> str | None:
    rows = (each.version for each in decisions)
    if run.in_place or not any(row.status == "complete" and not row.stored for row in rows):
        return None
    return run.settings.commands.line("archive", run.scan.origin, name=name_flag(run.name))


def _plan(
    run: Run, state: RunState | None, prune: Policy | None, expire: Policy | None, slim: Slim | None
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
        done = Retained(state, pruned, errors=state.record_errors)
        if expire:
            expired = plan_expiry(state, expire)
            decisions = [*expired.decisions, *clear_hopeless(state, expire, apply=False)]
            done = replace(
                done, expired=decisions, due=expired.due, freed={"expire": expired.freed}
            )
        if slim:
            slimmed = plan_slimming(state, slim)
            gone = {each.version.id for each in done.expired if not each.keep}
            decisions = [each for each in slimmed.decisions if each.version.id not in gone]
            done = replace(
                done,
                slimmed=decisions,
                freed={**done.freed, "slim": slimmed.freed},
                dropped=slimmed.dropped,
            )
        return done
    return Retained(state, errors=tuple(errors))
