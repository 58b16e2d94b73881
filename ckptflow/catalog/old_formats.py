"""Brings what format versions 1 and 2 stored into today's shape, so no other code has to know."""

import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, TypeVar, cast

from msgspec import structs

from ckptflow.archive.claims import CLAIMS, ClaimRecord, UploadRecord, is_live
from ckptflow.archive.codec import decode
from ckptflow.archive.layout import short_hash
from ckptflow.archive.ledger import Ledger
from ckptflow.archive.manifest import Manifest
from ckptflow.archive.records import (
    EXPIRED,
    FOLDERS,
    Count,
    FolderRecord,
    Kind,
    ManifestRecord,
    Number,
    Record,
    Time,
)
from ckptflow.errors import AccessDeniedError, DamagedObjectError
from ckptflow.log import log
from ckptflow.model.access import PRIVATE, Access
from ckptflow.model.health import Stamp
from ckptflow.model.history import ArchiveView, History
from ckptflow.model.nodes import WRITER
from ckptflow.model.starts import Maker, Parent, Start
from ckptflow.model.versions import Place, Version

if TYPE_CHECKING:
    import pyarrow as pa

T = TypeVar("T")
_INTENTS = "intents"  # the folder of their claims

# The columns that an old Parquet file may lack, by table, with their types. The last is the newest.
_ADDED = {
    "checkpoints": {
        "arrival": "BIGINT",
        "first_seen": "TIMESTAMPTZ",
        "outvoted": "BOOLEAN",
        "job": "BIGINT",
        **dict.fromkeys(("writer", "save_id", "health", "health_reason"), "VARCHAR"),
        "parameter_count": "BIGINT",
        "parameter_norm": "DOUBLE",
        "tensor_summary": "VARCHAR",
        "compressed": "BOOLEAN",
        "stored_bytes": "BIGINT",
        "inherited_bytes": "BIGINT",
        "slimmed_at": "TIMESTAMPTZ",
        "lacked": "VARCHAR",
        "start_id": "VARCHAR",
        "checkable": "BOOLEAN",
        "from_parent": "BOOLEAN",
    },
    "files": {"dropped": "BOOLEAN"},
    "metrics": {"mode": "VARCHAR", "is_score": "BOOLEAN"},
    "findings": {"acknowledged_at": "TIMESTAMPTZ"},
}
# What they hold then, if not null.
_IF_ABSENT = {"arrival": 0, "outvoted": False, "job": 0, "writer": "", "save_id": ""}
_IF_ABSENT |= {"compressed": False, "dropped": False, "checkable": True, "is_score": False}
_IF_ABSENT |= {"from_parent": False}
# A history works these out by itself, so only queries need them.
_DERIVED = {
    "stored_bytes": "if(archive_uri IS NULL, NULL, size_bytes)",
    "inherited_bytes": "if(archive_uri IS NULL, NULL, 0)",
}


def table_with_all_columns(name: str, table: "pa.Table") -> "pa.Table":
    from ckptflow.catalog.arrays import array_of
    from ckptflow.catalog.schemas import SCHEMAS

    for column in _ADDED.get(name, {}).keys() - set(table.column_names):
        field, values = SCHEMAS[name].field(column), [_IF_ABSENT.get(column)] * len(table)
        table = table.append_column(field, array_of(values, field.type))
    return table


def query_with_all_columns(name: str, query: str, schemas: list[bytes]) -> str:
    """`schemas` are those of the files that the query reads, in Arrow's encoding."""
    columns = _ADDED.get(name, {})
    if not columns or all([*columns][-1].encode() in schema for schema in schemas):
        return query
    nulls = ", ".join(f"NULL::{kind} AS {column}" for column, kind in columns.items())
    query = f"FROM ({query} UNION ALL BY NAME SELECT {nulls} WHERE false)"
    values = {column: repr(value) for column, value in _IF_ABSENT.items()} | _DERIVED
    filled = [f"coalesce({n}, {value}) AS {n}" for n, value in values.items() if n in columns]
    return f"SELECT * REPLACE ({', '.join(filled)}) {query}" if filled else query


