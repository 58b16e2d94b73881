"""Fills a run folder from the archive."""

from dataclasses import asdict
from pathlib import Path

from ckptflow.archive.registry import Registry
from ckptflow.commands.below import run_to_restore
from ckptflow.commands.best_of_sweep import explain_best
from ckptflow.errors import CkptflowError, UsageError
from ckptflow.history.latest import choose_latest
from ckptflow.history.selection import Selection, companions, trainers_best
from ckptflow.lifecycle.catalog import catalog_if_possible
from ckptflow.lifecycle.explaining import explain_choice, warn_of_hidden_saves
from ckptflow.lifecycle.fetch import Restored, fetch, prepare_for, record_restore
from ckptflow.lifecycle.pointers import point_at, roll_back
from ckptflow.lifecycle.run_files import restore_run_files
from ckptflow.lifecycle.values import with_sure_choice
from ckptflow.log import log
from ckptflow.model.command_lines import folder_for_a_copy, quoted
from ckptflow.model.versions import Group, Place
from ckptflow.runs.disk_only import path_of
from ckptflow.runs.identify import read_rollback
from ckptflow.runs.loading import load, undo_command
from ckptflow.runs.search import empty_scan, folder_at
from ckptflow.runs.state import Run, RunState
from ckptflow.runs.workspace import Workspace
from ckptflow.sources.uris import Given, as_location, is_uri
from ckptflow.stores.mounts import require_mounted
from ckptflow.workdir.locking import folder_lock
from ckptflow.workdir.moving import units
from ckptflow.workdir.writers import await_quiet


def restore(
    workspace: Workspace,
    name: str,
    to: Given,
    selection: Selection,
    *,
    weights_only: bool = False,
    everything: bool = False,
    force: bool = False,
    rank: int | None = None,
    copy: bool = False,
) -> Restored:
    """With `copy`, the files are fetched and nothing about the run changes."""
    if is_uri(target := as_location(to, "--to", is_target=True)):
        folder, which = folder_for_a_copy(name), asdict(selection)
        which |= {"weights_only": weights_only, "all": everything}
        fetching = workspace.settings.commands.hint("restore", name, **which, copy=True, to=folder)
        raise UsageError(
            f"--to {target}: ckptflow restores into folders, not into buckets. Run "
            f"{fetching}, then upload "
            f"that folder, as with `aws s3 sync {quoted(folder)} {quoted(target)}`."
        )
    require_mounted(Path(target))
    below, name = run_to_restore(workspace, name, selection)
    registry = workspace.require_run(name)
    state = load(Run.of(workspace, name))
    warn_of_hidden_saves(state.history, None, state.archive)
    if selection.is_default or selection.best:
        state = with_sure_choice(state, lambda now: now.select(selection), record=not copy)
    history = state.history
    group = state.select(selection)
    if selection.best:
        explain_best(state, selection, group[0])
    if group[0].is_bad:
        log.warning(f"{group[0].name} is bad: {group[0].diagnosis.reason}")
    elif not group[0].can_resume and not weights_only:
        log.warning(f"{group[0].name} holds weights only; training cannot resume from it")
    rows = [*group, *companions(history, group)]
    if everything:
        rows += {row.name: row for row in history.versions if row.restorable}.values()
    elif selection.is_default:
        rows += trainers_best(history, group)
    top = prepare_for(state, group, Path(target))
    root = prepare_for(state, group, top / below)
    path = path_of(root, group, rank)
    only_files = copy or weights_only
    rolls_back = selection.step is not None and group[0].can_resume and not only_files
    if selection.is_default:
        explain_choice(state.run, history, group, (), fetches=True)
    with folder_lock(root, workspace.settings.lock_timeout) as lock:
        continues = not only_files and _may_continue(state, registry, str(root), selection)
        moving = [unit for row in rows for unit in units(row.save)]
        if force and await_quiet(root, moving, workspace.settings.timers.writer):
            raise CkptflowError(f"A trainer was saving into {root} just now. Nothing was changed.")
        fetched = fetch(
            state, rows, root, lock, "replace" if force else "refuse", weights_only=weights_only
        )
        restore_run_files(state, root, top, group)
        if not weights_only:
            point_at(state, group, root, redirect=False if copy else rolls_back or None)
        rollback = roll_back(state, group, root) if rolls_back else None
    # An old save that is fetched for a look does not say where the folder goes on from.
    chosen = (group if rolls_back or selection.is_default else []) if continues else None
    rollback = rollback if continues else None
    if (
        not copy
        and record_restore(state, root, chosen, fetched, rollback)
        and (fetched or rollback)
    ):
        catalog_if_possible(state.run)
    notice = _rollback_notice(state, group, root) if rolls_back and continues else None
    if notice:
        log.warning(notice)
    return Restored(name, path, fetched, notice)


def _rollback_notice(state: RunState, group: Group, root: Path) -> str | None:
    newest = choose_latest(state.history.versions, lambda row: row.on_disk or row.restorable)
    if (
        newest
        and newest[0].save_key == group[0].save_key
        and not read_rollback(empty_scan(str(root)))
    ):
        return None
    return (
        f"{state.run.name} is rolled back to {group[0].name}: {root} or an empty folder resumes "
        f"from it until the run saves again. (--copy fetches a save without that.) "
        f"To undo it: {undo_command(state.run)}"
    )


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
