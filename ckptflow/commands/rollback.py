"""Makes an earlier save the one that every folder of a run resumes from. It moves no file."""

from collections.abc import Sequence
from dataclasses import dataclass

from ckptflow.errors import UsageError
from ckptflow.lineage.latest import rollback_targets
from ckptflow.model.saves import missing_from, ranks_of
from ckptflow.model.starts import Launch
from ckptflow.model.versions import Place, Version
from ckptflow.pipeline.catalog import write_catalog
from ckptflow.rules.selection import Selection
from ckptflow.runs.loading import after_writing, load, scanned_again, undo_command
from ckptflow.runs.naming import name_runs
from ckptflow.runs.opening import open_run
from ckptflow.runs.privacy import keep_private
from ckptflow.runs.reporting import record_start, report_folder
from ckptflow.runs.saves import save_in
from ckptflow.runs.search import folder_at
from ckptflow.runs.state import Run
from ckptflow.runs.workspace import Workspace
from ckptflow.sources.locations import real_location
from ckptflow.sources.uris import is_uri
from ckptflow.text import some


@dataclass(frozen=True, slots=True)
class RolledBack:
    run: str
    latest: Sequence[Version]  # what the run resumes from now
    undo: str | None  # the command that undoes it; None if the run is not rolled back


def rollback(workspace: Workspace, name: str, selection: Selection, *, undo: bool) -> RolledBack:
    if "@" in name or selection.attempt is not None:
        name, selection = save_in(workspace.registry(), name, selection)
    if undo == selection.is_given:
        raise UsageError(
            "Give either the save to go back to, as in RUN@STEP or with --step N, or --undo."
        )
    run = _open(workspace, name)
    name = run.name
    with workspace.lock(name) as lock:
        state = load(scanned_again(run))
        history = state.history
        target = [] if undo else state.select(selection, state.here)
        if target and target[0].is_bad:
            cause = f"{target[0].name} is bad ({target[0].diagnosis.reason})"
            step = target[0].step
            which = {"checkpoint": target[0].name} if step is None else {"step": step}
            accept = run.settings.commands.hint("accept", name, **which)
            raise UsageError(f"{cause}. Choose another save, or first run {accept}.")
        if target and not all(row.can_resume and not row.damaged for row in ranks_of(target)):
            raise UsageError(f"Training cannot resume from {target[0].name}. Choose another save.")
        if missing := missing_from(target):
            raise UsageError(f"{target[0].name} lacks {some(missing)}. Choose another save.")
        if undo and not (rollback_targets(history) or (state.disk and state.disk.rollback)):
            return RolledBack(name, history.latest, None)
        lock.check()
        keep_private(state)
        state = report_folder(state)
        launch = Launch("undo" if undo else "rollback", workspace.now())
        record_start(state, launch, target, Place(workspace.host, ""), goes_back=not undo)
        action = "rollback_undone" if undo else "rolled_back"
        state.ledger.log(workspace.event(action, target[0] if target else None))
        history = write_catalog(after_writing(state), lock).history
    holds = any(finding.kind == "rolled_back" for finding in history.open_findings)
    return RolledBack(name, target or history.latest, undo_command(run) if holds else None)


def _open(workspace: Workspace, given: str) -> Run:
    """A folder will do, even one that was never archived: a tie may have to be settled there."""
    path = real_location(given) if given.startswith("/") or is_uri(given) else None
    if path and (folder := folder_at(workspace.settings, path)):
        workspace.create_folders()
        [name], _ = name_runs(workspace, workspace.registry(), [folder], record=True)
        return Run.of(workspace, name, folder)
    return open_run(workspace, workspace.require_archive(), given)
