"""Tells what the saves are that `resume` has set aside in a folder."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from ckptflow.errors import UsageError
from ckptflow.history.times import last_activity
from ckptflow.model.history import DiskView
from ckptflow.model.saves import Aside, Save
from ckptflow.model.versions import Version
from ckptflow.scan.discovery import discover
from ckptflow.scan.inspection import inspect
from ckptflow.scan.result import RunScan, ScanOptions
from ckptflow.sources.aside import AsIfBack
from ckptflow.sources.base import status_at


def with_saves_aside(
    disk: DiskView, scan: RunScan, rows: Sequence[Version], options: ScanOptions
) -> DiskView:
    """They count like those in sight. One that was cut short does until the job saves again."""
    known, in_sight = {row.id: row for row in rows}, disk.here
    entries = {each.version: each for each in scan.aside if each.version not in in_sight}
    saves = {v: save for v, each in entries.items() if (save := _as_known(scan, each, known))}
    saves |= _scanned(scan, [each for v, each in entries.items() if v not in saves], options)
    newest = max((last_activity(save) for save in scan.saves if save.files), default=0)
    names = {save.name for save in scan.saves if save.files}
    saves = {
        version: save._replace(position=None)
        for version, save in saves.items()
        if not (save.problems and (save.name in names or last_activity(save) < newest))
    }
    # ckptflow dates a pointer file like the save that it names; a person or a trainer does not.
    named = (v for v in saves if entries[v].was_named and scan.pointed_at < last_activity(saves[v]))
    return replace(
        disk,
        saves=[*disk.saves, *saves.items()],
        aside=frozenset(saves),
        named_before=frozenset(named),
    )


def _as_known(scan: RunScan, entry: Aside, known: Mapping[str, Version]) -> Save | None:
    if (row := known.get(entry.version)) is None or not row.save.files or row.slimming:
        return None
    source, files = AsIfBack(scan.root, [entry]), []
    for file in row.save.files:
        found = entry.holds(file.path) and status_at(source, scan.locate(file.path), follow=True)
        if not found or (found.size, found.mtime_ns) != (file.size, file.mtime_ns):
            return None
        files.append(file._replace(token=found.token))
    return row.save._replace(files=tuple(files))


def _scanned(
    scan: RunScan, entries: list[Aside], options: ScanOptions
) -> Iterator[tuple[str, Save]]:
    """Only the folder around a save shows what it is. Those with one name take turns."""
    while entries:
        turn, later, taken = list[Aside](), list[Aside](), set[str]()
        for entry in entries:
            units = {unit for unit, _ in entry.places}
            (turn if taken.isdisjoint(units) else later).append(entry)
            taken |= units
        entries = later
        with suppress(UsageError):
            for run in discover(scan.root, options, AsIfBack(scan.root, turn)):
                for entry in turn if run.origin == scan.root else ():
                    if save := next((s for s in run.saves if _is_in(entry, s)), None):
                        yield entry.version, inspect(run, _without_others(entry, save))


def _is_in(entry: Aside, save: Save) -> bool:
    weights = [file.path for file in save.files if file.role == "weights"]
    return not save.listed and any(map(entry.holds, [save.name, *weights]))


def _without_others(entry: Aside, save: Save) -> Save:
    """A file that the job has written since is no part of it."""
    return save._replace(files=tuple(file for file in save.files if entry.holds(file.path)))
