"""File checks and upload only, for a job that is about to lose its machine."""

import time
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace

from ckptflow.commands.results import PassResult, RunResult
from ckptflow.commands.run import archive_step, parse_step
from ckptflow.commands.steps import DIRECT, Steps
from ckptflow.errors import CkptflowError, Errors
from ckptflow.history.latest import newest_group
from ckptflow.lifecycle.archive import archive_run
from ckptflow.lifecycle.hook import prepare_hook, run_hook
from ckptflow.log import log
from ckptflow.model.versions import Version
from ckptflow.runs.loading import load
from ckptflow.runs.state import Run, RunState
from ckptflow.runs.workspace import Workspace

_POLL = 1.0  # seconds


def upload(
    workspace: Workspace,
    sources: Sequence[str],
    name: str | None = None,
    steps: Steps = DIRECT,
    *,
    in_a_hurry: bool = False,
) -> PassResult:
    """Upload what is whole, once. In a hurry, it waits for no other process's uploads."""
    parsed, results = parse_step(workspace, sources, name, "upload", steps), []
    for each in parsed.runs:
        result = RunResult.of(each)
        if each.state:
            prepare_hook(state := each.state)
            done = archive_run(state, urgent_saves) if in_a_hurry else archive_step(state, steps)
            result = RunResult.of(each, done.state)
            result = replace(result, uploaded=done.versions, errors=each.errors + done.errors)
        results.append(result)
    return PassResult(results, parsed.errors)


def archive(
    workspace: Workspace, sources: Sequence[str], name: str | None = None, wait: float = 0
) -> PassResult:
    """Upload what is whole; an error in the result says if a run's newest save is not stored."""
    deadline = time.monotonic() + wait
    sent: dict[str, list[Version]] = {}
    while True:
        result = upload(workspace, sources, name, in_a_hurry=True)
        for run in result.runs:
            sent.setdefault(run.name, []).extend(run.uploaded)
        unsafe = [row for run in result.runs for row in _unsafe_newest(run)]
        may_finish = any(row.status != "broken" for row in unsafe) and not result.errors
        if not may_finish or (left := deadline - time.monotonic()) <= 0:
            break
        time.sleep(min(_POLL, left))
    for run in result.runs:
        if run.run.in_place:
            log.warning(f"{run.name} is not copied, since its source has `archive = false`.")
        _warn_of_sick_saves(run)
        if run.history and run.run.settings.on_archived:
            _run_hook(run.run)
    alone = len(result.runs) == 1
    runs = [
        replace(r, uploaded=sent[r.name], errors=reasons_for_alarm(r, alone)) for r in result.runs
    ]
    return replace(result, runs=runs)


def _run_hook(run: Run) -> None:
    with suppress(CkptflowError):  # it stays owed
        run_hook(run, load(run))


def _warn_of_sick_saves(result: RunResult) -> None:
    """The suite raises the findings in the next pass, but the job's log should have it now."""
    for row in result.history.versions if result.history else ():
        if row.diagnosis.finding:
            log.warning(f"{result.name}: {row.diagnosis.kind}: {row.diagnosis.finding}.")


def reasons_for_alarm(result: RunResult, alone: bool = False) -> Errors:
    """None if the run's newest save is stored."""
    errors = result.errors or tuple(_not_stored(result, row) for row in _unsafe_newest(result)[:1])
    if alone and result.history and not any(row.on_disk for row in result.history.versions):
        return (*errors, CkptflowError(f"{result.run.scan.origin} holds no checkpoint's data."))
    return errors


def urgent_saves(state: RunState) -> set[str]:
    """The newest save, and the newest that training can resume from."""
    here, history = state.here, state.history
    resumable = newest_group([v] for v in history.versions if v.id in here and v.can_resume)
    return {row.id for row in [*_unsafe(history.versions, here), *resumable, *history.latest]}


def _unsafe_newest(result: RunResult) -> list[Version]:
    if result.run.in_place:
        return []
    return _unsafe(result.history.versions if result.history else (), result.here)


def _unsafe(versions: Sequence[Version], here: Collection[str]) -> list[Version]:
    """The newest save, if it is not stored on every rank, and any that is still being written."""
    on_disk = [row for row in versions if row.id in here]
    if not (newest := newest_group([row] for row in on_disk)):
        return []
    last = {row.save.series: row for row in on_disk}.values()
    ranks = [row for row in last if row.save.rank is not None]
    writing = [row for row in last if row.status == "writing"]
    numbered = newest_group([row] for row in on_disk if row.save.step is not None)
    rows = {row.id: row for row in [*newest, *numbered, *ranks, *writing] if not row.restorable}
    top = max(ranks, key=lambda row: (row.attempt, row.save.step or 0), default=None)
    lagging = [row for row in ranks if top and row.save.step != top.save.step]
    return list(rows.values()) or lagging[:1]


def _not_stored(run: RunResult, row: Version) -> CkptflowError:
    if row.restorable:
        return CkptflowError(f"{run.name}: rank {row.save.rank} has not made the newest save.")
    why = "; ".join(message for _, message in row.save.problems) or "it changed too recently"
    remedy = " --wait DURATION waits for it." if row.status != "broken" else ""
    state = "is broken" if row.status == "broken" else "is still being written"
    return CkptflowError(f"{run.name}: {row.name} {state} and was not archived: {why}.{remedy}")
