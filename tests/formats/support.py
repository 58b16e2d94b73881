from dataclasses import replace
from pathlib import Path

from ckptflow.scan.discovery import discover
from ckptflow.scan.inspection import inspect
from ckptflow.scan.result import ScanOptions
from tests.formats.builders import LFS_POINTER

DAMAGES = {
    "removed": lambda path: path.unlink(),
    "emptied": lambda path: path.write_bytes(b""),
    "last byte cut": lambda path: path.write_bytes(path.read_bytes()[:-1]),
    "halved": lambda path: path.write_bytes(path.read_bytes()[: path.stat().st_size // 2]),
    "lfs pointer": lambda path: path.write_bytes(LFS_POINTER),
}


def runs_in(source, patterns=(), exclude=()):
    """The runs, without unknown files, and with the paths and lists that tests compare them to."""
    options = ScanOptions(patterns=tuple(patterns), exclude=tuple(map(str, exclude)))
    return [
        replace(
            run,
            root=Path(run.root),
            origin=Path(run.origin),
            checkpoints=list(run.known),
            pointers=list(run.pointers),
        )
        for run in discover(source, options)
        if run.known or not run.checkpoints
    ]


def run_in(source, patterns=()):
    [run] = runs_in(source, patterns)
    return run


def saves_in(source, patterns=(), deep=False):
    """Every save, inspected, by name."""
    runs = runs_in(source, patterns)
    return {save.name: inspect(run, save, deep=deep) for run in runs for save in run.checkpoints}


def kinds(record):
    return {problem.kind for problem in record.problems}


def messages(record):
    return "\n".join(problem.message for problem in record.problems)


def after_damage(root, name, path, damage, patterns=()):
    """The save as it is found while one file is damaged; None if it is no longer found."""
    original = (root / path).read_bytes()
    DAMAGES[damage](root / path)
    try:
        return saves_in(root, patterns).get(name)
    finally:
        (root / path).write_bytes(original)
