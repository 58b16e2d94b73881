"""Writes the pointer files, links and state files from which a trainer resumes unchanged."""

import os
import posixpath
from contextlib import suppress
from pathlib import Path

from ckptflow.archive.codec import encode
from ckptflow.archive.records import require_inside
from ckptflow.archive.snapshots import Snapshot
from ckptflow.model.access import OPEN, PRIVATE, Access
from ckptflow.model.checkpoints import SAVES_MARKER, Checkpoint, PointerFile
from ckptflow.model.history import RollbackNote
from ckptflow.scan.resemblance import needs_company
from ckptflow.stores import permissions
from ckptflow.workdir.moving import free_place, move, require_within, write_atomically
from ckptflow.workdir.names import ROLLBACK_FILE, TEMPORARY


def write_pointer_file(root: Path, file: PointerFile, access: Access = PRIVATE) -> None:
    if file.data is not None:
        write_atomically(root, file.path, file.data, access, file.mtime_ns)
    elif os.path.lexists(root / file.path):
        move(root / file.path, free_place(root, "tracker") / file.path)
        if file.copy_of and (root / file.copy_of).is_file():
            access = permissions.access_reader(str(root))(original := root / file.copy_of)
            write_atomically(root, file.path, original.read_bytes(), access)


def write_if_absent(root: Path, path: str, data: bytes, mtime_ns: int, access: Access) -> None:
    if not os.path.lexists(root / path):
        write_atomically(root, path, data, access, mtime_ns)


def link_if_absent(root: Path, link: str, target: str) -> None:
    try:
        path = root / require_inside(link)
    except ValueError:
        return
    require_within(root, link)
    if not os.path.lexists(path) and path.parent.is_dir():
        path.symlink_to(os.path.relpath(root / target, path.parent))


def redirect_link(root: Path, link: str, target: str) -> None:
    (root / TEMPORARY).unlink(missing_ok=True)
    (root / TEMPORARY).symlink_to(target)
    os.replace(root / TEMPORARY, root / link)


def remove_pointers(root: Path, snapshot: Snapshot) -> None:
    """Those state files that are still as archived, and the links that now lead nowhere."""
    for path, data in snapshot.contents.items():
        with suppress(FileNotFoundError):
            if not (root / path).is_symlink() and (root / path).read_bytes() == data:
                (root / path).unlink()
    for link in snapshot.record.links:
        if (root / link).is_symlink() and not (root / link).exists():
            (root / link).unlink()


def keep_recognisable(root: Path, save: Checkpoint) -> None:
    """Before a save is left alone in a folder, where only its siblings showed it to be one."""
    marker = root / posixpath.dirname(save.name) / SAVES_MARKER
    if needs_company(save) and not os.path.lexists(marker):
        with suppress(OSError):  # a full disk must not keep a prune from making room
            marker.touch()


def mark_rollback(root: Path, rollback: RollbackNote | None) -> None:
    if rollback:
        write_atomically(root, ROLLBACK_FILE, encode(rollback), OPEN)
    else:
        (root / ROLLBACK_FILE).unlink(missing_ok=True)