class _OldReport(FolderRecord, frozen=True):
    """A flag may stand in the place of a sighting's start."""

    sightings: tuple[tuple[str, Stamp, Count, str | bool], ...] = ()  # type: ignore[assignment]


class LedgerOfAnyFormat(Ledger):
    claim_folders = (*Ledger.claim_folders, _INTENTS)

    def _is_record(self, folder: str, file: str) -> bool:
        return folder == _INTENTS or super()._is_record(folder, file)

    def upgrade(self) -> None:
        """So whoever changes a run also sees what an old format claimed."""
        if old := self._sizes.pop(_INTENTS, None):
            try:
                _move_old_claims(self)
            except BaseException:
                self._sizes[_INTENTS] = old
                raise

    def read(self, kind: Kind[T], name: str) -> T | None:
        if kind is not FOLDERS:
            return super().read(kind, name)
        if (old := super().read(Kind(FOLDERS.folder, _OldReport), name)) is None:
            return None
        sightings = [(v, stamp, at, str(start)) for v, stamp, at, start in old.sightings]
        return cast(T, structs.replace(old, sightings=sightings))

    def read_manifest(self, kind: Kind[ManifestRecord], version_id: str) -> Manifest:
        manifest = super().read_manifest(kind, version_id)
        if (row := manifest.version).first_seen:
            return manifest
        return replace(manifest, version=row._replace(first_seen=manifest.archived_at))

    def access_for_a_copy(self, key: str, recorded: Access | None) -> Access:
        """Where none was recorded, the stored file tells."""
        if recorded is None:
            return self.store.permissions.readers(key) or PRIVATE
        return super().access_for_a_copy(key, recorded)


def _move_old_claims(ledger: Ledger) -> None:
    """Turn what killed processes left in `intents/` into claims. It may be killed and repeated.

    It needs no lock: a copy that comes too late is like any claim whose request lands late.
    """
    store = ledger.store
    keys = store.list(f"{ledger.prefix}{_INTENTS}/")
    for key in keys:
        try:
            claims = _claims_in(ledger, key)
        except DamagedObjectError as error:
            log.warning(f"{error}. It is passed over.")
            continue
        for name, record in claims.items():
            ledger.write(CLAIMS, name, record)
    with suppress(AccessDeniedError):  # an archive that forbids deleting still takes saves
        store.delete(keys)
    ledger.list_again(CLAIMS)  # another process may have moved some


def _claims_in(ledger: Ledger, key: str) -> dict[str, ClaimRecord]:
    name, _, ending = key.rpartition("/")[2].rpartition(".")
    if (data := ledger.store.get(key)) is None:
        return {}
    if ending == "claim":
        record = decode(data, ClaimRecord, ledger.store.uri(key))
        # Its age is also told by that of its file, which a copy would set back.
        return {name: structs.replace(record, given_up=not is_live(ledger.store, key, record))}
    # An intent is the keys of each version, and names no process. An expiry was final at once.
    # The last request of an upload may yet land, so its claim is live.
    keys, claims = decode(data, dict[str, list[str]], ledger.store.uri(key)), {}
    expiring = {v: each for v, each in keys.items() if ledger.has(EXPIRED, v)}
    if uploads := {v: UploadRecord(each) for v, each in keys.items() if v not in expiring}:
        claims[f"{name}-upload"] = ClaimRecord(None, None, time.time(), uploads)
    if expiring:
        claims[f"{name}-expiry"] = ClaimRecord(
            None, None, time.time(), deleting=expiring, is_decided=True, given_up=True
        )
    return claims


class _Rollback(Record, frozen=True):
    versions: tuple[tuple[str, str], ...]  # name and version; none if it undoes a rollback
    newest: Time  # the time of the newest save when it was made
    path: str
    everywhere: bool = False
    step: Number | None = None
    highest_step: Number | None = None
    arrival: Count | None = None
    host: str = ""
    at: Time = 0.0


class _Folder(Record, frozen=True):
    took_over: Count = 0  # it went on from other folders' saves up to this arrival


_ROLLBACKS, _FOLDERS = Kind("rollbacks", _Rollback), Kind("folders", _Folder)


