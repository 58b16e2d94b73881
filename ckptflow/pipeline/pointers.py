"""Decides what a restored folder's pointer files and links should name."""

import posixpath
from collections.abc import Collection, Container, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

import msgspec

from ckptflow.archive.records import SNAPSHOTS, SnapshotRecord
from ckptflow.archive.snapshots import fetch_state_files
from ckptflow.errors import AccessDeniedError, DamagedObjectError
from ckptflow.formats.common.draft import MAX_POINTER_BYTES
from ckptflow.formats.common.hints import without_ids
from ckptflow.formats.common.names import parse_name
from ckptflow.formats.fixed_names import is_fixed_name, says_newest
from ckptflow.formats.pointer_text import must_point, redirected, written_anew
from ckptflow.formats.rules import (
    is_format_pointer,
    is_last_name,
    is_needed_state_file,
    pointer_files,
    pointer_path,
)
from ckptflow.log import log
from ckptflow.model.access import OPEN, Access
from ckptflow.model.checkpoints import FINAL_MODEL, PointerFile, StateFile
from ckptflow.model.saves import ranks_of
from ckptflow.model.versions import Group, Version
from ckptflow.runs.disk_only import disk_history
from ckptflow.runs.search import empty_scan, folder_at
from ckptflow.runs.state import Run, RunState
from ckptflow.scan.lfs_listing import LISTING_FILE
from ckptflow.scan.result import RunScan
from ckptflow.sources.local import access_at
from ckptflow.workdir.pointers import (
    link_if_absent,
    redirect_link,
    write_if_absent,
    write_pointer_file,
)

_SNAPSHOTS_SEARCHED = 12


def _scan(run: Run, root: Path) -> RunScan:
    folder = folder_at(run.workspace.settings, str(root))
    return folder.scan if folder else empty_scan(str(root))


def point_at(
    state: RunState,
    group: Group,
    root: Path,
    *,
    redirect: bool | None,
    leaving: Container[str] = (),
) -> None:
    """Point at `group` where no pointer works. By default also where one names an older save."""
    scan = _scan(state.run, root)
    malformed = malformed_pointers(scan)
    has_pointers = state.ledger.names(SNAPSHOTS) or (state.run.folder and state.run.scan.pointers)
    if not (has_pointers or malformed or any(pointer_path(row.checkpoint) for row in group)):
        return
    disk = disk_history(scan, state.run.settings, state.run.workspace.now())
    # A state file written anew should carry the times of the original.
    times = {row.name: row.saved_at for row in [*state.history.versions, *group] if row.stored}
    is_bad = {row.name: row.is_bad for row in [*state.history.versions, *group]}
    is_bad[group[0].name] = False
    staying = (v for v in disk.versions if not (v.name in leaving or is_bad.get(v.name)))
    on_disk = [(row, times.get(row.name, row.saved_at)) for row in staying if row.on_disk]
    usable = {row.name: at or 0 for row, at in on_disk if row.can_resume}
    # Bringing an old checkpoint back beside newer ones is no request to resume from it.
    known = {row.name: row for row in state.history.versions if row.stored}
    others = usable.keys() - {row.name for row in group}
    if redirect is None:
        redirect = all(
            known[name].turn <= group[0].turn
            if name in known
            else usable[name] <= (group[0].saved_at or 0)
            for name in others
        )
    snapshot, archived = _archived_state(state, malformed)
    current, access_of = dict(scan.pointers), access_at(scan.source, scan.root, OPEN)
    recorded = {file.path: file.access for file in snapshot.files} if snapshot else {}

    def access_for(path: str) -> Access:
        """That of the file which it stands for, or else of the save that it names."""
        model = recorded.get(path) or access_of(scan.locate(group[0].checkpoint.files[0].path))
        return model & access_of(scan.locate(path))

    beside = [(row.checkpoint, at) for row, at in on_disk if row.status == "complete"]
    rows = _with_parts(group, {row.name for row, _ in on_disk if row.status == "complete"})
    for row in rows:
        path = pointer_path(row.checkpoint)
        is_doubted = posixpath.dirname(row.name) in map(posixpath.dirname, malformed)
        if path is None or (current.get(path) == row.name and not is_doubted):
            continue
        if redirect or current.get(path) not in usable:
            as_archived = bool(snapshot and snapshot.pointers.get(path) == row.name)
            as_archived &= path in archived and not is_doubted
            for file in pointer_files(row.checkpoint, row.saved_at, beside, archived, as_archived):
                write_pointer_file(root, file, access_for(file.path))
    for path in filter(is_needed_state_file, archived):
        write_if_absent(root, path, *archived[path], access_for(path))
    saves = {row.name: row for row in [*state.history.versions, *disk.versions]}
    absent = saves.keys() - {save.name for save, _ in beside}
    standing = {path for path, to in current.items() if to in usable and not redirect}
    for file in _other_pointers(scan, snapshot, archived, rows, absent):
        if file.path in malformed:  # it is kept, where the trainer does not look
            write_pointer_file(root, PointerFile(file.path, None))
        if file.path not in standing:
            write_pointer_file(root, file, access_for(file.path))
    for link, target in snapshot.links.items() if snapshot else ():
        if any(row.name == target for row, _ in on_disk):
            link_if_absent(root, link, target)
        elif is_last_name(link) and (heir := _heir(saves.get(target), rows)):
            link_if_absent(root, link, heir.name)
    links = _scan(state.run, root).links if snapshot and snapshot.links else scan.links
    for link in filter(is_last_name, links) if redirect else ():
        heir = _heir(saves.get(links[link]), rows)
        if heir and "/" not in link and links[link] != heir.name:
            redirect_link(root, link, heir.name)


