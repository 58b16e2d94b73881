"""Deletes a checkpoint in steps that a crash cannot make unsafe: rename, compare, delete."""

import errno
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from urllib.parse import quote

from ckptflow.archive.manifest import Manifest
from ckptflow.errors import CkptflowError, SourceChangedError
from ckptflow.formats.rules import move_order
from ckptflow.log import log
from ckptflow.model.access import PRIVATE
from ckptflow.model.checkpoints import SECRET_PREFIX, Aside, Checkpoint
from ckptflow.model.versions import Version
from ckptflow.scan.result import ScanOptions
from ckptflow.scan.withholding import is_withheld
from ckptflow.sources.locations import LOCAL
from ckptflow.stores import permissions
from ckptflow.transfer.hashing import matches
from ckptflow.workdir import in_place
from ckptflow.workdir.lock_file import has_dead_holder
from ckptflow.workdir.locking import clear_dead_lock
from ckptflow.workdir.moving import free_place, move, remove_empty_folders, units
from ckptflow.workdir.names import LOCK_FILE, PRUNED, PRUNING
from ckptflow.workdir.pointers import keep_recognisable

_DEFAULTS = ScanOptions()


@contextmanager
def deleting(
    root: Path, row: Version, manifest: Manifest, options: ScanOptions = _DEFAULTS
) -> Iterator[None]:
    """Set the save aside and compare it. It is deleted if the body ends well, else put back."""
    save = row.checkpoint
    if _links_in(root, save):
        raise CkptflowError(f"{row.name} was not pruned: {reason_to_keep(root, save)}.")
    aside: Mapping[str, Path] = {}
    try:
        aside = _into_a_folder(root, row) or in_place.move_aside(root, row.id, units(save))
        _require_archived(_entries_of(aside), manifest, root, options)
        yield
        _keep_secrets(root, _secrets(_entries_of(aside), manifest, options))
        if folder := aside.get(""):
            move(folder, root / PRUNED / folder.name)
        else:
            in_place.condemn(next(iter(aside.values())))
        keep_recognisable(root, save)
    finally:
        if "" not in aside:  # it lists the run folder, which for each save would be quadratic
            in_place.settle(root)
        _put_back_folders(root)


@contextmanager
def deleting_aside(
    root: Path, copies: Sequence[Aside], manifest: Manifest, options: ScanOptions
) -> Iterator[None]:
    """The same for a save that `resume` has set aside. What pointed at it goes with it."""
    own, secrets = units(manifest.version.checkpoint), []
    for copy in copies:
        places = {unit: root / path for unit, path in copy.places}
        places = {u: p for u, p in places.items() if u in own or not _is_a_pointer(p)}
        _require_archived(present := _entries_of(places), manifest, root, options)
        secrets.append(_secrets(present, manifest, options))
    yield
    for copy, of_copy in zip(copies, secrets, strict=True):
        _keep_secrets(root, of_copy)
        in_place.condemn(root / copy.places[0][1])
        in_place.settle(root)


def _is_a_pointer(path: Path) -> bool:
    return path.is_symlink() or (path.is_file() and path.stat().st_size < 1 << 20)


def _into_a_folder(root: Path, row: Version) -> dict[str, Path] | None:
    """It stands for the run folder. None, with all in place again, if the disk is too full."""
    moving = units(row.checkpoint)
    # Tells `put_back` how many parts of a path lead to the thing that was renamed.
    depth = moving[0].count("/") + 1 if row.checkpoint.is_folder else 0
    folder = root / PRUNING / f"{row.id}.{depth}"
    try:
        (root / PRUNED).mkdir(exist_ok=True)
        for unit in moving:
            move(root / unit, folder / unit)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        put_back(root)
        return None
    return {"": folder}


def reason_to_keep(root: Path, save: Checkpoint, options: ScanOptions = _DEFAULTS) -> str | None:
    """Why the save cannot be deleted whatever the archive holds, if it cannot."""
    if links := _links_in(root, save):
        return f"{links[0]} is a link, and nothing is deleted through one"
    is_folder = save.is_folder or save.outer_files
    others = [
        path
        for path in sorted(_entries(root, save.name) - _paths(save) if is_folder else ())
        if not path.startswith((LOCK_FILE, SECRET_PREFIX))
        and not is_withheld(LOCAL, options, save.name, path, str(root / path))
    ]
    return f"{others[0]} is not archived" if others else None


def _paths(save: Checkpoint) -> set[str]:
    return {file.path for file in save.files}


def _links_in(root: Path, save: Checkpoint) -> list[str]:
    """The links on the way to its files, and those among them."""
    paths = {each for file in save.files for each in (Path(file.path), *Path(file.path).parents)}
    return sorted(str(path) for path in paths if path.name and (root / path).is_symlink())


