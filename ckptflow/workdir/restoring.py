"""Puts downloaded versions into a run folder, where each appears only when it is whole."""

import os
import shutil
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from ckptflow.archive.manifest import Manifest
from ckptflow.errors import CkptflowError
from ckptflow.formats.rules import move_order
from ckptflow.log import log
from ckptflow.model.access import PRIVATE
from ckptflow.model.checkpoints import FINAL_MODEL, Checkpoint, FileEntry
from ckptflow.model.versions import Version
from ckptflow.scan.own_copies import COPY_DELAY_NS
from ckptflow.sources.locations import LOCAL
from ckptflow.stores import permissions
from ckptflow.stores.disk import sync_folder
from ckptflow.transfer.hashing import matches
from ckptflow.transfer.objects import Download, StoredObject
from ckptflow.workdir.incoming import IncomingFile
from ckptflow.workdir.moving import free_place, move, remove_empty_folders, require_within, units
from ckptflow.workdir.names import DISPLACED, RESTORING
from ckptflow.workdir.pointers import keep_recognisable
from ckptflow.workdir.writers import Stamps, require_untouched, stamps_of

# What to do with other content under the same name.
Conflict = Literal["refuse", "replace", "set aside"]


@dataclass(frozen=True, slots=True)
class Placement:
    """What a folder lacks of one version."""

    version: Version
    checkpoint: Checkpoint  # with the files that are wanted
    missing: list[tuple[FileEntry, StoredObject]]
    different: list[str]  # paths that hold other content
    root: Path
    staging: Path
    seen: Stamps  # what lay under its name before it was compared

    @property
    def downloads(self) -> list[Download]:
        return [
            Download(
                each,
                IncomingFile(
                    self.staging / file.path, each.access or PRIVATE, self.root / file.path
                ),
            )
            for file, each in self.missing
        ]


def survey(root: Path, manifest: Manifest, files: Sequence[FileEntry]) -> Placement:
    row, paths = manifest.version, {file.path for file in files}
    wanted = [(file, stored) for file, stored in manifest.files if file.path in paths]
    save = row.checkpoint._replace(files=tuple(files))
    seen = stamps_of(root, units(save))
    missing, different = [], []
    for file, stored in wanted:
        path = f"{root}/{file.path}"
        if not os.path.lexists(path):
            missing.append((file, stored))
        elif not (os.path.isfile(path) and matches(LOCAL, path, stored.content)):
            different.append(file.path)
    if save.is_folder and os.path.lexists(root / save.name) and not (root / save.name).is_dir():
        different.append(save.name)
    is_link = _is_linked_folder(root, save)
    if is_link and missing and not different:  # nothing is filled in through a link
        different.append(save.name)
    if missing or different:
        for path in {os.path.dirname(file.path): file.path for file in files}.values():
            require_within(root, save.name if is_link else path)
            require_within(root, f"{RESTORING}/{row.id}/{path}")
    staging = root / RESTORING / row.id
    return Placement(row, save, wanted if different else missing, different, root, staging, seen)


def _is_linked_folder(root: Path, save: Checkpoint) -> bool:
    """A link to an empty folder is no save to set aside: somebody wants the data to go there."""
    path = root / save.name
    if not (save.is_folder and path.is_symlink()):
        return False
    if path.is_dir() and not any(path.iterdir()):
        raise CkptflowError(
            f"{path} is a link to the empty folder {path.resolve()}, and nothing is written "
            f"through a link or outside {root}. Remove the link, or restore to where it leads."
        )
    return True


def clear_staging(root: Path, finished: Iterable[Placement]) -> None:
    """A killed restore may have left files of versions that are in by now."""
    for placement in finished:
        shutil.rmtree(placement.staging, ignore_errors=True)
    remove_empty_folders(root / RESTORING)


def clear_strays(placement: Placement) -> None:
    """A killed restore may have left other files of this version than are wanted now."""
    wanted = {f"{placement.staging}/{file.path}" for file, _ in placement.missing}
    for parent, _, names in os.walk(placement.staging):
        for path in (f"{parent}/{name}" for name in names):
            if path not in wanted or os.path.islink(path):
                os.unlink(path)


def copy_save(root: Path, name: str, to: str) -> None:
    """Dated so that scans know it for a copy."""
    staged = root / RESTORING / "copy"
    require_within(root, f"{RESTORING}/copy/{to}")
    require_within(root, to)
    shutil.rmtree(staged, ignore_errors=True)
    try:
        staged.parent.mkdir(exist_ok=True)
        permissions.make_folders((staged / to).parent, PRIVATE)
        (shutil.copytree if (root / name).is_dir() else shutil.copy2)(root / name, staged / to)
        access_of = permissions.access_reader(str(root))
        for path in [staged / to, *(staged / to).rglob("*")]:  # they are in this user's group
            permissions.restrict(
                path, access_of(root / name / path.relative_to(staged / to)), regroup=True
            )
        for path in (each for each in staged.rglob("*") if each.is_file()):
            os.utime(path, ns=(path.stat().st_mtime_ns + COPY_DELAY_NS,) * 2)
            IncomingFile(path).sync()
        move(staged / to, root / to)
    finally:
        shutil.rmtree(staged, ignore_errors=True)
        remove_empty_folders(root / RESTORING)


def remove_copy(root: Path, name: str) -> None:
    """In one step, since half a copy would pass for a broken save."""
    staged = root / RESTORING / "copy"
    require_within(root, f"{RESTORING}/copy/{name}")
    shutil.rmtree(staged, ignore_errors=True)
    move(root / name, staged / name)
    shutil.rmtree(staged)
    remove_empty_folders(root / RESTORING)


def move_in(placement: Placement, root: Path, conflict: Conflict) -> None:
    save, staging = placement.checkpoint, placement.staging
    for file, _ in placement.missing:
        os.utime(f"{staging}/{file.path}", ns=(file.mtime_ns, file.mtime_ns))
    require_untouched(root, units(save), placement.seen)
    displaced = free_place(root, placement.version.id)
    if placement.different:
        require_within(root, f"{DISPLACED}/{displaced.name}")
        for unit in units(save):
            if os.path.lexists(root / unit):
                move(root / unit, displaced / unit)
    is_folder = save.is_folder and save.name != FINAL_MODEL
    moved = units(save)
    if (is_folder or save.outer_files) and os.path.lexists(root / save.name):
        moved = move_order([file.path for file in save.files], save)  # only some are missing
    for unit in reversed(moved):
        if os.path.lexists(staging / unit):
            move(staging / unit, root / unit)
    keep_recognisable(root, placement.checkpoint)
    if is_folder:  # trainers rotate by the folder's mtime
        newest = max(file.mtime_ns for file in save.files)
        os.utime(root / save.name, ns=(newest, newest))
    for parent in {(root / unit).parent for unit in moved}:
        sync_folder(parent)
    if placement.different and conflict == "replace":
        shutil.rmtree(displaced)
        remove_empty_folders(root / DISPLACED)
    elif placement.different:
        name = placement.different[0] if save.is_unknown else save.name
        log.warning(f"{root / name} held other content, which is now in {displaced}")
