"""Fills a run folder from the archive."""

from pathlib import Path

from ckptflow.archive.registry import Registry
from ckptflow.history.selection import Selection, companions, select, trainers_best
from ckptflow.lifecycle.fetch import Restored, fetch, record_restore
from ckptflow.lifecycle.pointers import point_at, roll_back
from ckptflow.log import log
from ckptflow.model.versions import Place
from ckptflow.runs.disk_only import path_of
from ckptflow.runs.loading import load
from ckptflow.runs.search import folder_at
from ckptflow.runs.state import Run, RunState
from ckptflow.runs.workspace import Workspace
from ckptflow.workdir.moving import folder_lock, prepare_folder
from ckptflow.workdir.restoring import Conflict


def restore(
    workspace: Workspace,
    name: str,
    to: Path,
    selection: Selection,
    *,
    weights_only: bool = False,
    everything: bool = False,
    force: bool = False,
    rank: int | None = None,
) -> Restored:
    registry = workspace.require_run(name)
    state = load(Run.of(workspace, name))
    for error in state.record_errors:
        log.warning(error)
    history = state.history
    group = select(name, history, state.archive, selection)
    if not group[0].can_resume and not weights_only:
        log.warning(f"{group[0].name} holds weights only; training cannot resume from it")
    rows = [*group, *companions(history, group)]
    if everything:
        rows += {row.name: row for row in history.versions if row.restorable}.values()
    elif selection.is_default:
        rows += trainers_best(history, group)
    root = prepare_folder(to, workspace.settings.archive)
    path = path_of(root, group, rank)
    rolls_back = selection.step is not None and group[0].can_resume and not weights_only
    conflict: Conflict = "replace" if force else "refuse"
    with folder_lock(root):
        continues = not weights_only and _may_continue(state, registry, str(root), selection)
        fetched = fetch(state, rows, root, conflict, weights_only=weights_only)
        if not weights_only:
            point_at(state, group, root, redirect=rolls_back)
        rollback = roll_back(state, group, root) if rolls_back else None
    record_restore(state, root, fetched, rollback if continues else None, continues=continues)
    return Restored(name, path, fetched)


def _may_continue(state: RunState, registry: Registry, root: str, selection: Selection) -> bool:
    """Not if the folder is another run's, which takes this checkpoint as its warm start."""
    workspace = state.run.workspace
    owner = registry.by_place().get(Place(workspace.host, root))
    if owner == state.run.name:
        return True
    folder = folder_at(workspace.settings, root)
    names = {save.name for save in folder.scan.saves if not save.listed} if folder else set()
    if owner:
        return selection.is_default and not names
    return names <= {row.name for row in state.history.versions}
