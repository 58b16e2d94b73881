"""`prune`, `expire`, `slim` and the retention flow: a plan for each run, and `apply` to do it."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from ckptflow.archive.registry import Registry
from ckptflow.commands.steps import DIRECT, Steps
from ckptflow.formats.common.start_names import counter_aside
from ckptflow.log import log
from ckptflow.model.command_lines import name_flag
from ckptflow.pipeline.budget import within_budgets
from ckptflow.pipeline.parse import Scan, load_run, parse
from ckptflow.pipeline.results import PassResult, Plan, RunResult
from ckptflow.pipeline.retain import Policies, plan_retention, retain_run
from ckptflow.rules.best import best_of
from ckptflow.runs.opening import (
    archived_runs_meant,
    for_each_run,
    naming,
    open_run,
    renamed_away,
    runs_named,
)
from ckptflow.runs.state import Run
from ckptflow.runs.workspace import Workspace
from ckptflow.settings import Settings

Choice = Callable[[Settings], Policies]  # from a run's config to the policies that apply


def retain_sources(
    workspace: Workspace,
    sources: Sequence[str],
    name: str | None,
    choose: Choice,
    *,
    apply: bool,
    steps: Steps = DIRECT,
) -> PassResult:
    def look() -> PassResult:
        return Scan(workspace, sources, name).to_look_at().through(load_run)

    parsed = steps.parse(sources, partial(parse, workspace, sources, name) if apply else look)
    return retain_found(parsed, choose, apply=apply, steps=steps)


def retain_found(
    parsed: PassResult, choose: Choice, *, apply: bool, steps: Steps = DIRECT
) -> PassResult:
    chosen = [choose(each.run.settings) for each in parsed.runs]
    on_disk = within_budgets(parsed.runs, [each.prune for each in chosen], record=apply)
    runs = [
        each if each.errors else _decide(each, policies._replace(prune=policy), apply, steps)
        for each, policies, policy in zip(parsed.runs, chosen, on_disk, strict=True)
    ]
    return replace(parsed, runs=runs)


def retain_archived(workspace: Workspace, name: str, choose: Choice, *, apply: bool) -> PassResult:
    """`name` may also be a tree's or a pattern."""
    registry = workspace.require_archive()
    names = _runs_meant(workspace, registry, name)

    def decide(run_name: str) -> RunResult:
        run = open_run(workspace, registry, run_name)
        done = _decide(RunResult(run), choose(run.settings), apply, DIRECT)
        errors = [naming(run_name, error) if len(names) > 1 else error for error in done.errors]
        return replace(done, state=None, errors=tuple(errors))  # a tree's histories would add up

    done, errors = for_each_run(names, decide)
    return PassResult(list(done.values()), errors)


def _runs_meant(workspace: Workspace, registry: Registry, given: str) -> list[str]:
    """A run without saves, as `exp` above `exp/version_0`, stands for the starts below it."""
    top = given if given in registry.runs else given.rstrip("/")
    if top not in registry.runs:
        return archived_runs_meant(given, registry, workspace.archive.uri())
    below = sorted(runs_named(registry, top))
    left = renamed_away(registry, top, below)
    starts = {run: path for path, run in below if counter_aside(path) and run not in left}
    is_one_run = len(set(map(counter_aside, starts.values()))) == 1
    return list(starts) if is_one_run and not workspace.has_saves(top) else [top]


def _decide(result: RunResult, policies: Policies, apply: bool, steps: Steps) -> RunResult:
    if not (policies.prune or policies.expire or policies.slim):
        return result
    name, stage = ("retain", retain_run) if apply else ("plan", plan_retention)
    done = steps.stage(name, partial(stage, policies=policies), result)
    if not apply and (doubt := done.run.workspace.archive.traits.doubt()):
        log.warning(doubt)
    return _explained(done, policies)


def _explained(done: RunResult, policies: Policies) -> RunResult:
    """With what a person needs to judge the plans."""
    run, history = done.run, done.history.versions if done.history else ()
    judged = {each.version.id for plan in done.plans for each in plan.decisions}
    saves = [row for row in history if row.id in judged or row.on_disk or row.restorable]

    def explained(plan: Plan) -> Plan:
        if plan.policy == "prune":
            best = best_of(saves, policies.prune)
            return replace(plan, best=best, to_archive=_to_archive(run, plan))
        frees = (
            all(d.keep for d in plan.decisions) or not run.workspace.archive.traits.keeps_deleted()
        )
        best = best_of(saves, policies.expire or run.settings.expire)
        return replace(plan, best=best, frees_space=frees)

    return replace(done, plans=[explained(p) for p in done.plans if p.decisions or not done.errors])


def _to_archive(run: Run, plan: Plan) -> str | None:
    rows = (each.version for each in plan.decisions)
    if run.in_place or run.node or all(row.stored or row.status != "complete" for row in rows):
        return None
    return run.settings.commands.line("archive", run.scan.origin, name=name_flag(run.name))
