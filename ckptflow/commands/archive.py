"""File checks and upload only, for a job that is about to lose its machine."""

import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from ckptflow.commands.steps import DIRECT, Steps
from ckptflow.errors import CkptflowError, Errors
from ckptflow.history.exit_hook import Outcome
from ckptflow.lifecycle.archive import archive_at_exit, archive_run, tidy
from ckptflow.lifecycle.exit_alerts import alert_at_exit
from ckptflow.lifecycle.hook import prepare_hook, run_hook
from ckptflow.lifecycle.parse import (
    Scan,
    load_run,
    parse,
    put_back_leftovers,
    skip_cataloged,
    skip_uploaded,
)
from ckptflow.lifecycle.results import PassResult, RunResult
from ckptflow.lifecycle.told import Told
from ckptflow.log import log
from ckptflow.model.versions import Version
from ckptflow.runs.loading import load
from ckptflow.runs.skipping import note_upload, outcome_in
from ckptflow.runs.workspace import Workspace

_POLL = 1.0  # seconds


def upload(workspace: Workspace, sources: Sequence[str], steps: Steps = DIRECT) -> PassResult:
    """Another worker's share of a pass, whose archive it must see."""
    parsed = steps.parse(sources, partial(parse, workspace, sources))
    return parsed.through(before_uploading, partial(steps.stage, "archive", archive_run), tidy)


def before_uploading(result: RunResult) -> RunResult:
    if result.state:
        prepare_hook(result.state)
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
    sent: dict[str, list[Version]] = {}
    while True:
        found = Scan(workspace, sources, name).to_work_on(creates=True).through(put_back_leftovers)
        result = skip(workspace, found).through(load_run)
        result = result.through(before_uploading, archive_at_exit, tidy, _note_upload)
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
    _send_alerts(workspace, result.runs)
    _run_hooks(workspace, result.runs)
    alone = len(result.runs) == 1
    runs = [
        replace(r, uploaded=sent[r.name], errors=reasons_for_alarm(r, alone)) for r in result.runs
    ]
    return replace(result, runs=runs)


def _send_alerts(workspace: Workspace, results: Sequence[RunResult]) -> None:
    """A run that was skipped can only owe what the webhook did not take."""

    def may_owe(each: RunResult) -> bool:
        return bool(not each.skipped or _outcome(each).warnings or each.run.last_pass().findings)

    if workspace.settings.webhook:
        alert_at_exit(
            workspace, [each.run for each in results if not each.errors and may_owe(each)]
        )


def _run_hooks(workspace: Workspace, results: Sequence[RunResult]) -> None:
    told = Told(workspace.catalog)
    for each in (each for each in results if each.run.settings.on_archived and each.last_pass):
        assert each.last_pass
        with suppress(CkptflowError):  # it stays owed
            if not each.skipped:
                run_hook(each.run, load(each.run))
            elif not told.knows("hook", each.name, each.last_pass):
                run_hook(each.run, each.last_pass)


def reasons_for_alarm(result: RunResult, alone: bool = False) -> Errors:
    """None if the run's newest save is stored."""
    alarm = _outcome(result).alarm
    errors = result.errors or ((CkptflowError(f"{result.name}: {alarm}"),) if alarm else ())
    if alone and result.last_pass and not result.totals.on_disk:
        return (*errors, CkptflowError(f"{result.run.scan.origin} holds no checkpoint's data."))
    return errors


def _outcome(result: RunResult) -> Outcome:
    if result.state:
        return outcome_in(result.state)
    return result.last_pass.outcome if result.last_pass else Outcome()
