"""A version's manifest: the record whose existence makes a checkpoint archived."""

import re
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import compress, zip_longest

from msgspec.structs import astuple

from ckptflow.archive.codec import decode
from ckptflow.archive.layout import (
    FORMAT_VERSION,
    Home,
    data_prefix,
    pieces_prefix,
    require_known_format,
    short_hash,
)
from ckptflow.archive.records import (
    EventRecord,
    FileRecord,
    FormatRecord,
    ManifestRecord,
    NoteRecord,
    PieceRecord,
    SlimRecord,
    as_real,
)
from ckptflow.errors import DamagedObjectError
from ckptflow.model.access import OPEN, Access, narrowest
from ckptflow.model.checkpoints import OWN_PREFIX, Checkpoint, FileEntry, Problem
from ckptflow.model.history import Event
from ckptflow.model.versions import Place, Presence, Slimming, Version
from ckptflow.transfer.cutting import LARGEST, covers
from ckptflow.transfer.objects import Content, Piece, StoredObject, in_store

# The fields of a checkpoint that a manifest keeps as they are.
_FROM_SAVE = {*ManifestRecord.__struct_fields__} & {*Checkpoint._fields}
_FROM_SAVE -= {"files", "metrics", "notes"}
_FROM_VERSION = ("arrival", "first_seen", "start", "job", "writer", "save_id", "lacked", "values")
# Where a host's own copy of a file lies, if another host wrote other bytes under that name.
_VARIANT = re.compile(rf"(?:(?<=/)|^_){re.escape(OWN_PREFIX)}node-\d+/")


def variant_path(save: Checkpoint, path: str, node: int) -> str:
    folder = f"{save.name}/" if path.startswith(f"{save.name}/") else ""
    return f"{folder or '_'}{OWN_PREFIX}node-{node}/{path.removeprefix(folder)}"


def as_written(path: str) -> str:
    """Of a variant too, the path that it has on its host."""
    return _VARIANT.sub("", path)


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
        return list(zip(self.version.checkpoint.files, self.objects, strict=True))

    @property
    def access(self) -> Access:
        """Of what tells of all its files, as far as that was recorded."""
        return narrowest(each.access or OPEN for each in self.objects)

    @property
    def variants(self) -> list[FileEntry]:
        files = self.version.checkpoint.files if self.nodes else ()
        return [file for file in files if _VARIANT.search(file.path)]

    def as_seen_by(self, node: int | None) -> "Manifest":
        """With the files that this host needs, under its paths. For None, with the union."""
        if not self.nodes:
            return self
        files: dict[str, tuple[FileEntry, StoredObject]] = {}
        for (file, stored), owner in zip(self.files, self.owners, strict=True):
            if (path := as_written(file.path)) != file.path:
                files |= {path: (file._replace(path=path), stored)} if owner == node else {}
            elif node is None or owner in (None, node):
                files.setdefault(path, (file, stored))
        return self.with_files([files[path] for path in sorted(files)])

    def as_held_by(self, node: int, paths: Iterable[str]) -> "Manifest":
        """With those files, of which the host's own version counts."""
        views = (self.as_seen_by(each) for each in (None, node))
        files = {file.path: (file, stored) for view in views for file, stored in view.files}
        return self.with_files([files[path] for path in paths if path in files])

    def with_files(self, files: Sequence[tuple[FileEntry, StoredObject]]) -> "Manifest":
        save = self.version.checkpoint._replace(files=tuple(file for file, _ in files))
        objects = tuple(stored for _, stored in files)
        version = self.version._replace(checkpoint=save)
        return replace(self, version=version, objects=objects, nodes=0, owners=())

    def without(self, paths: Container[str], at: float) -> "Manifest":
        """Slimmed."""
        stays = [file.path not in paths for file, _ in self.files]
        dropped = tuple((f, each.content.digest) for f, each in self.files if f.path in paths)
        save = self.version.checkpoint
        save = save._replace(files=tuple(compress(save.files, stays)), resumable=False)
        return replace(
            self,
            version=self.version._replace(checkpoint=save, slimming=Slimming(at, dropped)),
            objects=tuple(compress(self.objects, stays)),
            owners=tuple(compress(self.owners, stays)),
        )

    @property
    def in_store(self) -> list[StoredObject]:
        return in_store(self.objects)

    @property
    def pieces(self) -> list[StoredObject]:
        return [each for each in self.in_store if each.planes]

    @property
    def keys(self) -> list[str]:
        """Also where a compressed file would lie, since an earlier try may have sent it plain."""
        return [each.key for each in (*self.objects, *self.pieces)]

    def row(self, archive_uri: str | None) -> Version:
        plain, pieces = [each for each in self.objects if not each.pieces], self.pieces
        own = [each for each in pieces if owner_of(each.key) == self.version.id]
        return self.version._replace(
            compressed=bool(pieces),
            added_bytes=sum(each.size for each in (*plain, *own)) if pieces else None,
            archive_uri=archive_uri,
            archived_at=self.archived_at,
            expired_at=None,
            digests=tuple(stored.content.digest for stored in self.objects),
        )

    def events(self) -> list[Event]:
        row, at = self.version, self.archived_at
        about = row.name, row.id, row.place.host, self.flow_run_id
        events = [Event(f"archived-{row.id}-{at:.6f}", "archived", at, *about)]
        if row.slimming:
            events.append(Event(f"slimmed-{row.id}", "slimmed", row.slimming.at, row.name, row.id))
        return events

    def record(self) -> ManifestRecord:
        row, save = self.version, self.version.checkpoint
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
            metrics={name: as_real(value) for name, value in save.metrics},
            **{name: getattr(row, name) for name in _FROM_VERSION},
            notes=[NoteRecord(*note) for note in save.notes],
            files=[
                file_record(f, stored, node)
                for (f, stored), node in zip_longest(self.files, self.owners)
            ],
            nodes=self.nodes,
            slimming=SlimRecord(*row.slimming) if row.slimming else None,
            expiry=EventRecord(*self.expiry) if self.expiry else None,
        )


