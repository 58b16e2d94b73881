"""Removes the records of a run that nothing needs any more.

A superseded record of a numbered kind is never read, so it may outlast its files. They go
first: a record that a kill leaves then leads the next turn to what is left of them.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

from ckptflow.archive import run_files, snapshots
from ckptflow.archive.ledger import STATE_FILES, Ledger
from ckptflow.archive.records import (
    DAMAGED,
    EVENTS,
    EXPIRED,
    FINISHED,
    MANIFESTS,
    MARKS,
    SNAPSHOTS,
    VALUES,
    Kind,
)
from ckptflow.archive.run_files import OUTER_FILES, OWN_FILES
from ckptflow.errors import DamagedObjectError
from ckptflow.model.history import History
from ckptflow.model.versions import Version
from ckptflow.stores.base import Lock
from ckptflow.stores.parallel import in_parallel

NEWEST_KEPT = 4  # of each numbered kind: a damaged one can be deleted, and a slow reader ends well
EVENTS_KEPT = 20
AT_ONCE = 8  # fewer are not worth the requests
_FOLDERS_KEPT = 32
_ABANDONED = 2 * 86400.0  # seconds after which no writer will name a file that it has stored
_RUN_FILES = (OWN_FILES, OUTER_FILES)
_OF_A_FOLDER: tuple[Kind[Any], ...] = (SNAPSHOTS, *_RUN_FILES)
_OF_A_VERSION: tuple[Kind[Any], ...] = (VALUES, MARKS, DAMAGED)
Clutter = dict[Kind[Any], set[str]]


def clutter_in(
    ledger: Ledger, versions: Sequence[Version], cataloged: History | None = None
) -> Clutter:
    """Without the history that the catalog holds, only what needs no catalog to be superfluous."""
    names: Clutter = {FINISHED: _superseded(ledger.names(FINISHED), lambda _: "")}
    for kind in _OF_A_FOLDER:
        # A folder whose newest is gone would store it again, as if it were news.
        names[kind] = _superseded(ledger.names(kind), run_files.folder_of)
    stored = sorted((v for v in versions if v.stored), key=lambda v: -(v.rank or 0))
    attempts = {(v.job, v.checkpoint.family or v.series, v.attempt): v for v in stored}
    for save in (None, *attempts.values()):
        if any(names[kind] for kind in _RUN_FILES):
            for kind, name in run_files.in_force(ledger, save, versions):
                names[kind].discard(name)
    if cataloged:
        names[EVENTS] = _old_events(ledger, cataloged)
    if cataloged and not ledger.has_claims:  # no expiry is under way
        gone = {row.id for row in cataloged.versions if row.expired_at is not None}
        gone = {v for v in gone if ledger.has(EXPIRED, v) and not ledger.has(MANIFESTS, v)}
        gone -= ledger.held  # a sweep may yet bring those back
        names |= {kind: gone.intersection(ledger.names(kind)) for kind in _OF_A_VERSION}
    return names if sum(map(len, names.values())) >= AT_ONCE else {}


def _superseded(names: list[str], group_of: Callable[[str], str]) -> set[str]:
    newest_of_each = sorted({group_of(name): name for name in names}.values())
    kept = {*names[-NEWEST_KEPT:], *newest_of_each[-_FOLDERS_KEPT:]}
    return {name for name in names if name[:8].isdecimal()} - kept


def _old_events(ledger: Ledger, cataloged: History) -> set[str]:
    events = [event for event in cataloged.events if ledger.has(EVENTS, event.id)]
    stored = {row.id: row for row in cataloged.versions if row.stored}
    last = {
        (event.version, event.action): event
        for event in events
        if (row := stored.get(event.version or "")) and (event.action != "pruned" or row.is_latest)
    }
    return {event.id for event in events[:-EVENTS_KEPT]} - {event.id for event in last.values()}


def remove_clutter(ledger: Ledger, names: Clutter, lock: Lock) -> None:
    """The ledger was listed under this lock, which those who add snapshots or run files hold."""
    keys = _snapshot_files(ledger, names[SNAPSHOTS])
    try:
        keys += _run_files(ledger, names)
    except DamagedObjectError:  # nobody knows which files it names
        names = names | {kind: set() for kind in _RUN_FILES}
    lock.check()
    if keys:
        ledger.store.delete(keys)
        _notice_a_late_writer(ledger)
    ledger.remove_all(names)


def _snapshot_files(ledger: Ledger, old: set[str]) -> list[str]:
    if not old:
        return []
    prefix = snapshots.files_prefix(ledger)
    dropped = {name.rpartition("-")[2] for name in old}
    kept = {name.rpartition("-")[2] for name in ledger.names(SNAPSHOTS) if name not in old}
    digests = {key: key.removeprefix(prefix).partition("/")[0] for key in ledger.store.list(prefix)}
    unused = [key for key, digest in digests.items() if digest not in kept]
    return _free(ledger, unused, {key for key in unused if digests[key] in dropped})


def _run_files(ledger: Ledger, old: Clutter) -> list[str]:
    if not any(old[kind] for kind in _RUN_FILES):
        return []
    kept: set[str] = set()
    dropped: set[str] = set()

    def note(kind: Kind[run_files.RunFilesRecord], name: str) -> None:
        is_old = name in old[kind]
        record = (ledger.read_or_warn if is_old else ledger.read)(kind, name)
        keys = [run_files.key_of(ledger, file) for file in record.files] if record else []
        (dropped if is_old else kept).update(keys)

    in_parallel(lambda each: note(*each), [(k, n) for k in _RUN_FILES for n in ledger.names(k)])
    return _free(ledger, ledger.store.list(run_files.files_prefix(ledger)).keys() - kept, dropped)


def _free(ledger: Ledger, unused: Iterable[str], dropped: Collection[str]) -> list[str]:
    """A file that no record has named yet may be about to get one."""
    return [key for key in unused if key in dropped or ledger.store.age(key) > _ABANDONED]


def _notice_a_late_writer(ledger: Ledger) -> None:
    """If the lock was lost, a new record may name a file that has just gone. A pass mends that."""
    before = ledger.digest
    ledger.list_again()
    if ledger.digest != before:
        try:
            if snapshot := ledger.newest(SNAPSHOTS):
                snapshots.fetch_state_files(ledger, snapshot)
            run_files.check_run_files(ledger)
        except DamagedObjectError as error:
            ledger.mark_damaged(STATE_FILES, [error])
