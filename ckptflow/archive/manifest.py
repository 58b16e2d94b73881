"""A version's manifest: the record whose existence makes a checkpoint archived."""

import json
import math
import re
from dataclasses import dataclass, replace
from typing import Any

from ckptflow.archive.layout import FORMAT_VERSION, data_prefix, encode, require_known_format
from ckptflow.errors import DamagedObjectError
from ckptflow.model.history import Event, Place, Version
from ckptflow.model.saves import FINAL_MODEL, OWN_PREFIX, FileEntry, Problem, Save
from ckptflow.stores.keys import is_key
from ckptflow.transfer.blobs import Blob, Stored

_NONE = type(None)
# The fields of a Save that a manifest keeps as they are, with the types they may have.
_SAVE_FIELDS: dict[str, tuple[type, ...]] = {
    "name": (str,),
    "format": (str,),
    "series": (str,),
    "step": (int, _NONE),
    "step_kind": (str,),
    "epoch": (int, float, _NONE),
    "rank": (int, _NONE),
    "family": (str, _NONE),
    "revision": (int,),
    "is_folder": (bool,),
    "resumable": (bool, _NONE),
    "world_size": (int, _NONE),
    "best": (str, _NONE),
    "final_step": (int, _NONE),
    "written_last": (str, _NONE),
}


@dataclass(frozen=True, slots=True, kw_only=True)
class Manifest:
    run: str
    version: Version  # as it was when it was archived
    blobs: tuple[Blob, ...]  # one per file
    archived_at: float
    flow_run_id: str | None = None

    @property
    def prefix(self) -> str:
        return data_prefix(self.run, self.version.name, self.version.id)

    @property
    def objects(self) -> list[tuple[FileEntry, Stored]]:
        prefix = self.prefix
        return [
            (file, Stored(prefix + file.path, blob))
            for file, blob in zip(self.version.save.files, self.blobs, strict=True)
        ]

    def row(self, archive_uri: str | None) -> Version:
        return replace(
            self.version,
            sequence=None,
            archive_uri=archive_uri,
            archived_at=self.archived_at,
            expired_at=None,
            digests=tuple(blob.digest for blob in self.blobs),
        )

    def event(self) -> Event:
        row = self.version
        event_id = f"archived-{row.id}-{self.archived_at:.6f}"
        return Event(
            event_id,
            "archived",
            self.archived_at,
            row.name,
            row.id,
            row.place.host,
            self.flow_run_id,
        )

    def encode(self, **more: object) -> bytes:
        row, save = self.version, self.version.save
        record: dict[str, Any] = {
            "format_version": FORMAT_VERSION,
            "run": self.run,
            "version": row.id,
            **{name: getattr(save, name) for name in _SAVE_FIELDS},
            "saved_at": row.saved_at,
            "time_source": row.time_source,
            "host": row.place.host,
            "run_path": row.place.path,
            "archived_at": self.archived_at,
            "flow_run_id": self.flow_run_id,
            # JSON has no NaN.
            "metrics": {k: v if math.isfinite(v) else str(v) for k, v in save.metrics},
            "notes": [note._asdict() for note in save.notes],
            "files": [
                dict(zip(("path", "role", "size", "mtime_ns"), file, strict=False))
                | {"ctime_ns": file.token[0], "inode": file.token[1]}
                | {"block_size": blob.block_size, "blake3": blob.blocks, "checksum": blob.checksum}
                for file, blob in zip(save.files, self.blobs, strict=True)
            ],
        }
        return encode(record | more)


def decode_manifest(data: bytes, run: str, version_id: str, where: str) -> Manifest:
    """Nothing in a manifest is trusted: its paths will be written to and deleted."""
    try:
        record = json.loads(data)
        require_known_format(_typed(record, "format_version", int), where)
        if record["version"] != version_id or not re.fullmatch("[0-9a-f]+", version_id):
            raise ValueError(f"it describes version {record['version']!r}")
        return _from_record(record, run)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise DamagedObjectError(f"{where} is not a valid manifest: {cause}") from None


def _typed(record: Any, name: str, *types: type) -> Any:
    if not isinstance(record[name], types):
        raise TypeError(f"its {name} is {record[name]!r}")
    return record[name]


def require_inside(path: str) -> str:
    if not is_key(path):
        raise ValueError(f"the path {path!r} would lead out of the run folder")
    if path.startswith(OWN_PREFIX):
        raise ValueError(f"the path {path!r} is reserved")
    return path


def _from_record(record: Any, run: str) -> Manifest:
    files, blobs = [], []
    for entry in record["files"]:
        numbers = [_typed(entry, name, int) for name in ("size", "mtime_ns", "ctime_ns", "inode")]
        size, mtime_ns, ctime_ns, inode = numbers
        path, role = require_inside(entry["path"]), _typed(entry, "role", str)
        files.append(FileEntry(path, role, size, mtime_ns, (ctime_ns, inode)))
        blob = Blob(
            entry["size"],
            _typed(entry, "block_size", int),
            tuple(entry["blake3"]),
            _typed(entry, "checksum", str, _NONE),
        )
        if blob.block_size < 1 or len(blob.blocks) != max(1, -(-blob.size // blob.block_size)):
            raise ValueError(f"the hashes of {entry['path']} do not cover its size")
        bytes.fromhex("".join(blob.blocks))
        blobs.append(blob)
    saved_at = _typed(record, "saved_at", int, float, _NONE)
    save = Save(
        **{name: _typed(record, name, *types) for name, types in _SAVE_FIELDS.items()},
        recorded_at=saved_at if record["time_source"] == "recorded" else None,
        files=tuple(files),
        metrics=tuple((name, float(value)) for name, value in record["metrics"].items()),
        notes=tuple(Problem(**note) for note in record["notes"]),
    )
    if save.name != FINAL_MODEL:
        require_inside(save.name)
    if not files or len({file.path for file in files}) < len(files):
        raise ValueError("its list of files is empty or names one twice")
    in_folder = all(file.path.startswith(f"{save.name}/") for file in files)
    if save.is_folder and save.name != FINAL_MODEL and not in_folder:
        raise ValueError(f"it lists files outside {save.name}")
    place = Place(_typed(record, "host", str), _typed(record, "run_path", str))
    row = Version(record["version"], save, "complete", place, saved_at, record["time_source"], True)
    return Manifest(
        run=run,
        version=row,
        blobs=tuple(blobs),
        archived_at=_typed(record, "archived_at", int, float),
        flow_run_id=_typed(record, "flow_run_id", str, _NONE),
    )