def file_record(file: FileEntry, stored: StoredObject, node: int | None = None) -> FileRecord:
    content = stored.content
    pieces = tuple(
        PieceRecord("/".join(each.key.split("/")[-2:]), each.size, each.checksum, extents)
        for each, extents in stored.pieces
    )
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
        pieces,
        _seal(content.blocks, pieces),
        stored.access,
    )


def _seal(blocks: Sequence[str], pieces: Sequence[PieceRecord]) -> str:
    """Without it, a record could be damaged although every object that it names is sound."""
    places = (f"{each.object}{[n for extent in each.extents for n in extent]}" for each in pieces)
    return short_hash(*blocks, *places) if pieces else ""


def owner_of(key: str) -> str:
    """The version that added a piece."""
    return key.rsplit("/", 2)[-2]


def entry_of(record: FileRecord) -> FileEntry:
    token = (record.ctime_ns, record.inode)
    return FileEntry(record.path, record.role, record.size, record.mtime_ns, token)


def content_in(record: FileRecord) -> Content:
    return Content(record.size, record.block_size, record.blake3)


def object_of(prefix: str, record: FileRecord) -> StoredObject:
    folder = pieces_prefix(prefix) if record.pieces else ""
    pieces = tuple(_piece_of(folder, each) for each in record.pieces)
    content = content_in(record)
    return StoredObject(
        prefix + record.path, content, record.checksum, pieces, access=record.access
    )


def _piece_of(folder: str, record: PieceRecord) -> Piece:
    digest, _, planes = record.object.partition("/")[2].partition(".")
    size = sum(length for _, length in record.extents)
    content, key = Content(size, size, (digest,)), folder + record.object
    stored = StoredObject(key, content, record.checksum, (), int(planes), record.size)
    return Piece(stored, record.extents)


def _pieces_fit(record: FileRecord) -> bool:
    if record.seal != _seal(record.blake3, record.pieces):
        return False
    sizes = (sum(length for _, length in each.extents) for each in record.pieces)
    extents = (extent for each in record.pieces for extent in each.extents)
    return not record.pieces or (
        all(0 < n <= LARGEST for n in sizes) and covers(record.size, extents)
    )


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
    elif unfit := [file for file in record.files if not _pieces_fit(file)]:
        cause = f"the pieces of {unfit[0].path} do not fit its hashes"
    else:
        return manifest
    raise DamagedObjectError(f"{where} is not a valid manifest: {cause}")


def _from_record(record: ManifestRecord, run: Home) -> Manifest:
    save = Checkpoint(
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
            slimming=Slimming(*astuple(record.slimming)) if record.slimming else None,
            **{name: getattr(record, name) for name in _FROM_VERSION},
        ),
        objects=tuple(object_of(prefix, file) for file in record.files),
        nodes=record.nodes,
        owners=tuple(file.node for file in record.files) if record.nodes else (),
        archived_at=record.archived_at,
        flow_run_id=record.flow_run_id,
        expiry=Event(*astuple(record.expiry)) if record.expiry else None,
    )
