"""Moving checkpoints aside within a run folder, so that none is ever seen half there."""

import contextlib
import errno
import fcntl
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from ckptflow.lifecycle.workspace import log
from ckptflow.model.saves import FINAL_MODEL, OWN_PREFIX, Save

PRUNING = f"{OWN_PREFIX}pruning"  # not yet proved restorable: goes back after a crash
PRUNED = f"{OWN_PREFIX}pruned"  # proved: is deleted after a crash
RESTORING = f"{OWN_PREFIX}restoring"
DISPLACED = f"{OWN_PREFIX}displaced"  # what was in the way; left for the user to delete


def units(save: Save) -> list[str]:
    """What is renamed to move a checkpoint, first the one by which a trainer would notice it."""
    if save.is_folder and save.name != FINAL_MODEL:
        return [save.name]
    paths = [file.path for file in save.files]
    return sorted(paths, key=lambda path: (not path.endswith(".index"), path != save.written_last))


def move(source: Path, target: Path) -> None:
    """Rename, overwriting nothing."""
    target.parent.mkdir(parents=True, exist_ok=True)
    if os.path.lexists(target):
        raise FileExistsError(errno.EEXIST, "already exists", str(target))
    os.rename(source, target)


def sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # some network file systems cannot
            os.fsync(descriptor)
    finally:
        os.close(descriptor)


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


@contextlib.contextmanager
def folder_lock(root: Path) -> Iterator[None]:
    """Keeps a restore and a prune of one folder apart, without writing to it."""
    descriptor = os.open(root, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # NFS cannot lock a folder
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def aside_folder(root: Path, version_id: str, save: Save) -> Path:
    """Its name tells `put_back` how many parts of a path lead to the thing that was renamed."""
    depth = units(save)[0].count("/") + 1 if save.is_folder else 0
    return root / PRUNING / f"{version_id}.{depth}"


def has_leftovers(root: Path) -> bool:
    return any(os.path.isdir(root / name) for name in (PRUNING, PRUNED))


def put_back(root: Path) -> None:
    """Undo what a prune did not finish, and finish what it had proved. Needs the run's lock."""
    if (root / PRUNED).is_dir() and not (root / PRUNED).is_symlink():
        shutil.rmtree(root / PRUNED)
    if not (root / PRUNING).is_dir() or (root / PRUNING).is_symlink():
        return
    for aside in sorted((root / PRUNING).iterdir()):
        put_back_one(root, aside)
    remove_empty_folders(root / PRUNING)


def put_back_one(root: Path, aside: Path) -> None:
    depth = int(aside.suffix[1:]) if aside.suffix[1:].isdigit() else 0
    found = aside.glob("/".join("*" * depth)) if depth else aside.rglob("*")
    paths = [path for path in found if depth or not path.is_dir()]
    if any(os.path.lexists(root / path.relative_to(aside)) for path in paths):
        # The trainer saved under this name meanwhile. Old and new files must not mix.
        place = free_place(root, aside.stem)
        move(aside, place)
        log.warning(
            f"A checkpoint that was being pruned was saved again; the old one is in {place}"
        )
        return
    for path in sorted(paths, key=lambda path: path.suffix == ".index"):
        move(path, root / path.relative_to(aside))
    remove_empty_folders(aside)
