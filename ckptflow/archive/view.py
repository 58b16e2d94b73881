"""What the archive says of a run, from the records that its history does not reflect yet."""

from functools import partial
from typing import TypeVar

from msgspec.structs import astuple

from ckptflow.archive.ledger import STATE_FILES, Ledger
from ckptflow.archive.manifest import Manifest
from ckptflow.archive.records import (
    DAMAGED,
    EVENTS,
    EXPIRED,
    FINISHED,
    MANIFESTS,
    PINS,
    ROLLBACKS,
    SNAPSHOTS,
    Kind,
)
from ckptflow.errors import DamagedObjectError
from ckptflow.model.history import ArchiveView, Event, History, Rollback
from ckptflow.model.saves import Problem
from ckptflow.model.versions import Place
from ckptflow.stores.parallel import in_parallel

T = TypeVar("T")


def read_archive(ledger: Ledger, known: History) -> ArchiveView:
    stored = dict.fromkeys(ledger.names(MANIFESTS), "")
    marked = [name for name in ledger.names(DAMAGED) if name in stored or name == STATE_FILES]
    damage = {name: _damage(ledger, name) for name in marked}
    as_stored = {row.id: row for row in known.versions if row.stored}
    as_expired = {row.id for row in known.versions if row.expired_at is not None}
    unread = [name for name in stored if name not in as_stored]
    unread += [n for n in ledger.names(EXPIRED) if n not in stored and n not in as_expired]
    rows, events = [], _new_events(ledger, known)
    for name, manifest in zip(unread, in_parallel(ledger.try_manifest, unread), strict=True):
        if not isinstance(manifest, Manifest):
            if name in stored:
                damage[name] = [Problem(manifest.kind, str(manifest))]
            continue
        events.append(manifest.event())
        if name in stored:
            stored[name] = ledger.data_uri(manifest.version)
            rows.append(manifest.row(stored[name]))
        else:
            expired_at = manifest.expiry.occurred_at if manifest.expiry else manifest.archived_at
            rows.append(manifest.row(None).off_every_disk()._replace(expired_at=expired_at))
            events += [manifest.expiry] if manifest.expiry else []
    # Anew each time, since the archive may have moved.
    stored |= {name: ledger.data_uri(row) for name, row in as_stored.items() if name in stored}
    unreadable = {}

    def newest(kind: Kind[T]) -> T | None:
        try:
            return ledger.newest(kind)
        except DamagedObjectError as error:
            unreadable[kind.folder] = f"{error}. Mend that file or delete it."
            return None

    snapshot, rollback, finished = newest(SNAPSHOTS), newest(ROLLBACKS), newest(FINISHED)
    return ArchiveView(
        stored=stored,
        uncataloged=rows,
        pinned=frozenset(ledger.names(PINS)),
        damage=damage,
        events=tuple(events),
        pointers=tuple(snapshot.pointers.values()) if snapshot else (),
        pointed_at=snapshot.pointed_at if snapshot else 0.0,
        pointed_in=Place(*snapshot.pointed_in) if snapshot else None,
        linked=snapshot.linked if snapshot else (),
        rollback=Rollback(*astuple(rollback)) if rollback else None,
        finished_at=finished.at if finished else None,
        unreadable=unreadable,
    )


def _damage(ledger: Ledger, version_id: str) -> list[Problem]:
    record = ledger.read_or_warn(DAMAGED, version_id)
    unexplained = [("corrupt", f"version {version_id} was found damaged in the archive")]
    return [Problem(*problem) for problem in (record.problems if record else []) or unexplained]


def _new_events(ledger: Ledger, known: History) -> list[Event]:
    seen = {event.id for event in known.events}
    unread = [name for name in ledger.names(EVENTS) if name not in seen]
    records = in_parallel(partial(ledger.read_or_warn, EVENTS), unread)
    return [Event(*astuple(record)) for record in records if record]
