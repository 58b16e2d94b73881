"""What the archive says of a run, from the records that its history does not reflect yet."""

import zlib
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import TypeVar

from msgspec import msgpack
from msgspec.structs import astuple

from ckptflow.archive.holds import read_forks
from ckptflow.archive.labels import read_namings, read_scores
from ckptflow.archive.ledger import STATE_FILES, Ledger
from ckptflow.archive.manifest import Manifest
from ckptflow.archive.records import (
    DAMAGED,
    EVENTS,
    EXPIRED,
    FINISHED,
    FOLDERS,
    MANIFESTS,
    ORIGINS,
    PINS,
    RULINGS,
    SLIMMED,
    SNAPSHOTS,
    VALUES,
    FolderRecord,
    Kind,
    RulingRecord,
)
from ckptflow.archive.sharing import read_inherited
from ckptflow.archive.starts import read_starts
from ckptflow.errors import DamagedObjectError
from ckptflow.model import shelved
from ckptflow.model.access import OPEN, Access
from ckptflow.model.checkpoints import FileEntry, Problem
from ckptflow.model.health import LateValues, Ruling
from ckptflow.model.history import ArchiveView, Event, FolderReport, History, Sighting
from ckptflow.model.versions import Place, Version
from ckptflow.stores.parallel import in_parallel
from ckptflow.stores.spilling import set_aside

T = TypeVar("T")
_BYTES_A_FILE = 250  # in a manifest, roughly
_Lists = tuple[tuple[FileEntry, ...], tuple[str, ...]]  # a version's files, and their digests


def read_archive(ledger: Ledger, known: History) -> ArchiveView:
    stored = dict.fromkeys(ledger.names(MANIFESTS), "")
    marked = [name for name in ledger.names(DAMAGED) if name in stored or name == STATE_FILES]
    damage = {name: _damage(ledger, name) for name in marked}
    rows = [v for v in known.versions if v.stored and bool(v.slimming) == ledger.has(SLIMMED, v.id)]
    as_stored = {row.id: row for row in rows}
    as_expired = {row.id for row in known.versions if row.expired_at is not None}
    unread = [name for name in stored if name not in as_stored]
    unread += [n for n in ledger.names(EXPIRED) if n not in stored and n not in as_expired]
    rows, events, access = [], _new_events(ledger, known), OPEN
    size = sum(ledger.size_of(MANIFESTS, n) or ledger.size_of(EXPIRED, n) for n in unread)
    read_row = partial(_read_row, ledger, size > shelved.MANY_FILES * _BYTES_A_FILE)
    for name, found in zip(unread, in_parallel(read_row, unread), strict=True):
        if isinstance(found, DamagedObjectError):
            if name in stored:
                damage[name] = [Problem(found.kind, str(found))]
            continue
        row, own_events, own_access = found
        access &= own_access
        rows.append(row)
        events += own_events
        if row.archive_uri:
            stored[name] = row.archive_uri
    # Anew each time, since the archive may have moved.
    stored |= {name: ledger.data_uri(row) for name, row in as_stored.items() if name in stored}
    unreadable = {}

    def attempt(what: str, action: Callable[[], T]) -> T | None:
        try:
            return action()
        except DamagedObjectError as error:
            unreadable[what] = f"{error}. Mend that file or delete it."
            return None

    def read(kind: Kind[T], names: Sequence[str]) -> T | None:
        """The last of them."""
        return attempt(kind.folder, lambda: ledger.read(kind, names[-1])) if names else None

    snapshot = read(SNAPSHOTS, ledger.names(SNAPSHOTS))
    finished = read(FINISHED, ledger.names(FINISHED))
    starts = attempt("starts", lambda: read_starts(ledger, known.starts)) or []
    writers = ledger.names(FOLDERS)
    reports = zip(writers, in_parallel(lambda name: read(FOLDERS, [name]), writers), strict=True)
    rulings = in_parallel(lambda name: read(RULINGS, [name]), ledger.names(RULINGS))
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
        starts=starts,
        folders=[_report(writer, record) for writer, record in reports if record],
        values=_late_values(ledger, [*known.versions, *rows]),
        rulings=[_ruling(record) for record in rulings if record],
        scores=attempt("scores", partial(read_scores, ledger)) or {},
        namings=attempt("namings", partial(read_namings, ledger)) or [],
        origin=read(ORIGINS, ledger.names(ORIGINS)),
        forks=read_forks(ledger),
        finished_at=finished.at if finished else None,
        unreadable=unreadable,
        inherited=read_inherited(ledger),
        access=access,
    )


