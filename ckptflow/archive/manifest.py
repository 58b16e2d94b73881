"""A version's manifest: the record whose existence makes a checkpoint archived."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import Any

from msgspec.structs import astuple

from ckptflow.archive.codec import decode
from ckptflow.archive.layout import FORMAT_VERSION, Home, data_prefix, require_known_format
from ckptflow.archive.records import (
    EventRecord,
    FileRecord,
    FormatRecord,
    ManifestRecord,
    NoteRecord,
)
from ckptflow.errors import DamagedObjectError
from ckptflow.model.history import Event
from ckptflow.model.saves import OWN_PREFIX, FileEntry, Problem, Save
from ckptflow.model.versions import Place, Presence, Version
from ckptflow.transfer.objects import Content, StoredObject

# The fields of a Save that a manifest keeps as they are.
_FROM_SAVE = {*ManifestRecord.__struct_fields__} & {*Save._fields} - {"files", "metrics", "notes"}

_FROM_VERSION = ("outvoted", "job", "writer", "save_id", "values")
# Where a host's own copy of a file lies, if another host wrote other bytes under that name.
_VARIANT = re.compile(rf"(?<=/){re.escape(OWN_PREFIX)}node-\d+/")


def variant_path(folder: str, path: str, node: int) -> str:
    return f"{folder}/{OWN_PREFIX}node-{node}/{path.removeprefix(f'{folder}/')}"


@dataclass(frozen=True, slots=True, kw_only=True)
class Manifest:
    run: Home
    version: Version  # as it was when it was archived
    objects: tuple[StoredObject, ...]  # one per file
    archived_at: float
    flow_run_id: str | None = None
    expiry: Event | None = None
    nodes: int = 0  # how many hosts each wrote a part of it
    owners: tuple[int | None, ...] = ()  # with `nodes`, for each file the host that alone needs it

    @property
    def files(self) -> list[tuple[FileEntry, StoredObject]]:
        return list(zip(self.version.save.files, self.objects, strict=True))

    @property
    def variants(self) -> list[FileEntry]:
        files = self.version.save.files if self.nodes else ()
        return [file for file in files if _VARIANT.search(file.path)]

    def as_seen_by(self, node: int | None) -> "Manifest":
        """With the files that this host needs, under its paths. For None, with the union."""
        if not self.nodes:
            return self
        files: dict[str, tuple[FileEntry, StoredObject]] = {}
        for (file, stored), owner in zip(self.files, self.owners, strict=True):
            if (path := _VARIANT.sub("", file.path)) != file.path:
                files |= {path: (file._replace(path=path), stored)} if owner == node else {}
            elif node is None or owner in (None, node):
                files.setdefault(path, (file, stored))
        return self.with_files([files[path] for path in sorted(files)])

    def with_files(self, files: Sequence[tuple[FileEntry, StoredObject]]) -> "Manifest":
        save = self.version.save._replace(files=tuple(file for file, _ in files))
        objects = tuple(stored for _, stored in files)
        version = self.version._replace(save=save)
        return replace(self, version=version, objects=objects, nodes=0, owners=())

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
            files=[
                file_record(f, stored, node)
                for (f, stored), node in zip_longest(self.files, self.owners)
            ],
            nodes=self.nodes,
            expiry=EventRecord(*self.expiry) if self.expiry else None,
        )


def file_record(file: FileEntry, stored: StoredObject, node: int | None = None) -> FileRecord:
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
        node,
    )


def entry_of(record: FileRecord) -> FileEntry:
    token = (record.ctime_ns, record.inode)
    return FileEntry(record.path, record.role, record.size, record.mtime_ns, token)


def object_of(prefix: str, record: FileRecord) -> StoredObject:
    content = Content(record.size, record.block_size, record.blake3)
    return StoredObject(prefix + record.path, content, record.checksum)


def decode_manifest(data: bytes, run: Home, version_id: str, where: str) -> Manifest:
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


def _from_record(record: ManifestRecord, run: Home) -> Manifest:
    save = Save(
        **{name: getattr(record, name) for name in _FROM_SAVE},
        recorded_at=record.saved_at if record.time_source == "recorded" else None,
        files=tuple(map(entry_of, record.files)),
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
        objects=tuple(object_of(prefix, file) for file in record.files),
        nodes=record.nodes,
        owners=tuple(file.node for file in record.files) if record.nodes else (),
        archived_at=record.archived_at,
        flow_run_id=record.flow_run_id,
        expiry=Event(*astuple(record.expiry)) if record.expiry else None,
    )
