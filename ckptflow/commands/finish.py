"""Marks a run as finished, so that it is not stalled until it saves again."""

from dataclasses import replace

from ckptflow.archive.records import FINISHED, FOLDERS, FinishedRecord
from ckptflow.errors import Errors, UsageError
from ckptflow.pipeline.catalog import write_catalog
from ckptflow.runs.loading import after_writing, load, scanned_again, without_folder
from ckptflow.runs.opening import archived_runs_meant, for_each_run, open_run
from ckptflow.runs.workspace import Workspace


def finish_runs(workspace: Workspace, given: str, *, gone: bool) -> tuple[list[str], Errors]:
    """Those runs of a name, a tree or a pattern that it has marked."""
    names = archived_runs_meant(given, workspace.require_archive(), workspace.archive.uri())
    done, errors = for_each_run(names, lambda name: finish(workspace, name, gone=gone))
    return list(done), errors


def finish(workspace: Workspace, name: str, *, gone: bool = False) -> FinishedRecord:
    """With `gone`, its folder no longer exists."""
    run = open_run(workspace, workspace.require_archive(), name)
    if gone and run.folder and any(not save.listed for save in run.scan.checkpoints):
        raise UsageError(f"{run.scan.root} still holds checkpoints of {name}.")
    with workspace.lock(name) as lock:
        state = load(scanned_again(run))
        newest = max((row.trusted_time or 0 for row in state.history.versions), default=0)
        mark = FinishedRecord(max(workspace.now(), newest), gone)
        state.ledger.append(FINISHED, "by-user", mark)
        state.ledger.log(workspace.event("finished"))
        state.ledger.remove(FOLDERS, state.ledger.names(FOLDERS) if gone else ())
        state = after_writing(state)
        write_catalog(without_folder(state) if gone else state, lock)
    if gone:
        workspace.update_registry(lambda old: replace(old, runs={**old.runs, name: ()}))
    return mark
