"""Decides what a restored folder's pointer files and links should name."""

from pathlib import Path

from ckptflow.archive.records import SNAPSHOTS, SnapshotRecord
from ckptflow.archive.snapshots import fetch_state_files
from ckptflow.errors import DamagedObjectError
from ckptflow.formats.rules import is_last_name, is_needed_state_file, pointer_files, pointer_path
from ckptflow.history.latest import is_newer
from ckptflow.history.pointers import rollback_in_force
from ckptflow.history.rollbacks import is_saved_since, make_rollback
from ckptflow.log import log
from ckptflow.model.history import History, Rollback
from ckptflow.model.saves import StateFile
from ckptflow.model.versions import Group, Place
from ckptflow.runs.disk_only import disk_history
from ckptflow.runs.identify import read_rollback
from ckptflow.runs.search import empty_scan, folder_at
from ckptflow.runs.state import Run, RunState
from ckptflow.scan.result import RunScan
from ckptflow.workdir.pointers import (
    link_if_absent,
    mark_rollback,
    redirect_link,
    write_if_absent,
    write_pointer_file,
)


def _look(run: Run, root: Path) -> tuple[RunScan, History]:
    folder = folder_at(run.workspace.settings, str(root))
    scan = folder.scan if folder else empty_scan(str(root))
    return scan, disk_history(scan, run.settings, run.workspace.now())


def point_at(state: RunState, group: Group, root: Path, *, redirect: bool | None) -> None:
    """Point at `group` where no pointer works. By default also where one names an older save."""
    if not (any(pointer_path(row.save) for row in group) or state.ledger.names(SNAPSHOTS)):
        return
    scan, disk = _look(state.run, root)
    # A state file written anew should carry the times of the original.
    times = {row.name: row.saved_at for row in [*state.history.versions, *group] if row.stored}
    on_disk = [(v, times.get(v.name, v.saved_at)) for v in disk.versions if v.on_disk]
    is_bad = {row.name: row.is_bad for row in [*state.history.versions, *group]}
    on_disk = [
        (row, at) for row, at in on_disk if not is_bad.get(row.name) or row.name == group[0].name
    ]
    usable = {row.name: at or 0 for row, at in on_disk if row.can_resume}
    # Bringing an old checkpoint back beside newer ones is no request to resume from it.
    known = {row.name: row for row in state.history.versions if row.stored}
    others = usable.keys() - {row.name for row in group}
    if redirect is None:
        redirect = all(
            not is_newer(known[name], group[0])
            if name in known
            else usable[name] <= (group[0].saved_at or 0)
            for name in others
        )
    snapshot, archived = _archived_state(state)
    current = dict(scan.pointers)
    beside = [(row.save, at) for row, at in on_disk if row.status == "complete"]
    for row in group:
        path = pointer_path(row.save)
        if path is None or current.get(path) == row.name:
            continue
        if redirect or current.get(path) not in usable:
            as_archived = bool(snapshot and snapshot.pointers.get(path) == row.name)
            as_archived &= path in archived
            for file in pointer_files(row.save, row.saved_at, beside, archived, as_archived):
                write_pointer_file(root, file)
    for path in filter(is_needed_state_file, archived):
        write_if_absent(root, path, *archived[path])
    for link, target in snapshot.links.items() if snapshot else ():
        if any(row.name == target for row, _ in on_disk):
            link_if_absent(root, link, target)
    for link in filter(is_last_name, scan.links) if redirect and len(group) == 1 else ():
        if "/" not in link and scan.links[link] != group[0].name:
            redirect_link(root, link, group[0].name)


def _archived_state(state: RunState) -> tuple[SnapshotRecord | None, dict[str, StateFile]]:
    snapshot = None
    try:
        snapshot = state.ledger.newest(SNAPSHOTS)
        return snapshot, fetch_state_files(state.ledger, snapshot) if snapshot else {}
    except DamagedObjectError as error:
        log.warning(f"{error}; pointer files are written anew instead")
        return snapshot, {}


def roll_back(state: RunState, group: Group, root: Path) -> Rollback | None:
    """Make `group` the folder's latest. Returns the rollback that the archive should record."""
    names = {row.name for row in group}
    marked = read_rollback(empty_scan(str(root)))
    if marked and {name for name, _ in marked.versions} != names:
        mark_rollback(root, None)
    _, disk = _look(state.run, root)
    workspace, versions = state.run.workspace, state.history.versions
    place = Place(workspace.host, str(root))
    unarchived = [row._replace(arrival=0, job=group[0].job) for row in disk.versions]
    rollback = make_rollback(group, [*versions, *unarchived], state.archive, place, workspace.now())
    if {row.name for row in disk.latest} != names:  # newer saves are here, and no pointer file
        mark_rollback(root, rollback)
    standing = rollback_in_force(versions, state.archive, None)
    if standing and any(is_saved_since(row, standing) for row in versions):
        standing = None
    if standing is None:
        has_newer = {row.name for row in disk.latest} != names
        return rollback if has_newer or not all(row.is_latest for row in group) else None
    is_repeated = (standing.versions, standing.path) == (rollback.versions, rollback.path)
    return None if is_repeated and standing.newest == rollback.newest else rollback
