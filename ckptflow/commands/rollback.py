"""Makes an earlier save the one that every folder of a run resumes from. It moves no file."""

from collections.abc import Sequence
from dataclasses import dataclass

from ckptflow.archive.view import write_rollback
from ckptflow.errors import UsageError
from ckptflow.history.rollbacks import make_rollback
from ckptflow.history.selection import Selection
from ckptflow.lifecycle.catalog import write_catalog
from ckptflow.model.versions import Place, Version
from ckptflow.runs.loading import after_writing, load, scanned_again, undo_command
from ckptflow.runs.opening import open_run
from ckptflow.runs.workspace import Workspace


@dataclass(frozen=True, slots=True)
class RolledBack:
    run: str
    latest: Sequence[Version]  # what the run resumes from now
    undo: str | None  # the command that undoes it; None if the run is not rolled back


def rollback(workspace: Workspace, name: str, selection: Selection, *, undo: bool) -> RolledBack:
    if undo != selection.is_default:
        raise UsageError("Give either the save to go back to, as with --step N, or --undo.")
    run = open_run(workspace, workspace.require_archive(), name)
    with workspace.lock(name) as lock:
        state = load(scanned_again(run))
        history = state.history
        target = [] if undo else state.select(selection)
        if target and target[0].is_bad:
            cause = f"{target[0].name} is bad ({target[0].diagnosis.reason})"
            step = target[0].save.step
            which = {"checkpoint": target[0].name} if step is None else {"step": step}
            accept = run.settings.commands.hint("accept", name, **which)
            raise UsageError(f"{cause}. Choose another save, or first run {accept}.")
        if target and not all(row.can_resume and row.restorable for row in target):
            raise UsageError(f"Training cannot resume from {target[0].name}. Choose another save.")
        if undo and not (state.archive.rollbacks or (state.disk and state.disk.rollback)):
            return RolledBack(name, history.latest, None)
        everywhere = Place(workspace.host, "")
        record = make_rollback(target, history.versions, state.archive, everywhere, workspace.now())
        lock.check()
        write_rollback(state.ledger, record)
        event = workspace.event(
            "rollback_undone" if undo else "rolled_back", next(iter(target), None)
        )
        state.ledger.log(event)
        history = write_catalog(after_writing(state), lock).history
    holds = any(finding.kind == "rolled_back" for finding in history.open_findings)
    return RolledBack(name, target or history.latest, undo_command(run) if holds else None)