def _ruling(record: RulingRecord) -> Ruling:
    *fields, holds_on, counts_anew = astuple(record)
    return Ruling._make([*fields, None if holds_on else record.at, counts_anew])


def _read_row(
    ledger: Ledger, is_one_of_many: bool, name: str
) -> tuple[Version, list[Event], Access] | DamagedObjectError:
    manifest = ledger.try_manifest(name)
    if not isinstance(manifest, Manifest):
        return manifest
    events = manifest.events()
    if ledger.has(MANIFESTS, name):
        row = manifest.row(ledger.data_uri(manifest.version))
    else:
        expired_at = manifest.expiry.occurred_at if manifest.expiry else manifest.archived_at
        row = manifest.row(None).off_every_disk()._replace(expired_at=expired_at)
        events += [manifest.expiry] if manifest.expiry else []
    if is_one_of_many and len(row.checkpoint.files) > shelved.FEW_FILES:
        ledger.release(name)
        row = _with_files_set_aside(row)
    return row, events, manifest.access


@lru_cache(maxsize=8)
def _unpacked(fetch: Callable[[], bytes]) -> _Lists:
    return msgpack.decode(zlib.decompress(fetch()), type=_Lists)


def _with_files_set_aside(row: Version) -> Version:
    try:
        fetch = set_aside(zlib.compress(msgpack.encode((row.checkpoint.files, row.digests)), 1))
    except UnicodeEncodeError:  # a name that is not UTF-8
        return row
    files = shelved.Shelved(lambda: _unpacked(fetch)[0], len(row.checkpoint.files), row.size)
    digests = shelved.Shelved(lambda: _unpacked(fetch)[1], len(row.digests))
    return row._replace(
        checkpoint=row.checkpoint._replace(files=files.as_tuple()), digests=digests.as_tuple()
    )


def _late_values(ledger: Ledger, rows: Sequence[Version]) -> dict[str, LateValues]:
    if not (names := ledger.names(VALUES)):
        return {}
    is_known = {row.id: not row.is_unread for row in rows}
    names = [name for name in names if not is_known.get(name)]
    records = zip(names, in_parallel(partial(ledger.read_or_warn, VALUES), names), strict=True)
    return {name: LateValues(*astuple(record)) for name, record in records if record}


def _report(writer: str, record: FolderRecord) -> FolderReport:
    host, path, folder_id, versions, seen, sighted = astuple(record)
    sightings = frozenset(map(Sighting._make, sighted))
    return FolderReport(writer, Place(host, path), folder_id, frozenset(versions), seen, sightings)


def read_report(ledger: Ledger, writer: str) -> FolderReport | None:
    record = ledger.read_or_warn(FOLDERS, writer)
    return _report(writer, record) if record else None


def read_reports(ledger: Ledger) -> list[FolderReport]:
    return [report for name in ledger.names(FOLDERS) if (report := read_report(ledger, name))]


def write_folder_report(ledger: Ledger, report: FolderReport) -> None:
    writer, place, folder_id, versions, seen, sightings = report
    record = FolderRecord(*place, folder_id, sorted(versions), seen, sorted(sightings))
    ledger.write(FOLDERS, writer, record)


def _damage(ledger: Ledger, version_id: str) -> list[Problem]:
    record = ledger.read_or_warn(DAMAGED, version_id)
    unexplained = [("corrupt", f"version {version_id} was found damaged in the archive")]
    return [Problem(*problem) for problem in (record.problems if record else []) or unexplained]


def _new_events(ledger: Ledger, known: History) -> list[Event]:
    seen = {event.id for event in known.events}
    unread = [name for name in ledger.names(EVENTS) if name not in seen]
    records = in_parallel(partial(ledger.read_or_warn, EVENTS), unread)
    return [Event(*astuple(record)) for record in records if record]