def malformed_pointers(scan: RunScan) -> set[str]:
    refused = {each.path for each in scan.problems if each.kind == "bad_state_file"}
    refused -= {pointer.path for pointer in scan.pointers}
    return {path for path in refused if posixpath.basename(path) != LISTING_FILE}


def is_misled(state: RunState, group: Group) -> bool:
    """Whether the folder's pointer files would lead its trainer to another save."""
    if malformed_pointers(state.run.scan):
        return True
    in_sight = state.in_sight
    whole = {v.name for v in state.history.versions if v.id in in_sight and v.sound}
    rows, pointers = _with_parts(group, whole), dict(state.run.scan.pointers)
    if any(pointers.get(at) != row.name for row in rows if (at := pointer_path(row.checkpoint))):
        return True
    wanted = ((_named_by(path, target, rows), target) for path, target in pointers.items())
    return any(row and row.name != target for row, target in wanted)


def links_to_turn(state: RunState, group: Group, leaving: Container[str]) -> dict[str, str]:
    """The links by which a trainer would find another save, each with its heir."""
    saves, turned = {row.name: row for row in state.history.versions}, dict[str, str]()
    rows = group and _with_parts(group, saves)
    for link, target in state.run.scan.links.items():
        is_meant = says_newest(link) or (target in leaving and is_fixed_name(link))
        heir = _heir(saves.get(target), rows) if is_meant and "/" not in link else None
        turned |= {link: heir.name} if heir and heir.name != target else {}
    return turned


def _with_parts(group: Group, whole: Container[str]) -> Group:
    """Each sister folder has pointer files of its own."""
    ranks = ranks_of(group)
    folders = {posixpath.dirname(row.name) for row in ranks}
    parts = (row for row in group if row.name in whole)
    return [*ranks, *(row for row in parts if posixpath.dirname(row.name) not in folders)]


def _heir(target: Version | None, rows: Group) -> Version | None:
    """The save that a link to `target` should now lead to. One to exports keeps to exports."""
    if target is None:
        return None
    alike = [row for row in rows if row.series == target.series]
    if not alike and len(rows) == 1 and target.checkpoint.resumable is not False:
        return rows[0]
    return next(iter(alike), None)


