"""Keeps what the archive and the catalog hold of a run from those who could not read the run."""

from collections.abc import Collection
from contextlib import suppress
from functools import reduce
from pathlib import Path

from ckptflow.archive.layout import META, data_prefix, pieces_prefix, run_prefix
from ckptflow.catalog.run_keys import keys_of_run
from ckptflow.errors import ForeignRunError
from ckptflow.log import log
from ckptflow.model.access import OPEN, PRIVATE, Access, narrowest
from ckptflow.model.checkpoints import Checkpoint
from ckptflow.model.versions import Version
from ckptflow.runs.state import RunState
from ckptflow.runs.workspace import Workspace
from ckptflow.scan.result import RunScan
from ckptflow.sources.local import access_at
from ckptflow.sources.uris import is_uri
from ckptflow.stores.permissions import access_of_new_files
from ckptflow.text import some

_GONE = Access(0)


def _of_files(state: RunState, scan: RunScan | None) -> dict[str, Access]:
    """By path, of the saves that this folder gives the run. A restored copy tells nothing."""
    if (scan := scan or (state.run.scan if state.run.folder else None)) is None:
        return {}
    stored = _stored_from(state, scan)
    writer = state.disk.report.writer if state.disk and state.disk.report else None
    copies = {name for name, row in stored.items() if writer and row.writer not in ("", writer)}
    files = _of_saves(state, scan, [save for save in scan.checkpoints if save.name not in copies])
    if _shuts_out(state, scan, files):  # only its owner closes a run
        return _of_saves(
            state, scan, [save for save in scan.checkpoints if save.name not in stored]
        )
    return files


def _stored_from(state: RunState, scan: RunScan) -> dict[str, Version]:
    """By name, the folder's saves that the archive has."""
    rows = [row for row in state.history.versions if row.has_manifest]
    if state.disk:
        in_sight = state.in_sight
        return {row.name: row for row in rows if row.id in in_sight}
    # One of several hosts holds only some of a save's files.
    times = {save.name: {(f.path, f.mtime_ns) for f in save.files} for save in scan.checkpoints}
    return {
        row.name: row
        for row in rows
        if row.name in times
        and any((f.path, f.mtime_ns) in times[row.name] for f in row.checkpoint.files)
    }


def _of_saves(state: RunState, scan: RunScan, saves: list[Checkpoint]) -> dict[str, Access]:
    """A trainer's temporary files are private for no reason, so they do not count."""
    saving = {row.name for row in state.history.versions if row.status == "writing"}
    files = [f for s in saves for f in s.files if f.role != "other" or s.name not in saving]
    if saves or not any(row.has_manifest for row in state.history.versions):
        paths = [file.path for file in (*files, *scan.state_files)] or ["."]
    else:  # a finding may quote TensorFlow's state file
        paths = [*{file.path for file in scan.state_files} & {each.path for each in scan.problems}]
    access_of = access_at(scan.source, scan.root, _GONE)
    return {path: each for path in paths if (each := access_of(scan.locate(path))) is not _GONE}


def _shuts_out(state: RunState, scan: RunScan, files: dict[str, Access]) -> bool:
    return state.ledger.store.permissions.shuts_out(
        state.ledger.prefix, narrowest(files.values()), scan.root
    )


def _refusal(run: str, folder: str) -> str:
    return (
        f"{run} is another user's run, and saves from {folder} would be too private for that user "
        "to read, so they are not archived in it. Give this folder a run of its own with --name, "
        "or let the archive's group read its files."
    )


def objection_to_saving(workspace: Workspace, run: str, folder: str) -> str | None:
    """Why what a job is about to save into this folder could not be archived."""
    if not is_uri(folder) and (archive := workspace.archive).permissions.owner("runs/") is not None:
        prefix = f"{run_prefix(workspace.home_of(run))}{META}/"
        with suppress(OSError):
            if archive.permissions.shuts_out(prefix, access_of_new_files(Path(folder)), folder):
                return _refusal(run, folder)
    return None


def is_a_private_visit(state: RunState) -> bool:
    """Whether the run's owner could not read this folder's pointers and run files."""
    if state.run.folder is None:
        return False
    scan = state.run.scan
    access_of = access_at(scan.source, scan.root, OPEN)
    paths = [".", *(file.path for file in scan.state_files)]
    return _shuts_out(state, scan, {path: access_of(scan.locate(path)) for path in paths})


def access_of_run(state: RunState) -> Access:
    """Its records tell of all its saves, so they are as private as the most private."""
    return _of_records(state, _of_files(state, None))


def _of_records(state: RunState, files: dict[str, Access]) -> Access:
    catalog, key = state.run.workspace.catalog, state.run.tables.key("checkpoints")
    # Rows that this user cannot read are not in the history.
    before = (
        None
        if catalog.permissions.is_closed(key)
        else catalog.permissions.access(key) or state.last_pass.access
    )
    stored = state.ledger.store.permissions.access(state.ledger.prefix)
    all_of = [before or OPEN, stored or OPEN, state.archive.access, *files.values()]
    return Access(limits=narrowest(all_of).limits)


def keep_private(state: RunState, scan: RunScan | None = None) -> Access:
    """Before a run is written. It also closes what was stored when the source was more open.

    Returns the access of the run's records. `scan` is for a state that has no folder of its own.
    """
    files, ledger, run = _of_files(state, scan), state.ledger, state.run
    archive, catalog = run.workspace.archive, run.workspace.catalog
    if files and _shuts_out(state, scan or run.scan, files):
        raise ForeignRunError(_refusal(run.name, (scan or run.scan).root))
    access = _of_records(state, files)
    for key in keys_of_run(catalog, run.name):
        catalog.permissions.restrict(key, access)
    if not files:
        return access
    own, widest = narrowest(files.values()), reduce(Access.__or__, set(files.values()))
    archive.permissions.restrict(ledger.prefix, own, make=True)
    archive.permissions.restrict(pieces_prefix(ledger.prefix), own)
    for kind in ("_data", "_files", "_state"):
        archive.permissions.restrict(f"{run_prefix(ledger.home)}{kind}/", widest)
    here = state.here
    for row in (each for each in state.history.versions if each.stored and each.id in here):
        for file in row.checkpoint.files:
            if (of_file := files.get(file.path, widest)).limits != widest.limits:
                archive.permissions.restrict(
                    data_prefix(ledger.home, row.name, row.id) + file.path, of_file
                )
    return access


def keep_owner(state: RunState) -> None:
    """After root has written a run's catalog files, which lie among those of all runs."""
    if owner := state.ledger.store.permissions.owner(state.ledger.prefix):
        for key in keys_of_run(state.run.workspace.catalog, state.run.name):
            state.run.workspace.catalog.permissions.set_owner(key, owner)


def say_withheld(run: str, scan: RunScan, stored: Collection[str]) -> None:
    """Of the saves with these names, which were just stored."""
    if not (stored and scan.withheld):
        return
    others = tuple(f"{save.name}/" for save in scan.checkpoints if save.name not in stored)
    if paths := [file.path for file in scan.withheld if not file.path.startswith(others)]:
        log.warning(
            f"{run}: {some(paths, 10)} may be secret, and stayed out of the archive. "
            "To archive such a file, give its name to --include."
        )


def access_of_the_lost(state: RunState) -> Access:
    """For a file that is sent from a copy, since the trainer has deleted it."""
    return state.ledger.store.permissions.access(state.ledger.prefix) or PRIVATE
