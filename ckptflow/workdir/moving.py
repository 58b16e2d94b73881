"""Moving checkpoints aside within a run folder, so that none is ever seen half there."""

import contextlib
import errno
import os
from itertools import count, filterfalse
from pathlib import Path

from ckptflow.errors import CkptflowError, UsageError
from ckptflow.formats.rules import move_order
from ckptflow.model.access import OPEN, Access
from ckptflow.model.checkpoints import FINAL_MODEL, OWN_PREFIX, Checkpoint
from ckptflow.stores import permissions
from ckptflow.stores.disk import sync_file, sync_folder
from ckptflow.workdir.names import DISPLACED, TEMPORARY


def units(save: Checkpoint) -> list[str]:
    """What is renamed to move a checkpoint, first the one by which a trainer would notice it."""
    if save.is_folder and save.name != FINAL_MODEL:
        return [save.name]
    if outer := save.outer_files:
        return [save.name, *(file.path for file in outer)]
    return move_order([file.path for file in save.files], save)


def move(source: Path, target: Path) -> None:
    """Rename, overwriting nothing. What leaves a folder that kept others out does so itself."""
    above = permissions.access_reader()(source.parent)
    permissions.make_folders(target.parent, OPEN if OWN_PREFIX in str(target.parent) else above)
    if os.path.lexists(target):
        raise FileExistsError(errno.EEXIST, "already exists", str(target))
    if OWN_PREFIX not in str(source):
        permissions.restrict(source, above, bound_for=target)
    os.rename(source, target)


def remove_empty_folders(top: Path) -> None:
    for folder, _, _ in os.walk(top, topdown=False):
        with contextlib.suppress(OSError):
            os.rmdir(folder)


def free_place(root: Path, label: str) -> Path:
    """A new folder name under DISPLACED."""
    places = (root / DISPLACED / f"{label}-{number}" for number in count(1))
    return next(filterfalse(os.path.lexists, places))


def require_within(root: Path, path: str) -> None:
    """No link on the way may lead a write out of the target."""
    parent = os.path.realpath((root / path).parent)
    if not Path(parent).is_relative_to(root):
        raise CkptflowError(f"{root / path} would be written to {parent}, outside {root}.")


def write_atomically(
    root: Path, path: str, data: bytes, access: Access, mtime_ns: int | None = None
) -> None:
    require_within(root, path)
    target = root / path
    permissions.make_folders(target.parent, access.of_folders)
    temporary = target.with_name(TEMPORARY)
    temporary.unlink(missing_ok=True)
    with open(permissions.create(temporary, os.O_WRONLY | os.O_EXCL, access), "wb") as stream:
        stream.write(data)
        stream.flush()
        sync_file(stream.fileno())
    if mtime_ns is not None:
        os.utime(temporary, ns=(mtime_ns, mtime_ns))
    os.replace(temporary, target)
    sync_folder(target.parent)


def prepare_folder(folder: Path, archive: str, access: Access = OPEN) -> Path:
    """The real path of a folder to restore into, which is made if need be."""
    root = Path(os.path.realpath(folder))
    if "://" not in archive and root.is_relative_to(os.path.realpath(archive)):
        raise UsageError(f"{folder} lies inside the archive. Choose another folder.")
    try:
        root.parent.mkdir(parents=True, exist_ok=True)
        permissions.make_folders(root, access)
    except OSError as error:
        raise CkptflowError(f"{folder} cannot be made a folder: {error.strerror}.") from None
    return root
