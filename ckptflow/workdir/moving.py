"""Moving checkpoints aside within a run folder, so that none is ever seen half there."""

import contextlib
import errno
import os
from pathlib import Path

from ckptflow.errors import CkptflowError, UsageError
from ckptflow.formats.rules import move_order
from ckptflow.model.saves import FINAL_MODEL, Save
from ckptflow.stores.disk import sync_file, sync_folder
from ckptflow.workdir.locking import folder_lock as folder_lock
from ckptflow.workdir.names import DISPLACED, TEMPORARY


def units(save: Save) -> list[str]:
    """What is renamed to move a checkpoint, first the one by which a trainer would notice it."""
    if save.is_folder and save.name != FINAL_MODEL:
        return [save.name]
    if outer := save.outer_files:
        return [save.name, *(file.path for file in outer)]
    return move_order([file.path for file in save.files], save)


def move(source: Path, target: Path) -> None:
    """Rename, overwriting nothing."""
    target.parent.mkdir(parents=True, exist_ok=True)
    if os.path.lexists(target):
        raise FileExistsError(errno.EEXIST, "already exists", str(target))
    os.rename(source, target)


def remove_empty_folders(top: Path) -> None:
    for folder, _, _ in os.walk(top, topdown=False):
        with contextlib.suppress(OSError):
            os.rmdir(folder)


def free_place(root: Path, label: str) -> Path:
    """A new folder name under DISPLACED."""
    number = 1
    while os.path.lexists(place := root / DISPLACED / f"{label}-{number}"):
        number += 1
    return place


def require_within(root: Path, path: str) -> None:
    """No link on the way may lead a write out of the target."""
    parent = os.path.realpath((root / path).parent)
    if not Path(parent).is_relative_to(root):
        raise CkptflowError(f"{root / path} would be written to {parent}, outside {root}.")


def write_atomically(root: Path, path: str, data: bytes, mtime_ns: int | None = None) -> None:
    require_within(root, path)
    target = root / path
    target.parent.mkdir(parents=True, exist_ok=True)
    temporary = target.with_name(TEMPORARY)
    temporary.unlink(missing_ok=True)
    with open(temporary, "xb") as stream:
        stream.write(data)
        stream.flush()
        sync_file(stream.fileno())
    if mtime_ns is not None:
        os.utime(temporary, ns=(mtime_ns, mtime_ns))
    os.replace(temporary, target)
    sync_folder(target.parent)


def prepare_folder(folder: Path, archive: str) -> Path:
    """The real path of a folder to restore into, which is made if need be."""
    root = Path(os.path.realpath(folder))
    if "://" not in archive and root.is_relative_to(os.path.realpath(archive)):
        raise UsageError(f"{folder} lies inside the archive. Choose another folder.")
    try:
        root.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise CkptflowError(f"{folder} cannot be made a folder: {error.strerror}.") from None
    return root
