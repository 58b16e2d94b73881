"""File checks and upload only, for a job that is about to lose its machine."""

import time
from collections.abc import Sequence
from dataclasses import replace

from ckptflow.commands.results import PassResult, RunResult
from ckptflow.commands.run import archive_step, parse_step
from ckptflow.commands.steps import DIRECT, Steps
from ckptflow.errors import CkptflowError, Errors
from ckptflow.history.exit_hook import Outcome, outcome_of, unsafe_saves
from ckptflow.history.latest import newest_group
from ckptflow.lifecycle.archive import archive_run
from ckptflow.lifecycle.parse import Purpose
from ckptflow.log import log
from ckptflow.model.versions import Version
from ckptflow.notify.at_exit import announce_at_exit
from ckptflow.notify.outbox import Outbox
from ckptflow.runs.skipping import note_upload
from ckptflow.runs.state import RunState
from ckptflow.runs.workspace import Workspace

_POLL = 1.0  # seconds


def upload(
    workspace: Workspace,
    sources: Sequence[str],
    name: str | None = None,
    steps: Steps = DIRECT,
    *,
    purpose: Purpose = "upload",
) -> PassResult:
    """Upload what is whole, once. At a job's exit, it waits for no other process's uploads."""
    in_a_hurry = purpose != "upload"  # else it helps a pass, whose archive it must see
    parsed, results = parse_step(workspace, sources, name, purpose, steps, creates=in_a_hurry), []
    for each in parsed.runs:
        result = RunResult.of(each)
        if each.state:
            Outbox(workspace).begin(state := each.state)
            done = archive_run(state, urgent_saves) if in_a_hurry else archive_step(state, steps)
            result = RunResult.of(each, done.state)
            result = replace(result, uploaded=done.versions, errors=each.errors + done.errors)
            if in_a_hurry and not result.errors:
                note_upload(done.state)
        results.append(result)
    return PassResult(results, parsed.errors)


def archive(
    workspace: Workspace,
    sources: Sequence[str],
    name: str | None = None,
    wait: float = 0,
    *,
    with_rows: bool = True,
) -> PassResult:
    """Upload what is whole; an error in the result says if a run's newest save is not stored.

    Without `with_rows`, a run that was skipped may have saves which its catalog lacks.
    """
    deadline = time.monotonic() + wait
    sent: dict[str, list[Version]] = {}
    while True:
        result = upload(workspace, sources, name, purpose="exit" if with_rows else "brief exit")
        for run in result.runs:
            sent.setdefault(run.name, []).extend(run.uploaded)
        may_finish = any(_outcome(run).may_finish for run in result.runs) and not result.errors
        if not may_finish or (left := deadline - time.monotonic()) <= 0:
            break
        time.sleep(min(_POLL, left))
    for run in result.runs:
        if run.run.in_place:
            log.warning(f"{run.name} is not copied, since its source has `archive = false`.")
        for warning in _outcome(run).warnings:
            log.warning(f"{run.name}: {warning}")
    announce_at_exit(workspace, [run for run in result.runs if not run.errors])
    outbox = Outbox(workspace)
    for run in result.runs:
        outbox.hand_over(run)
    alone = len(result.runs) == 1
    runs = [
        replace(r, uploaded=sent[r.name], errors=reasons_for_alarm(r, alone)) for r in result.runs
    ]
    return replace(result, runs=runs)


def reasons_for_alarm(result: RunResult, alone: bool = False) -> Errors:
    """None if the run's newest save is stored."""
    errors, (alarm, may_finish, _) = result.errors, _outcome(result)
    if alarm and not errors:
        errors = (
            CkptflowError(f"{result.name}: {alarm}", way_on="--wait" if may_finish else None),
        )
    if alone and result.last_pass and not result.totals.on_disk:
        return (*errors, CkptflowError(f"{result.run.scan.origin} holds no checkpoint's data."))
    return errors


def urgent_saves(state: RunState) -> set[str]:
    """The newest save, and the newest that training can resume from."""
    here, history = state.in_sight, state.history
    resumable = newest_group([v] for v in history.versions if v.id in here and v.can_resume)
    return {row.id for row in [*unsafe_saves(history.versions, here), *resumable, *history.latest]}


def _outcome(result: RunResult) -> Outcome:
    if result.history:
        return outcome_of(result.history, () if result.run.in_place else result.in_sight)
    return result.last_pass.outcome if result.last_pass else Outcome()
