"""Tells what the saves are that `resume` has set aside in a folder."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

from ckptflow.errors import UsageError
from ckptflow.lineage.times import last_activity
from ckptflow.model.checkpoints import Aside, AsideKind, Checkpoint, Problem
from ckptflow.model.versions import Version
from ckptflow.runs.search import scan_options
from ckptflow.scan.discovery import discover
from ckptflow.scan.inspection import inspect
from ckptflow.scan.result import RunScan
from ckptflow.settings import Settings
from ckptflow.sources.aside import AsIfBack
from ckptflow.sources.base import status_at
from ckptflow.sources.locations import LOCAL


def saves_set_aside(
    scan: RunScan, rows: Sequence[Version], settings: Settings
) -> dict[str, Checkpoint]:
    """By version. They count like those in sight; one that is cut short, until the job saves."""
    known = {row.id: row for row in rows}
    redone = {row.id for row in rows if row.status == "complete"}
    cut = [each for each in scan.aside if each.kind == "cut" and each.version not in redone]
    cut = [each for each in cut if not _is_left_behind(scan, each)]
    entries = {each.version: each for each in [*cut, *scan.whole_aside()]}
    saves = {v: save for v, each in entries.items() if (save := _as_archived(scan, each, known))}
    saves |= _scanned(scan, [each for v, each in entries.items() if v not in saves], settings)
    return {version: save._replace(position=None) for version, save in saves.items()}


def named_before(scan: RunScan, aside: Mapping[str, Checkpoint]) -> frozenset[str]:
    """ckptflow dates a pointer file like the save that it names; a person or a trainer does not."""
    named = (each.version for each in scan.aside if each.kind == "named" and each.version in aside)
    return frozenset(each for each in named if scan.pointed_at < last_activity(aside[each]))


def kind_for(scan: RunScan, row: Version) -> AsideKind:
    """A part that only the saves around it miss is no lasting flaw: the next may lack it too."""
    if problems := row.checkpoint.problems:
        as_scanned = (save for save in scan.checkpoints if save.name == row.name)
        is_own = any(inspect(scan, save).problems for save in as_scanned)
        if is_own or any(problem.kind != "missing_file" for problem in problems):
            return "cut"
    return "named" if any(target == row.name for _, target in scan.pointers) else "kept"


def _is_left_behind(scan: RunScan, entry: Aside) -> bool:
    found = (status_at(scan.source, scan.locate(path)) for _, path in entry.places)
    written_ns = max((status.mtime_ns for status in found if status), default=0)
    files = (file for save in scan.checkpoints for file in save.files)
    return any(entry.holds(file.path) or file.mtime_ns > written_ns for file in files)


def _as_archived(scan: RunScan, entry: Aside, known: Mapping[str, Version]) -> Checkpoint | None:
    if (row := known.get(entry.version)) is None or not row.has_manifest or row.slimming:
        return None
    source, files = AsIfBack(scan.root, [entry]), []
    for file in row.checkpoint.files:
        found = entry.holds(file.path) and status_at(source, scan.locate(file.path), follow=True)
        if not found or (found.size, found.mtime_ns) != (file.size, file.mtime_ns):
            return None
        files.append(file._replace(token=found.token))
    return row.checkpoint._replace(files=tuple(files))


def _scanned(
    scan: RunScan, entries: list[Aside], settings: Settings
) -> Iterator[tuple[str, Checkpoint]]:
    """Only the folder around a save shows what it is. Those with one name take turns."""
    options = scan_options(settings, nearest=True)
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
                    if save := next((s for s in run.checkpoints if _is_in(entry, s)), None):
                        yield entry.version, _as_judged(run, entry, save)


def _is_in(entry: Aside, save: Checkpoint) -> bool:
    weights = [file.path for file in save.files if file.role == "weights"]
    return not save.listed and any(map(entry.holds, [save.name, *weights]))


def _as_judged(run: RunScan, entry: Aside, save: Checkpoint) -> Checkpoint:
    """A file that the job has written since is no part of it."""
    save = inspect(run, save._replace(files=tuple(f for f in save.files if entry.holds(f.path))))
    if entry.kind == "cut" and not (save.problems or _was_touched(run, entry)):
        # Only the saves around it showed that, as when new weights lay beside an old state.
        cause = f"{save.name} was not whole when it was set aside, as {entry.places[0][1]}"
        return save._replace(problems=(Problem("truncated", cause),))
    return save


def _was_touched(scan: RunScan, entry: Aside) -> bool:
    """Since it was moved. That is how a person vouches for a save that only looks cut short."""
    for _, path in entry.places:
        location = f"{scan.root}/{path}"
        with suppress(OSError):
            own = LOCAL.stat(location)
            names = LOCAL.list(location) if own.kind == "folder" else []
            inner = [LOCAL.stat(f"{location}/{name}") for name, kind in names if kind == "file"]
            moved_ns = own.token[0]
            if any(f.mtime_ns == f.token[0] >= moved_ns for f in inner or [own]):
                return True
    return False
