"""Reads and writes the records of one run. Which ones exist is known from one listing."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, ClassVar, TypeVar

from ckptflow.archive.codec import decode, encode
from ckptflow.archive.layout import META, Home, data_prefix, pieces_prefix, run_prefix, short_hash
from ckptflow.archive.manifest import Manifest, decode_manifest
from ckptflow.archive.records import (
    DAMAGED,
    EVENTS,
    EXPIRED,
    FORKS,
    MANIFESTS,
    PINS,
    SLIMMED,
    DamageRecord,
    EventRecord,
    Kind,
    ManifestRecord,
)
from ckptflow.errors import CkptflowError, DamagedObjectError
from ckptflow.log import log
from ckptflow.model.access import OPEN, PRIVATE, Access
from ckptflow.model.checkpoints import FileEntry
from ckptflow.model.history import Event
from ckptflow.model.versions import Version
from ckptflow.stores.base import Store

T = TypeVar("T")
STATE_FILES = "state-files"  # stands in for a version when the newest snapshot is damaged
CLAIMS_FOLDER = "claims"
UPLOADED_FOLDER = "uploaded"  # notes that only save work, so they count as no change


class Ledger:
    claim_folders: ClassVar[tuple[str, ...]] = (CLAIMS_FOLDER,)

    def __init__(
        self, store: Store, run: str, home: Home | None = None, *, glance: bool = False
    ) -> None:
        """Commands take it from `Workspace.ledger`, which knows the home of a renamed run.

        A `glance` is unchecked: it serves only to see that nothing has changed.
        """
        self.store, self.run, self.home = store, run, home or Home(run)
        self.prefix = f"{run_prefix(self.home)}{META}/"
        self._sizes = self._list(self.prefix, glance)
        self._manifests: dict[str, Manifest] = {}
        self.overtaken = False  # a later listing showed that someone else has written

    def __getstate__(self) -> dict[str, Any]:
        """Another process reads the manifests that it needs, which is mostly none."""
        return vars(self) | {"_manifests": {}}

    def _list(self, prefix: str, glance: bool = False) -> dict[str, dict[str, int]]:
        sizes: dict[str, dict[str, int]] = {}
        for key, size in self.store.list(prefix, glance=glance).items():
            folder, _, file = key.removeprefix(self.prefix).partition("/")
            if self._is_record(folder, file):
                sizes.setdefault(folder, {})[file.removesuffix(".json")] = size
        return sizes

    def _is_record(self, folder: str, file: str) -> bool:
        return file.endswith(".json")

    def _lasts(self, folder: str) -> bool:
        return folder not in (*self.claim_folders, UPLOADED_FOLDER)

    def list_again(self, kind: Kind[T] | None = None) -> None:
        """Learn which records, or which of one kind, exist now."""
        found = self._list(f"{self.prefix}{kind.folder}/" if kind else self.prefix)
        for folder in [kind.folder] if kind else [*found.keys() | self._sizes.keys()]:
            if found.get(folder, {}) != self._sizes.get(folder, {}):
                self._sizes[folder] = found.get(folder, {})
                if self._lasts(folder):
                    self.overtaken = True
                    self._manifests.clear()

    @property
    def digest(self) -> str:
        """Once overtaken it equals no new ledger's, so that what was loaded is loaded again."""
        return self.digest_without()

    def digest_without(self, *folders: str) -> str:
        kinds = self._sizes.keys() - {UPLOADED_FOLDER, *folders}
        listing = sorted((k, sorted(self._sizes[k].items())) for k in kinds if self._sizes[k])
        return short_hash(listing, "overtaken") if self.overtaken else short_hash(listing)

    @property
    def is_in_use(self) -> bool:
        """Whether the run has any record that lasts."""
        return any(names for folder, names in self._sizes.items() if self._lasts(folder))

    @property
    def has_claims(self) -> bool:
        return any(map(self._sizes.get, self.claim_folders))

    def upgrade(self) -> None:
        """Precedes every write. `catalog/old_formats.py` has the ledger with work to do here."""

    def key(self, kind: Kind[T], name: str) -> str:
        return f"{self.prefix}{kind.folder}/{name}.json"

    def age(self, kind: Kind[T], name: str) -> float:
        """By the store's clock."""
        return self.store.age(self.key(kind, name))

    def names(self, kind: Kind[T]) -> list[str]:
        return sorted(self._sizes.get(kind.folder, ()))

    def has(self, kind: Kind[T], name: str) -> bool:
        return name in self._sizes.get(kind.folder, ())

    @property
    def held(self) -> set[str]:
        """The versions that a pin or a fork keeps in the archive."""
        return {*self.names(PINS), *(name.partition("-")[0] for name in self.names(FORKS))}

    def read(self, kind: Kind[T], name: str) -> T | None:
        """None if it is gone. Raises `DamagedObjectError` if it is malformed."""
        key = self.key(kind, name)
        data = self.store.get(key)
        return None if data is None else decode(data, kind.shape, self.store.uri(key))

    def read_or_warn(self, kind: Kind[T], name: str) -> T | None:
        """For records without which nothing can be chosen or deleted wrongly."""
        try:
            return self.read(kind, name)
        except DamagedObjectError as error:
            log.warning(f"{error}. It is passed over.")
            return None

    def newest(self, kind: Kind[T]) -> T | None:
        names = self.names(kind)
        if names and (record := self.read(kind, names[-1])) is not None:
            return record
        if names:  # it has been tidied away since the listing, so there are newer ones
            self.list_again(kind)
        return self.newest(kind) if self.names(kind) != names else None

    def write(self, kind: Kind[T], name: str, record: T, access: Access | None = None) -> None:
        self.upgrade()
        data = encode(record)
        self.store.put(self.key(kind, name), data, access)
        self._sizes.setdefault(kind.folder, {})[name] = len(data)

    def append(self, kind: Kind[T], suffix: str, record: T) -> None:
        """Under a name that sorts after all others of its kind, whatever the hosts' clocks say."""
        numbers = [int(name[:8]) for name in self.names(kind) if name[:8].isdecimal()]
        self.write(kind, f"{max(numbers, default=0) + 1:08d}-{suffix}", record)

    def remove(self, kind: Kind[T], names: Iterable[str]) -> None:
        self.remove_all({kind: names})

    def remove_all(self, names: Mapping[Kind[Any], Iterable[str]]) -> None:
        present = [(kind, name) for kind in names for name in names[kind] if self.has(kind, name)]
        if present:
            self.upgrade()
            self.store.delete(self.key(kind, name) for kind, name in present)
        for kind, name in present:
            self._sizes[kind.folder].pop(name, None)
            if kind is SLIMMED:
                self._manifests.pop(name, None)

    def log(self, event: Event) -> None:
        if not self.has(EVENTS, event.id):
            self.write(EVENTS, event.id, EventRecord(*event))

    def mark_damaged(self, version_id: str, errors: Iterable[CkptflowError]) -> None:
        if problems := [(e.kind, str(e)) for e in errors if isinstance(e, DamagedObjectError)]:
            self.write(DAMAGED, version_id, DamageRecord(problems))

    def commit(self, manifest: Manifest) -> None:
        self._describe(MANIFESTS, manifest)

    def slim(self, manifest: Manifest) -> None:
        self._describe(SLIMMED, manifest)

    def retire(self, manifest: Manifest, expiry: Event) -> None:
        """Keep the copy of a manifest that outlasts its version."""
        self._describe(EXPIRED, replace(manifest, expiry=expiry))

    def _describe(self, kind: Kind[ManifestRecord], manifest: Manifest) -> None:
        access = Access(limits=manifest.access.limits) & (
            self.store.permissions.access(self.prefix) or OPEN
        )
        self.write(kind, manifest.version.id, manifest.record(), access)
        self._manifests[manifest.version.id] = manifest

    def manifest(self, version_id: str, *, fresh: bool = False) -> Manifest:
        """A version's manifest or, once it has expired, the copy that was kept of it."""
        if fresh or version_id not in self._manifests:
            self._manifests[version_id] = self.read_manifest(self.kind_of(version_id), version_id)
        return self._manifests[version_id]

    def kind_of(self, version_id: str) -> Kind[ManifestRecord]:
        """Which record describes a version now."""
        if self.has(MANIFESTS, version_id):
            return SLIMMED if self.has(SLIMMED, version_id) else MANIFESTS
        return EXPIRED if self.has(EXPIRED, version_id) else MANIFESTS

    def read_manifest(self, kind: Kind[ManifestRecord], version_id: str) -> Manifest:
        """It is not kept in memory."""
        key = self.key(kind, version_id)
        where = self.store.uri(key)
        if (data := self.store.get(key)) is None:
            raise DamagedObjectError(f"the manifest {where} is missing", "missing_file")
        return decode_manifest(data, self.home, version_id, where)

    def try_manifest(self, version_id: str) -> Manifest | DamagedObjectError:
        try:
            return self.manifest(version_id)
        except DamagedObjectError as error:
            return error

    def release(self, version_id: str) -> None:
        """Free the memory of a manifest that was read."""
        self._manifests.pop(version_id, None)

    def size_of(self, kind: Kind[T], name: str) -> int:
        return self._sizes.get(kind.folder, {}).get(name, 0)

    def access_for_a_copy(self, key: str, recorded: Access | None) -> Access:
        """The stored file shows a later `chmod`."""
        recorded, since = recorded or PRIVATE, self.store.permissions.access(key) or OPEN
        return (recorded & since)._replace(mode=recorded.mode)

    def data_keys(self, row: Version, files: Iterable[FileEntry]) -> list[str]:
        prefix = data_prefix(self.home, row.name, row.id)
        return [prefix + file.path for file in files]

    def pieces_of(self, version_id: str) -> str:
        """The prefix of those that it adds."""
        return f"{pieces_prefix(self.prefix)}{version_id}/"

    def data_uri(self, row: Version) -> str:
        return self.store.uri(data_prefix(self.home, row.name, row.id).rstrip("/"))