def _named_by(path: str, target: str | None, rows: Group) -> Version | None:
    """The save that a pointer file should name, unless its format's own rule writes that file."""
    here = [
        row
        for row in rows
        if posixpath.dirname(row.name) == posixpath.dirname(path) and row.name != FINAL_MODEL
    ]
    if any(pointer_path(row.checkpoint) == path for row in here):
        return None
    alike = [row for row in here if _pattern_of(row.name) == _pattern_of(target or "")]
    if is_format_pointer(path):  # another trainer may share the name, as verl does Megatron's
        return next((row for row in alike if pointer_path(row.checkpoint) is None), None)
    return next(iter(alike or here), None)


def _pattern_of(name: str) -> str:
    return parse_name(without_ids(posixpath.basename(name))).series


def _other_pointers(
    scan: RunScan,
    snapshot: SnapshotRecord | None,
    archived: Mapping[str, StateFile],
    rows: Group,
    absent: Collection[str],
) -> Iterator[PointerFile]:
    """Those that no format can write. They are made from the ones that were there."""
    current, earlier = dict(scan.pointers), snapshot.pointers if snapshot else {}
    on_disk = {file.path for file in scan.state_files}
    unsound = malformed_pointers(scan) | (_refused_in(snapshot) - on_disk if snapshot else set())
    for path in sorted(unsound - earlier.keys()):
        beside = (
            row.name for row in rows if posixpath.dirname(row.name) == posixpath.dirname(path)
        )
        row = _named_by(path, next(beside, None), rows)
        if row is None:
            continue
        was = b""
        with suppress(OSError), scan.source.open(scan.locate(path)) as file:
            was = file.read(MAX_POINTER_BYTES)
        folder, name = posixpath.split(scan.locate(row.name))
        if data := written_anew(posixpath.basename(path), was, name, folder):
            yield PointerFile(path, data, round((row.saved_at or 0) * 1e9) or None)
    lists = {path for path in archived.keys() - on_disk if path.endswith(".json")}
    for path in sorted(current.keys() | (earlier.keys() & archived.keys()) | lists):
        target = current.get(path) or earlier.get(path)
        row = _named_by(path, target, rows)
        if row is None or current.get(path) == row.name:
            continue
        if path in current:
            with scan.source.open(scan.locate(path)) as file:
                data = file.read()
        else:
            data = archived[path].data
        folder, name = posixpath.split(row.name)
        data = redirected(
            data,
            target and posixpath.basename(target),
            name,
            posixpath.join(scan.root, folder),
            {posixpath.basename(n) for n in absent if posixpath.dirname(n) == folder},
        )
        # Dated so that it does not pass for a decision against saves that came later.
        is_as_it_was = path not in current and target == row.name
        mtime_ns = archived[path].mtime_ns if is_as_it_was else round((row.saved_at or 0) * 1e9)
        yield PointerFile(path, data, mtime_ns or None)


def _refused_in(snapshot: SnapshotRecord) -> set[str]:
    paths = {file.path for file in snapshot.files} - snapshot.pointers.keys()
    return {path for path in paths if must_point(posixpath.basename(path))}


def _archived_state(
    state: RunState, malformed: set[str]
) -> tuple[SnapshotRecord | None, dict[str, StateFile]]:
    """The newest snapshot. A `malformed` pointer that it lacks is taken from an earlier one."""
    ledger, snapshot = state.ledger, None
    try:
        if not (snapshot := ledger.newest(SNAPSHOTS)):
            return None, {}
        files, pointers = fetch_state_files(ledger, snapshot), dict(snapshot.pointers)
        lacking = malformed | _refused_in(snapshot)
        lacking -= {pointer_path(row.checkpoint) for row in state.history.versions}
        for name in reversed(ledger.names(SNAPSHOTS)[-_SNAPSHOTS_SEARCHED:-1]):
            older = ledger.read_or_warn(SNAPSHOTS, name) if lacking - pointers.keys() else None
            if older and (found := (lacking - pointers.keys()) & older.pointers.keys()):
                files |= {p: f for p, f in fetch_state_files(ledger, older).items() if p in found}
                pointers |= {path: older.pointers[path] for path in found}
        return msgspec.structs.replace(snapshot, pointers=pointers), files
    except (DamagedObjectError, AccessDeniedError) as error:
        log.warning(f"{error}; pointer files are written anew instead")
        return snapshot, {}
