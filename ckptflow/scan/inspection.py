"""Reads a save's headers and footers to tell whether it is whole, and what it holds."""

import math

from ckptflow.formats.common import numbered
from ckptflow.formats.common.reader import Reader
from ckptflow.formats.containers.any_file import check_file
from ckptflow.formats.table import FORMATS
from ckptflow.model.saves import Problem, Save
from ckptflow.scan.result import RunScan
from ckptflow.text import some


def inspect(run: RunScan, save: Save, *, deep: bool = False) -> Save:
    """The save with all that its files tell. `deep` also reads every byte that has a checksum.

    Damaged and vanishing files become problems; name, series, rank and files never change.
    """
    if save.listed:
        return save
    reader = Reader(run.source, run.root, save, run.saves, deep=deep)
    own = FORMATS[save.format]
    for entry in FORMATS.values():
        if save.is_folder and entry.nests and entry is not own:
            save = entry.inspect(reader, save)
    save = own.inspect(reader, save)
    if save.is_folder and save.world_size:
        reader.report(*numbered.rank_problems(reader.files, save.world_size))
    _check_remaining_files(reader, save)

    return save._replace(
        problems=_merge(save.problems, reader.problems()),
        checkable=save.checkable and not reader.unchecked,
        notes=tuple(dict.fromkeys([*save.notes, *_notes(reader, save)])),
    )


def _check_remaining_files(reader: Reader, save: Save) -> None:
    known = " ".join(problem.message for problem in save.problems)
    for path, file in reader.files.items():
        if path in reader.opened:
            continue
        if file.role == "other":
            # Its content is not ours to judge, but it has to be readable to be archived.
            reader.check_access(path)
        elif path.endswith((".index.json", ".weights.json")):
            numbered.check_shard_index(reader, path, known)
        else:
            check_file(reader, path, strict=save.format != "custom")


def _merge(discovered: tuple[Problem, ...], inspected: list[Problem]) -> tuple[Problem, ...]:
    """A count read from inside may widen what the names showed: the wider report then stands."""
    widened = [files for problem in inspected if (files := _missing_rank_files(problem))]
    kept = [
        problem
        for problem in discovered
        if not (files := _missing_rank_files(problem)) or not any(files < w for w in widened)
    ]
    return tuple(dict.fromkeys([*kept, *inspected]))


def _missing_rank_files(problem: Problem) -> set[str]:
    ranks, _, names = problem.message.partition(": ")
    return set(names.split(", ")) if ranks.startswith("missing rank") else set()


def _notes(reader: Reader, save: Save) -> list[Problem]:
    # The Trainer's notes come from its whole log, so that an old NaN is not repeated.
    if "trainer_state.json" in reader.files:
        return reader.notes
    nonfinite = [f"{key} is {value}" for key, value in save.metrics if not math.isfinite(value)]
    if not nonfinite:
        return reader.notes
    return [*reader.notes, Problem("nonfinite_metric", some(nonfinite))]
