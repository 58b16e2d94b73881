"""Fills a run folder from the archive."""

import os
from dataclasses import dataclass
from pathlib import Path

from ckptflow.archive.layout import encode
from ckptflow.archive.registry import Registry
from ckptflow.errors import CkptflowError, StoreError, UsageError
from ckptflow.history.latest import Group
from ckptflow.history.selection import Selection, companions, select, trainers_best
from ckptflow.lifecycle import aside
from ckptflow.lifecycle.cataloging import catalog_if_possible
from ckptflow.lifecycle.disk_latest import disk_history, path_of
from ckptflow.lifecycle.identify import ROLLBACK_FILE, read_rollback
from ckptflow.lifecycle.opening import found_at
from ckptflow.lifecycle.placing import Conflict, place
from ckptflow.lifecycle.pointers import pointer_path, restore_state, write_atomically
from ckptflow.lifecycle.run_work import RunWork
from ckptflow.lifecycle.workspace import Workspace, log
from ckptflow.model.history import History, Place, Rollback, Version
from ckptflow.model.saves import RunScan


@dataclass(frozen=True, slots=True)
class Restored:
    run: str | None
    path: Path | None  # to resume from; None if the run never saved
    checkpoints: list[Version]  # those that had to be fetched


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
    run = RunWork(workspace, name)
    run.load()
    group = select(name, run.history, run.facts, selection)
    if not group[0].can_resume and not weights_only:
        log.warning(f"{group[0].name} holds weights only; training cannot resume from it")
    rows = [*group, *companions(run.history, group)]
    if everything:
        rows += {row.name: row for row in run.history.versions if row.restorable}.values()
    elif selection.is_default:
        rows += trainers_best(run.history, group)
    root = run_folder(workspace, to)
    path = path_of(root, group, rank)
    conflict: Conflict = "replace" if force else "refuse"
    with aside.folder_lock(root):
        continues = not weights_only and _may_continue(run, registry, root, selection)
        placed = place(run, once_each(rows), root, conflict, weights_only=weights_only)
        rollback = None
        if not weights_only:
            rolls_back = selection.step is not None and group[0].can_resume
            rollback = point_at(run, group, root, deliberately=rolls_back)
    record(run, root, placed, rollback if continues else None, continues=continues)
    return Restored(name, path, placed)


def _may_continue(run: RunWork, registry: Registry, root: Path, selection: Selection) -> bool:
    """Not if the folder is another run's, which takes this checkpoint as its warm start."""
    owner = registry.by_place().get(Place(run.workspace.host, str(root)))
    if owner == run.name:
        return True
    found = found_at(run.workspace, root)
    names = {save.name for save in found.scan.saves if not save.listed} if found else set()
    if owner:
        return selection.is_default and not names
    return names <= {row.name for row in run.history.versions}


def once_each(rows: list[Version]) -> list[Version]:
    """A name holds one version; the first that asks for it gets it."""
    return list({row.name: row for row in reversed(rows)}.values())[::-1]


def run_folder(workspace: Workspace, folder: Path) -> Path:
    root = Path(os.path.realpath(folder))
    archive = workspace.settings.archive
    if "://" not in archive and root.is_relative_to(os.path.realpath(archive)):
        raise UsageError(f"{folder} lies inside the archive. Choose another folder.")
    try:
        root.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise CkptflowError(f"{folder} cannot be made a folder: {error.strerror}.") from None
    return root


def _look(run: RunWork, root: Path) -> tuple[RunScan, History]:
    found = found_at(run.workspace, root)
    scan = found.scan if found else RunScan(name=root.name, root=root, origin=root)
    return scan, disk_history(scan, run.settings, run.workspace.now())


def point_at(
    run: RunWork, group: Group, root: Path, *, deliberately: bool = False, redirect: bool = False
) -> Rollback | None:
    """Leave the folder's pointers working. Returns the rollback that the archive should record."""
    if any(map(pointer_path, group)) or run.ledger.names("state"):
        _restore_state(run, group, root, redirect=deliberately or redirect)
    return _roll_back(run, group, root) if deliberately else None


def _restore_state(run: RunWork, group: Group, root: Path, *, redirect: bool) -> None:
    scan, disk = _look(run, root)
    names = {row.name for row in group}
    on_disk = [row for row in disk.versions if row.on_disk]
    known = {row.name: row for row in [*run.history.versions, *group] if row.stored}
    for row in on_disk:  # a state file written anew should carry the times of the original
        row.saved_at = known[row.name].saved_at if row.name in known else row.saved_at
    at = group[0].saved_at or 0
    # Bringing an old checkpoint back beside newer ones is no request to resume from it.
    is_newest = all(v.name in names or (v.saved_at or 0) <= at for v in on_disk if v.can_resume)
    restore_state(run, group, scan, on_disk, redirect=redirect or is_newest)


def _roll_back(run: RunWork, group: Group, root: Path) -> Rollback | None:
    names = {row.name for row in group}
    marked = read_rollback(root)
    if marked and {name for name, _ in marked.versions} != names:
        (root / ROLLBACK_FILE).unlink()
    _, disk = _look(run, root)
    newest = max(row.saved_at or 0 for row in [*run.history.versions, *disk.versions])
    rollback = Rollback(tuple((row.name, row.id) for row in group), newest, str(root))
    if {row.name for row in disk.latest} != names:  # newer saves are here, and no pointer file
        mark_rollback(root, rollback)
    standing = run.facts.rollback
    if standing == rollback or (standing is None and all(row.is_latest for row in group)):
        return None
    return rollback


def mark_rollback(root: Path, rollback: Rollback) -> None:
    write_atomically(root, ROLLBACK_FILE, encode(rollback._asdict()))


def record(
    run: RunWork,
    root: Path,
    placed: list[Version],
    rollback: Rollback | None = None,
    *,
    continues: bool = True,
) -> None:
    """Tell the archive what happened, if the credentials allow it."""
    workspace, ledger = run.workspace, run.ledger
    here = Place(workspace.host, str(root))
    try:
        if rollback:
            ledger.write("rollbacks", ledger.next_name("rollbacks", "to"), rollback._asdict())
        if continues and workspace.registry().by_place().get(here) != run.name:
            with workspace.editing_registry() as registry:
                registry.bind(run.name, here, as_home=False)
        for row in placed:
            ledger.log(workspace.event("restored", row))
    except StoreError as error:
        if rollback:
            mark_rollback(root, rollback)
        log.info(f"The archive was not told of this restore: {error}")
        return
    if placed or rollback:
        catalog_if_possible(run)
