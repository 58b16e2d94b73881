"""Downloads versions into a run folder, where each appears only when it is whole."""

import os
import shutil
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from ckptflow.archive.manifest import Manifest
from ckptflow.errors import CkptflowError
from ckptflow.lifecycle import aside
from ckptflow.lifecycle.run_work import RunWork
from ckptflow.lifecycle.workspace import log
from ckptflow.model.history import Version
from ckptflow.model.saves import FINAL_MODEL, FileEntry, Save
from ckptflow.text import some
from ckptflow.transfer.blobs import Download, Stored
from ckptflow.transfer.download import download
from ckptflow.transfer.hashing import matches

# What to do with other content under the same name.
Conflict = Literal["refuse", "replace", "set aside"]
_TRAINING_STATE = ("optimizer", "scheduler", "rng")
_ONE_PIECE = ("dcp", "orbax", "tensorflow")  # one index covers weights and optimizer


@dataclass(slots=True)
class _Placement:
    row: Version
    save: Save
    missing: list[tuple[FileEntry, Stored]]
    different: list[str]
    staging: Path


def require_within(root: Path, path: str) -> None:
    """No link on the way may lead a write out of the target."""
    parent = os.path.realpath((root / path).parent)
    if not Path(parent).is_relative_to(root):
        raise CkptflowError(f"{root / path} would be written to {parent}, outside {root}.")


def _wanted(manifest: Manifest, weights_only: bool) -> list[tuple[FileEntry, Stored]]:
    objects, save = manifest.objects, manifest.version.save
    weights = [file.path for file, _ in objects if file.role == "weights"]
    if not weights_only or not weights or save.format in _ONE_PIECE:
        return objects
    in_tag = [path for path in weights if path.endswith("model_states.pt")]
    if (
        save.format == "huggingface" and in_tag and len(in_tag) < len(weights)
    ):  # the Trainer has written the model out as well
        tags = (
            f"{os.path.dirname(in_tag[0])}/",
            os.path.join(save.name, "latest").removeprefix("./"),
        )
        objects = [(file, stored) for file, stored in objects if not file.path.startswith(tags)]
    elif any("zero_pp_rank" in path for path in in_tag):
        return objects  # ZeRO-3 keeps the parameters in its optimizer files
    return [(file, stored) for file, stored in objects if file.role not in _TRAINING_STATE]


def _survey(run: RunWork, row: Version, root: Path, weights_only: bool) -> _Placement:
    manifest = run.ledger.manifest(row.id)
    wanted = _wanted(manifest, weights_only)
    save = manifest.version.save._replace(files=tuple(file for file, _ in wanted))
    staging = root / aside.RESTORING / row.id
    missing, different = [], []
    for path in {os.path.dirname(file.path): file.path for file, _ in wanted}.values():
        require_within(root, path)
        require_within(root, f"{aside.RESTORING}/{row.id}/{path}")
    for file, stored in wanted:
        path = f"{root}/{file.path}"
        if not os.path.lexists(path):
            missing.append((file, stored))
        elif not (os.path.isfile(path) and matches(Path(path), stored.blob)):
            different.append(file.path)
    if save.is_folder and os.path.lexists(root / save.name) and not (root / save.name).is_dir():
        different.append(save.name)
    return _Placement(row, save, wanted if different else missing, different, staging)


def place(
    run: RunWork, rows: list[Version], root: Path, conflict: Conflict, *, weights_only: bool = False
) -> list[Version]:
    """Returns those that were not there yet. `root` is a real path, and its folder is locked."""
    placements = [_survey(run, row, root, weights_only) for row in rows]
    if conflict == "refuse" and (paths := [path for p in placements for path in p.different]):
        raise CkptflowError(
            f"{root} already holds other content as {some(paths, 4)}. Nothing was changed. "
            "Choose another folder, or replace it with --force."
        )
    placements = [placement for placement in placements if placement.missing]
    for placement in placements:
        _clear_strays(placement)
    batches = [
        [Download(stored, placement.staging / file.path) for file, stored in placement.missing]
        for placement in placements
    ]
    total = sum(job.source.blob.size for batch in batches for job in batch)
    errors, placed = [], []
    with (
        run.workspace.meter(f"restore {run.name}", total) as progress,
        closing(download(run.ledger.store, batches, run.workspace.transfer, progress)) as results,
    ):
        for index, error in results:
            if error:
                errors.append(error)
            else:
                _move_in(placements[index], root, conflict)
                placed.append(placements[index].row)
    for row in rows if not errors else ():  # what a killed restore left of those that are in
        shutil.rmtree(root / aside.RESTORING / row.id, ignore_errors=True)
    aside.remove_empty_folders(root / aside.RESTORING)
    if errors:
        raise errors[0]
    return placed


def _clear_strays(placement: _Placement) -> None:
    """A killed restore may have left other files of this version than are wanted now."""
    wanted = {f"{placement.staging}/{file.path}" for file, _ in placement.missing}
    for parent, _, names in os.walk(placement.staging):
        for path in (f"{parent}/{name}" for name in names):
            if path not in wanted or os.path.islink(path):
                os.unlink(path)


def _move_in(placement: _Placement, root: Path, conflict: Conflict) -> None:
    save, staging = placement.save, placement.staging
    for file, _ in placement.missing:
        os.utime(f"{staging}/{file.path}", ns=(file.mtime_ns, file.mtime_ns))
    displaced = aside.free_place(root, placement.row.id)
    if placement.different:
        require_within(root, f"{aside.DISPLACED}/{displaced.name}")
        for unit in aside.units(save):
            if os.path.lexists(root / unit):
                aside.move(root / unit, displaced / unit)
    is_folder = save.is_folder and save.name != FINAL_MODEL
    if is_folder and os.path.lexists(root / save.name):
        save = save._replace(is_folder=False)  # only some files are missing
    for unit in reversed(aside.units(save)):
        if os.path.lexists(staging / unit):
            aside.move(staging / unit, root / unit)
    if is_folder:  # trainers rotate by the folder's mtime
        newest = max(file.mtime_ns for file in save.files)
        os.utime(root / save.name, ns=(newest, newest))
    for parent in {(root / unit).parent for unit in aside.units(save)}:
        aside.sync_folder(parent)
    if placement.different and conflict == "replace":
        shutil.rmtree(displaced)
        aside.remove_empty_folders(root / aside.DISPLACED)
    elif placement.different:
        log.warning(f"{root / save.name} held other content, which is now in {displaced}")
