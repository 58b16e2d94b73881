"""Reads a save's headers and footers to tell whether it is whole, and what it holds."""

import math

from ckptflow.formats import guessed
from ckptflow.formats.common import hints, numbered
from ckptflow.formats.common.reader import Reader
from ckptflow.formats.containers.any_file import check_file
from ckptflow.formats.containers.empty_model import empty_model
from ckptflow.formats.sharing import as_one_hosts_share
from ckptflow.formats.table import FORMATS, nested_in
from ckptflow.model.checkpoints import Checkpoint, FileEntry, Problem
from ckptflow.scan.result import RunScan
from ckptflow.text import some


def inspect(run: RunScan, save: Checkpoint, *, deep: bool = False) -> Checkpoint:
    """The save with all that its files tell. `deep` also reads every byte that has a checksum.

    Damaged and vanishing files become problems; name, series, rank and files never change.
    """
    if save.listed or save.is_unknown:
        return save
    if outer := save.outer_files:
        return _inspect_with(run, save, outer, deep=deep)
    reader = Reader(run.source, run.root, save, run.checkpoints, deep=deep)
    own = FORMATS[save.format]
    for entry in nested_in(own) if save.is_folder else ():
        save = entry.inspect(reader, save)
    save = own.inspect(reader, save)
    if save.is_folder and save.world_size:
        reader.report(*numbered.rank_problems(reader.files, save.world_size))
    _check_remaining_files(reader, save)
    reader.report(*empty_model(reader))

    save = save._replace(
        format=guessed.NAME if reader.foreign else save.format,
        problems=_merge(save, reader),
        checkable=save.checkable and not reader.unchecked,
        notes=tuple(dict.fromkeys([*save.notes, *_notes(reader, save)])),
    )
    return save if run.only and save.rank is not None else as_one_hosts_share(save, run.checkpoints)


def looked_at_again(run: RunScan, save: Checkpoint) -> Checkpoint:
    """For a save whose files are as they were when it was inspected."""
    correct = not save.is_unknown and FORMATS[save.format].look_again
    return correct(Reader(run.source, run.root, save, (), deep=False), save) if correct else save


def _inspect_with(
    run: RunScan, save: Checkpoint, outer: tuple[FileEntry, ...], *, deep: bool
) -> Checkpoint:
    """A folder, and the training state that lies beside it."""
    inner = tuple(file for file in save.files if file not in outer)
    found = inspect(run, save._replace(files=inner, is_folder=True), deep=deep)
    reader = Reader(run.source, run.root, save._replace(files=outer), (), deep=deep)
    _check_remaining_files(reader, save)
    return found._replace(
        files=save.files,
        is_folder=False,
        problems=tuple(dict.fromkeys([*found.problems, *reader.problems()])),
        checkable=found.checkable and not reader.unchecked,
    )


def _check_remaining_files(reader: Reader, save: Checkpoint) -> None:
    for path, file in reader.files.items():
        if path in reader.opened:
            continue
        if file.role == "other":
            # Its content is not ours to judge, but it has to be readable to be archived.
            reader.check_access(path)
        elif path.endswith((".index.json", ".weights.json")):
            numbered.check_shard_index(reader, path)
        elif file.role == "state" and hints.is_container(path):  # such as a replay buffer
            check_file(reader, path, strict=False)
        else:
            check_file(reader, path, strict=FORMATS[save.format].known_content)


def _merge(save: Checkpoint, reader: Reader) -> tuple[Problem, ...]:
    """A count read from inside may widen a gap that the names showed. Its report then stands."""
    gaps = (p for p in save.problems if p.message.startswith("missing rank"))
    said = " ".join(problem.message for problem in reader.reported)
    covered = {p for p in gaps if p.message.partition(": ")[2].partition(",")[0] in said}
    return tuple(
        dict.fromkeys([*(p for p in save.problems if p not in covered), *reader.problems()])
    )


def _notes(reader: Reader, save: Checkpoint) -> list[Problem]:
    # Notes that come from a whole log do not repeat an old NaN, as its metrics would.
    has_log = any(entry.metrics_log in reader.files for entry in FORMATS.values())
    nonfinite = [f"{key} is {value}" for key, value in save.metrics if not math.isfinite(value)]
    if has_log or not nonfinite:
        return reader.notes
    return [*reader.notes, Problem("nonfinite_metric", some(nonfinite))]
