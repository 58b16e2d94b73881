"""Archives the files that belong to no checkpoint, and brings them back with any save."""

import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from ckptflow.archive.ledger import STATE_FILES, Ledger
from ckptflow.archive.records import DAMAGED, SNAPSHOTS
from ckptflow.archive.run_files import (
    archive_changed,
    archived_run_files,
    fetch_run_file,
    key_of,
    levels_up,
    note_left_out,
)
from ckptflow.archive.snapshots import archive_snapshot, is_archived
from ckptflow.errors import DamagedObjectError, SourceChangedError
from ckptflow.formats.pointer_text import pointed_from_above, redirected
from ckptflow.log import log
from ckptflow.model.versions import Group
from ckptflow.runs.loading import refreshed
from ckptflow.runs.reporting import report_folder
from ckptflow.runs.state import RunState
from ckptflow.scan.unknown import may_be_state
from ckptflow.sources.base import kind_at, status_at
from ckptflow.sources.locations import LOCAL
from ckptflow.stores.base import Lock
from ckptflow.text import count, some
from ckptflow.workdir.moving import free_place, move
from ckptflow.workdir.pointers import write_if_absent


def describe_folder(state: RunState, lock: Lock) -> RunState:
    """Its pointer files and its report. Under the lock, before the first manifest."""
    try:
        state = refreshed(state)  # another process may have stored newer state files
    except SourceChangedError:  # the folder is gone, but what was sent is good
        state.ledger.list_again()
        return state
    # Pointers first: one that names a save not stored yet is passed over, an old one is not.
    if state.snapshot and snapshot_is_due(state):
        lock.check()
        is_unreadable = SNAPSHOTS.folder in state.archive.unreadable
        archive_snapshot(state.ledger, state.snapshot, anew=is_unreadable)
        state.ledger.remove(DAMAGED, [STATE_FILES])
    return report_folder(state)


def snapshot_is_due(state: RunState) -> bool:
    if state.snapshot is None or state.run.scan.only:
        return False
    if state.ledger.has(DAMAGED, STATE_FILES) or SNAPSHOTS.folder in state.archive.unreadable:
        return True
    return not is_archived(state.ledger, state.snapshot)


def archive_run_files(state: RunState, *, anew: bool) -> None:
    """With `anew`, what is stored is not trusted."""
    run, ledger = state.run, state.ledger
    if run.folder is None or run.folder.run_files is None:
        return
    place, turn = run.workspace.place(run.scan.origin), partial(run.workspace.lock, run.name)
    archive_changed(ledger, place, run.scan, run.folder.run_files, turn, anew=anew)
    note_left_out(ledger, run.folder.left_out)


def restore_run_files(
    state: RunState,
    root: Path,
    top: Path | None = None,
    chosen: Group | None = None,
    *,
    renew: bool = False,
) -> None:
    """`top` is the folder that was given, if `root` lies below.

    A file that is there stays, unless the job is to `renew` the folder's older training state.
    """
    top, chosen = top or root, chosen or state.history.latest
    names = {row.name for row in state.history.versions}
    outside = []
    for ledger, folder in _ledgers_up_to(state, root, top):
        save = chosen[0] if chosen and ledger is state.ledger else None
        for path, file in archived_run_files(ledger, save, state.history.versions).items():
            levels = levels_up(path)
            home = Path(os.path.normpath(folder / ("../" * levels)))
            inner = path[3 * levels :]
            is_outdated = renew and _is_older_state(home, inner, file.mtime_ns)
            if _is_there(home, inner) and not is_outdated:
                continue
            if not home.is_relative_to(top):
                outside.append(path)
                continue
            if ledger.store.permissions.is_closed(key_of(ledger, file)):
                log.warning(f"{path} was not restored: it is another user's private file.")
                continue
            try:
                data = fetch_run_file(ledger, file)
                if chosen and home != root and (old := pointed_from_above(inner, data, names)):
                    data = redirected(data, old, chosen[0].name, str(root), ())
                access = ledger.access_for_a_copy(key_of(ledger, file), file.access)
                if is_outdated:
                    move(home / inner, place := free_place(root, "run-file") / inner)
                    log.warning(f"{path} was older than the archive's, and is now {place}")
                write_if_absent(home, inner, data, file.mtime_ns, access)
            except (DamagedObjectError, NotADirectoryError, FileExistsError) as error:
                log.warning(f"{path} was not restored: {error}")
    if outside:
        log.info(
            f"Left out {count(len(outside), 'file')} that lay above the run's folder and that no "
            f"checkpoint holds: {some(outside)}. Restore or resume the folder above to get them."
        )


def _ledgers_up_to(state: RunState, root: Path, top: Path) -> Iterator[tuple[Ledger, Path]]:
    """A `best.pt` above `checkpoints/` makes a run of its folder, which then holds the configs."""
    yield state.ledger, root
    name = state.run.name
    while root != top and root.is_relative_to(top) and name.endswith(f"/{root.name}"):
        name, root = name.rpartition("/")[0], root.parent
        yield state.run.workspace.ledger(name), root


def _is_there(home: Path, path: str) -> bool:
    """Or a link stands on the way to it, through which nothing is written."""
    location = os.path.join(home, path)
    return kind_at(LOCAL, location) is not None or LOCAL.resolve(location) != location


def _is_older_state(home: Path, path: str, mtime_ns: int) -> bool:
    status = status_at(LOCAL, location := os.path.join(home, path))
    if not status or status.kind != "file" or LOCAL.resolve(location) != location:
        return False
    return status.mtime_ns < mtime_ns and may_be_state(path)
