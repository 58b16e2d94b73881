"""Keeps what the archive and the catalog hold of a run from those who could not read the run."""

from functools import reduce

from ckptflow.archive.layout import data_prefix, pieces_prefix, run_prefix
from ckptflow.catalog.run_keys import keys_of_run
from ckptflow.model.access import OPEN, PRIVATE, Access, narrowest
from ckptflow.runs.state import RunState
from ckptflow.scan.result import RunScan
from ckptflow.sources.local import access_at

_GONE = Access(0)


def _of_files(state: RunState, scan: RunScan | None) -> dict[str, Access]:
    """By path. A trainer's temporary files are private for no reason, so they do not count."""
    if (scan := scan or (state.run.scan if state.run.folder else None)) is None:
        return {}
    saving = {row.name for row in state.history.versions if row.status == "writing"}
    files = [f for s in scan.saves for f in s.files if f.role != "other" or s.name not in saving]
    access_of = access_at(scan.source, scan.root, _GONE)
    paths = [file.path for file in (*files, *scan.state_files)] or ["."]
    return {path: each for path in paths if (each := access_of(scan.locate(path))) is not _GONE}


def access_of_run(state: RunState) -> Access:
    """Its records tell of all its saves, so they are as private as the most private."""
    return _of_records(state, _of_files(state, None))


def _of_records(state: RunState, files: dict[str, Access]) -> Access:
    run = state.run
    before = run.workspace.catalog.access(run.tables.key("checkpoints")) or state.last_pass.access
    return Access(limits=narrowest([before or OPEN, state.archive.access, *files.values()]).limits)


def keep_private(state: RunState, scan: RunScan | None = None) -> Access:
    """Before a run is written. It also closes what was stored when the source was more open.

    Returns the access of the run's records. `scan` is for a state that has no folder of its own.
    """
    files, ledger, run = _of_files(state, scan), state.ledger, state.run
    archive, catalog = run.workspace.archive, run.workspace.catalog
    access = _of_records(state, files)
    for key in keys_of_run(run.name):
        catalog.restrict(key, access)
    if not files:
        return access
    own, widest = narrowest(files.values()), reduce(Access.__or__, set(files.values()))
    archive.restrict(ledger.prefix, own, make=True)
    archive.restrict(pieces_prefix(ledger.prefix), own)
    for kind in ("_data", "_files", "_state"):
        archive.restrict(f"{run_prefix(ledger.home)}{kind}/", widest)
    here = state.here
    for row in (each for each in state.history.versions if each.stored and each.id in here):
        for file in row.save.files:
            if (of_file := files.get(file.path, widest)).limits != widest.limits:
                archive.restrict(data_prefix(ledger.home, row.name, row.id) + file.path, of_file)
    return access


def access_of_the_lost(state: RunState) -> Access:
    """For a file that is sent from a copy, since the trainer has deleted it."""
    return state.ledger.store.access(state.ledger.prefix) or PRIVATE