def can_delete_in(root: str) -> bool:
    return os.access(root, os.W_OK | os.X_OK)


def share_a_file_system(root: Path, other: str) -> bool:
    return os.path.exists(other) and os.stat(other).st_dev == root.stat().st_dev


def _entries(root: Path, below: str = "") -> set[str]:
    """All that deleting a folder would take, links included."""
    return {
        os.path.relpath(os.path.join(parent, name), root)
        for parent, folders, files in os.walk(root / below, onerror=_raise)
        for name in files + [name for name in folders if os.path.islink(os.path.join(parent, name))]
    }


def _entries_of(aside: Mapping[str, Path]) -> dict[str, Path]:
    """Where each entry of these units is now, by the path that it had. `""` is the top."""
    found: dict[str, Path] = {}
    for unit, path in aside.items():
        if path.is_dir() and not path.is_symlink():
            found |= {os.path.join(unit, inner): path / inner for inner in _entries(path)}
        else:
            found[unit] = path
    return found


def _secrets(
    present: Mapping[str, Path], manifest: Manifest, options: ScanOptions
) -> dict[str, Path]:
    save = manifest.version.checkpoint
    return {
        path: present[path]
        for path in sorted(present.keys() - _paths(save))
        if is_withheld(LOCAL, options, save.name, path, str(present[path]))
    }


def _keep_secrets(root: Path, secrets: Mapping[str, Path]) -> None:
    """They have no archived copy, so they are moved beside the saves."""
    for path, now in secrets.items():
        place = next(root / name for name in secret_names(path) if not os.path.lexists(root / name))
        permissions.restrict(now, PRIVATE)
        move(now, place)
        say_kept(path, place)


def secret_names(path: str) -> Iterator[str]:
    """Of a file, since a full disk has no room for a folder."""
    tail = quote(path, safe="", errors="surrogateescape")[-200:]
    return (f"{SECRET_PREFIX}{number}-{tail}" for number in count(1))


def say_kept(path: str, place: object) -> None:
    log.warning(f"{path} may be a secret, so it was not archived. It is now {place}.")


def _require_archived(
    present: Mapping[str, Path], manifest: Manifest, root: Path, options: ScanOptions
) -> None:
    """Every file that is about to go is in the manifest, with that content. Secrets do not go."""
    name, going = manifest.version.name, present.keys() - _secrets(present, manifest, options)
    if unlisted := sorted(going - {file.path for file, _ in manifest.files}):
        raise SourceChangedError(f"{name} was not pruned: {root / unlisted[0]} is not archived.")
    stamps = {path: _stamp(at) for path, at in present.items()}
    for file, stored in manifest.files:
        path = present.get(file.path)
        if path is None or path.is_symlink() or not matches(LOCAL, str(path), stored.content):
            if path and not path.is_symlink():  # a new ctime makes the next pass look at it again
                os.chmod(path, path.stat().st_mode)
            raise SourceChangedError(
                f"{name} was not pruned: {root / file.path} differs from its archived copy."
            )
    # A trainer that holds a file open can write to it under its new name too.
    if changed := [path for path, at in present.items() if _stamp(at) != stamps[path]]:
        raise SourceChangedError(f"{name} was not pruned: {root / changed[0]} is being written.")


def _stamp(path: Path) -> tuple[int, int, int]:
    status = path.lstat()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _raise(error: OSError) -> None:
    raise error


def has_leftovers(root: str) -> bool:
    """Whether `put_back` has anything to do."""
    if any(os.path.isdir(f"{root}/{name}") for name in (PRUNING, PRUNED)):
        return True
    return bool(in_place.leftovers(Path(root))) or has_dead_holder(Path(root, LOCK_FILE))


def put_back(root: Path) -> None:
    """Undo what a prune did not finish, and finish what it had proved. Needs the folder's lock."""
    in_place.settle(root)
    clear_dead_lock(root)
    _put_back_folders(root)


def _put_back_folders(root: Path) -> None:
    if (root / PRUNED).is_dir() and not (root / PRUNED).is_symlink():
        shutil.rmtree(root / PRUNED)
    if not (root / PRUNING).is_dir() or (root / PRUNING).is_symlink():
        return
    for aside in sorted((root / PRUNING).iterdir()):
        _put_back_one(root, aside)
    remove_empty_folders(root / PRUNING)


def _put_back_one(root: Path, aside: Path) -> None:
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
    for path in reversed(move_order(str(path.relative_to(aside)) for path in paths)):
        move(aside / path, root / path)
    remove_empty_folders(aside)
