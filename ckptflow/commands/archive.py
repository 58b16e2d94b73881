"""File checks and upload only, for a job that is about to lose its machine."""

import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from ckptflow.commands.steps import DIRECT, Steps
from ckptflow.errors import CkptflowError, Errors
from ckptflow.log import log
from ckptflow.model.versions import Version
from ckptflow.notify.at_exit import announce_at_exit
from ckptflow.notify.outbox import Outbox
from ckptflow.pipeline.archive import archive_at_exit, archive_run, tidy
from ckptflow.pipeline.parse import (
    Scan,
    load_run,
    parse,
    put_back_leftovers,
    skip_cataloged,
    skip_uploaded,
)
from ckptflow.pipeline.results import PassResult, RunResult
from ckptflow.rules.unsafe import WAITING_HELPS, Outcome
from ckptflow.runs.skipping import note_upload, outcome_in
from ckptflow.runs.workspace import Workspace

_POLL = 1.0  # seconds


def upload(workspace: Workspace, sources: Sequence[str], steps: Steps = DIRECT) -> PassResult:
    """Another worker's share of a pass, whose archive it must see."""
    parsed = steps.parse(sources, partial(parse, workspace, sources))
    return parsed.through(before_uploading, partial(steps.stage, "archive", archive_run), tidy)


def before_uploading(result: RunResult) -> RunResult:
    if result.state:
        Outbox(result.run.workspace).begin(result.state)
    return result


def _note_upload(result: RunResult) -> RunResult:
    if result.state and not result.errors:
        note_upload(result.state)
    return result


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
    deadline, skip = time.monotonic() + wait, skip_cataloged if with_rows else skip_uploaded
    rested_at = time.monotonic() + workspace.settings.timers.quiet + _POLL / 10
    sent: dict[str, list[Version]] = {}
    while True:
        found = Scan(workspace, sources, name).to_work_on(creates=True).through(put_back_leftovers)
        result = skip(workspace, found).through(load_run)
        result = result.through(before_uploading, archive_at_exit, tidy, _note_upload)
        for run in result.runs:
            sent.setdefault(run.name, []).extend(run.uploaded)
        may_finish = any(_outcome(run).may_finish for run in result.runs) and not result.errors
        rests = any(state.only_has_to_rest for state in result.states) and not result.errors
        until = max(deadline if may_finish else 0, rested_at if rests else 0)
        if (left := until - time.monotonic()) <= 0:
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


def reasons_for_alarm(
    result: RunResult, alone: bool = False, *, job_has_ended: bool = False
) -> Errors:
    """None if the run's newest save is stored."""
    errors, alarm = result.errors, _outcome(result, job_has_ended).alarm
    if alarm and not errors:
        may_wait = alarm.endswith(WAITING_HELPS)
        errors = (CkptflowError(f"{result.name}: {alarm}", way_on="--wait" if may_wait else None),)
    if alone and result.last_pass and not result.totals.on_disk:
        return (*errors, CkptflowError(f"{result.run.scan.origin} holds no checkpoint's data."))
    return errors


def _outcome(result: RunResult, job_has_ended: bool = False) -> Outcome:
    if result.state:
        return outcome_in(result.state, job_has_ended=job_has_ended)
    return result.last_pass.outcome if result.last_pass else Outcome()
