"""A version's manifest: the record whose existence makes a checkpoint archived."""

import math
from dataclasses import dataclass
from typing import Any

from msgspec.structs import astuple

from ckptflow.archive.codec import decode
from ckptflow.archive.layout import FORMAT_VERSION, data_prefix, require_known_format
from ckptflow.archive.records import (
    EventRecord,
    FileRecord,
    FormatRecord,
    ManifestRecord,
    NoteRecord,
)
from ckptflow.errors import DamagedObjectError
from ckptflow.model.history import Event
from ckptflow.model.saves import FileEntry, Problem, Save
from ckptflow.model.versions import Place, Presence, Version
from ckptflow.transfer.objects import Content, StoredObject

# The fields of a Save that a manifest keeps as they are.
_FROM_SAVE = {*ManifestRecord.__struct_fields__} & {*Save._fields} - {"files", "metrics", "notes"}

_FROM_VERSION = ("outvoted", "job", "writer", "save_id", "values")


@dataclass(frozen=True, slots=True, kw_only=True)
class Manifest:
    run: str
    version: Version  # as it was when it was archived
    objects: tuple[StoredObject, ...]  # one per file
    archived_at: float
    flow_run_id: str | None = None
    expiry: Event | None = None

    @property
    def files(self) -> list[tuple[FileEntry, StoredObject]]:
        return list(zip(self.version.save.files, self.objects, strict=True))

    def row(self, archive_uri: str | None) -> Version:
        return self.version._replace(
            sequence=None,
            archive_uri=archive_uri,
            archived_at=self.archived_at,
            expired_at=None,
            digests=tuple(stored.content.digest for stored in self.objects),
        )

    def event(self) -> Event:
        row, at = self.version, self.archived_at
        event_id = f"archived-{row.id}-{at:.6f}"
        return Event(event_id, "archived", at, row.name, row.id, row.place.host, self.flow_run_id)

    def record(self) -> ManifestRecord:
        row, save = self.version, self.version.save
        metrics: dict[str, Any] = {k: v if math.isfinite(v) else str(v) for k, v in save.metrics}
        return ManifestRecord(
            format_version=FORMAT_VERSION,
            run=self.run,
            version=row.id,
            **{name: getattr(save, name) for name in _FROM_SAVE},
            saved_at=row.saved_at,
            time_source=row.time_source,
            host=row.place.host,
            run_path=row.place.path,
            archived_at=self.archived_at,
            flow_run_id=self.flow_run_id,
            metrics=metrics,
            arrival=row.arrival or 0,
            first_seen=row.first_seen,
            **{name: getattr(row, name) for name in _FROM_VERSION},
            notes=[NoteRecord(*note) for note in save.notes],
            files=[_file_record(file, stored) for file, stored in self.files],
            expiry=EventRecord(*self.expiry) if self.expiry else None,
        )


def _file_record(file: FileEntry, stored: StoredObject) -> FileRecord:
    content = stored.content
    return FileRecord(
        file.path,
        file.role,
        content.size,
        file.mtime_ns,
        *file.token,
        content.block_size,
        content.blocks,
        stored.checksum,
    )


def decode_manifest(data: bytes, run: str, version_id: str, where: str) -> Manifest:
    try:
        record = decode(data, ManifestRecord, where, "manifest")
    except DamagedObjectError:  # unless a later release wrote it
        require_known_format(decode(data, FormatRecord, where, "manifest").format_version, where)
        raise
    require_known_format(record.format_version, where)
    manifest = _from_record(record, run)
    if record.version != version_id:
        cause = f"it describes version {record.version!r}"
    elif uncovered := [file for file, stored in manifest.files if not stored.content.is_consistent]:
        cause = f"the hashes of {uncovered[0].path} do not cover its size"
    else:
        return manifest
    raise DamagedObjectError(f"{where} is not a valid manifest: {cause}")


def _from_record(record: ManifestRecord, run: str) -> Manifest:
    save = Save(
        **{name: getattr(record, name) for name in _FROM_SAVE},
        recorded_at=record.saved_at if record.time_source == "recorded" else None,
        files=tuple(
            FileEntry(f.path, f.role, f.size, f.mtime_ns, (f.ctime_ns, f.inode))
            for f in record.files
        ),
        metrics=tuple((name, float(value)) for name, value in record.metrics.items()),
        notes=tuple(Problem(note.kind, note.message) for note in record.notes),
    )
    presence = (Presence(Place(record.host, record.run_path), True),)
    prefix = data_prefix(run, record.name, record.version)
    return Manifest(
        run=run,
        version=Version(
            record.version,
            save,
            "complete",
            presence,
            record.saved_at,
            record.time_source,
            arrival=record.arrival,
            first_seen=record.first_seen or record.archived_at,
            **{name: getattr(record, name) for name in _FROM_VERSION},
        ),
        objects=tuple(
            StoredObject(prefix + f.path, Content(f.size, f.block_size, f.blake3), f.checksum)
            for f in record.files
        ),
        archived_at=record.archived_at,
        flow_run_id=record.flow_run_id,
        expiry=Event(*astuple(record.expiry)) if record.expiry else None,
    )