def with_old_starts(
    known: History, archive: ArchiveView, ledger: Ledger
) -> tuple[History, ArchiveView]:
    """Those formats record none, so they are inferred from the order that was stored."""
    from ckptflow.lineage.folders import new_writer
    from ckptflow.lineage.inference import with_starts

    rows = {row.id: row for row in known.versions}
    rows |= {v.id: v for v in archive.uncataloged if v.start or v.id not in rows}
    old = [row for row in rows.values() if not row.start and row.writer != WRITER]
    if not (old or ledger.names(_ROLLBACKS)):
        return known, archive
    unreported = new_writer(max(old, key=lambda v: v.saved_at or 0).place) if old else ""
    # A catalog's order is taken as a state file's list would be.
    old = [
        v._replace(
            writer=v.writer or unreported, checkpoint=v.checkpoint._replace(position=v.sequence)
        )
        for v in old
    ]
    rows |= {row.id: row for row in old}
    usable = [
        v for v in rows.values() if v.status == "complete" and v.checkpoint.resumable is not False
    ]
    usable.sort(key=lambda row: (row.arrival, row.sequence or 0, row.saved_at or 0))
    try:
        recorded = [*_rollbacks(ledger, usable), *_take_overs(ledger, usable if old else ())]
    except DamagedObjectError as error:
        unreadable = {**archive.unreadable, "rollbacks": f"{error}. Mend that file or delete it."}
        recorded, archive = [], replace(archive, unreadable=unreadable)
    given = {start.id: start for start in (*recorded, *archive.starts)}
    starts, placed = with_starts(given.values(), (v for v in rows.values() if v.start), old, None)
    rows |= {row.id: row for row in placed}

    def with_its_parent(start: Start) -> Start:
        parent = rows.get(start.parent.version) if start.parent else None
        return replace(start, parent=Parent.of(parent)) if parent else start

    def upgraded(row: Version) -> Version:
        return row._replace(start=rows[row.id].start, writer=rows[row.id].writer)

    return replace(known, versions=tuple(map(upgraded, known.versions))), replace(
        archive,
        starts=list(map(with_its_parent, starts)),
        uncataloged=list(map(upgraded, archive.uncataloged)),
    )


def _start(name: str, by: Maker, seen: int, place: Place, parent: Version | None) -> Start:
    order, start_id = (seen + 1, 0), short_hash(name)
    of = parent and Parent.of(parent)
    return Start(id=start_id, by=by, seen=seen, order=order, place=place, parent=of)


def _take_overs(ledger: Ledger, usable: Sequence[Version]) -> Iterator[Start]:
    for writer in ledger.names(_FOLDERS) if usable else ():
        seen = (ledger.read_or_warn(_FOLDERS, writer) or _Folder()).took_over
        before = [row for row in usable if row.arrival <= seen and row.writer != writer]
        first = next((row for row in usable if row.arrival > seen and row.writer == writer), None)
        if seen and before and first:
            yield replace(_start(writer, "restore", seen, first.place, before[-1]), writer=writer)


def _rollbacks(ledger: Ledger, usable: Sequence[Version]) -> Iterator[Start]:
    """Any save ended one. That of `restore --step` held for its folder, and for empty ones."""
    names = ledger.names(_ROLLBACKS)
    for name in reversed(names[-1:] + [name for name in names if name.endswith("-all")][-1:]):
        if (old := ledger.read(_ROLLBACKS, name)) is None:
            continue
        target = next((row for row in usable if (row.name, row.id) in old.versions), None)
        since = [row for row in usable if _is_saved_since(row, old)]
        seen = max((v.arrival for v in usable if v not in since[:1] and not v.start), default=0)
        start = _start(name, "rollback", old.arrival or seen, Place(old.host, old.path), target)
        if target and since and old.arrival:
            yield replace(start, by="restore", writer=since[0].writer, goes_back=True)
        elif target and not since:
            writer = "" if old.everywhere else short_hash(name)
            yield replace(start, writer=writer, started_at=old.at, goes_back=True)


def _is_saved_since(row: Version, old: _Rollback) -> bool:
    is_later, step = (row.saved_at or 0) > old.newest, row.step
    if row.start or old.arrival is None:
        return is_later and not row.start
    goes_on = step is None or old.step is None or step > old.step
    return row.arrival > old.arrival and (is_later or goes_on)
