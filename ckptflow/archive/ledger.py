"""All that the archive records of one run beside its data, read from one listing.

Each kind of record is a folder of small JSON objects under the run's `_meta/`.
"""

import json
from collections.abc import Callable, Iterable
from typing import Any, Literal, TypeVar

from ckptflow.archive.layout import META, data_prefix, encode, run_prefix, short_hash
from ckptflow.archive.manifest import Manifest, decode_manifest
from ckptflow.errors import DamagedObjectError
from ckptflow.model.history import ArchiveFacts, Event, History, Place, Rollback, Version
from ckptflow.model.saves import Problem
from ckptflow.stores.base import Store

Kind = Literal[
    "manifests",  # by version
    "expired",  # by version: its manifest, and when it was expired
    "pins",  # by version
    "damaged",  # by version: what `verify` found
    "intents",  # objects that a pass began to write or delete, until it is done
    "log",  # events
    "state",  # snapshots of the pointer and state files, in order
    "rollbacks",  # in order
    "finished",  # in order
]
STATE_FILES = "state-files"  # stands in for a version when the newest snapshot is damaged
T = TypeVar("T")
R = TypeVar("R")


def in_parallel(function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """For many small requests, whose cost is their latency."""
    items = list(items)
    if len(items) < 4:
        return [function(item) for item in items]
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(8) as pool:
        return list(pool.map(function, items))


class Ledger:
    def __init__(self, store: Store, run: str) -> None:
        self.store, self.run = store, run
        self.prefix = f"{run_prefix(run)}{META}/"
        self._sizes: dict[str, dict[str, int]] = {}
        self._manifests: dict[str, Manifest] = {}
        for key, size in store.list(self.prefix).items():
            kind, _, file = key.removeprefix(self.prefix).partition("/")
            if file.endswith(".json"):
                self._sizes.setdefault(kind, {})[file.removesuffix(".json")] = size

    @property
    def digest(self) -> str:
        return short_hash(sorted((k, sorted(v.items())) for k, v in self._sizes.items() if v))

    def key(self, kind: Kind, name: str) -> str:
        return f"{self.prefix}{kind}/{name}.json"

    def names(self, kind: Kind) -> list[str]:
        return sorted(self._sizes.get(kind, ()))

    def has(self, kind: Kind, name: str) -> bool:
        return name in self._sizes.get(kind, ())

    def read(self, kind: Kind, name: str) -> dict[str, Any] | None:
        """A record; None if it is gone or garbled."""
        try:
            record = json.loads(self.store.get(self.key(kind, name)) or b"")
        except (ValueError, RecursionError, DamagedObjectError):
            return None
        return record if isinstance(record, dict) else None

    def newest(self, kind: Kind) -> dict[str, Any] | None:
        names = self.names(kind)
        return self.read(kind, names[-1]) if names else None

    def write(self, kind: Kind, name: str, record: object) -> None:
        data = record if isinstance(record, bytes) else encode(record)
        self.store.put(self.key(kind, name), data)
        self._sizes.setdefault(kind, {})[name] = len(data)

    def next_name(self, kind: Kind, suffix: str) -> str:
        """A name that sorts after all others of its kind, whatever the hosts' clocks say."""
        numbers = [int(name[:8]) for name in self.names(kind) if name[:8].isdigit()]
        return f"{max(numbers, default=0) + 1:08d}-{suffix}"

    def remove(self, kind: Kind, names: Iterable[str]) -> None:
        if present := [name for name in names if self.has(kind, name)]:
            self.store.delete(self.key(kind, name) for name in present)
        for name in present:
            del self._sizes[kind][name]

    def log(self, event: Event) -> None:
        if not self.has("log", event.id):
            self.write("log", event.id, event._asdict())

    def commit(self, manifest: Manifest) -> None:
        self.write("manifests", manifest.version.id, manifest.encode())
        self._manifests[manifest.version.id] = manifest

    def manifest(self, version_id: str, *, fresh: bool = False) -> Manifest:
        """A version's manifest or, once it has expired, the copy that was kept of it."""
        if fresh or version_id not in self._manifests:
            expired = self.has("expired", version_id) and not self.has("manifests", version_id)
            key = self.key("expired" if expired else "manifests", version_id)
            where = self.store.uri(key)
            if (data := self.store.get(key)) is None:
                raise DamagedObjectError(f"the manifest {where} is missing", "missing_file")
            self._manifests[version_id] = decode_manifest(data, self.run, version_id, where)
        return self._manifests[version_id]

    def try_manifest(self, version_id: str) -> Manifest | DamagedObjectError:
        try:
            return self.manifest(version_id)
        except DamagedObjectError as error:
            return error

    def facts(self, known: History) -> ArchiveFacts:
        """What the archive says, reading only the records that `known` does not reflect."""
        stored = dict.fromkeys(self.names("manifests"), "")
        marked = [name for name in self.names("damaged") if name in stored or name == STATE_FILES]
        damage = {name: self._damage(name) for name in marked}
        expired = [name for name in self.names("expired") if name not in stored]
        as_stored = {row.id for row in known.versions if row.stored}
        as_expired = {row.id for row in known.versions if row.expired_at is not None}
        unread = [name for name in stored if name not in as_stored]
        unread += [name for name in expired if name not in as_expired]
        news, events = [], self._new_events(known)
        for name, manifest in zip(unread, in_parallel(self.try_manifest, unread), strict=True):
            if not isinstance(manifest, Manifest):
                if name in stored:
                    damage[name] = [Problem(manifest.kind, str(manifest))]
                continue
            events.append(manifest.event())
            if name in stored:
                stored[name] = self.data_uri(manifest.version)
                news.append(manifest.row(stored[name]))
            else:
                news.append(self._expired(manifest, events))
        for row in known.versions:
            if row.stored and row.id in stored:
                stored[row.id] = self.data_uri(row)  # the archive may have moved
        state = self.newest("state") or {}
        return ArchiveFacts(
            stored=stored,
            news=news,
            pinned=frozenset(self.names("pins")),
            damage=damage,
            events=events,
            pointers=tuple(state.get("pointers", {}).values()),
            pointed_at=state.get("pointed_at", 0.0),
            pointed_in=Place(*state["pointed_in"]) if "pointed_in" in state else None,
            linked=tuple(state.get("linked", ())),
            rollback=decode_rollback(self.newest("rollbacks")),
            finished_at=(self.newest("finished") or {}).get("at"),
        )

    def data_uri(self, row: Version) -> str:
        return self.store.uri(data_prefix(self.run, row.name, row.id).rstrip("/"))

    def _damage(self, version_id: str) -> list[Problem]:
        problems = (self.read("damaged", version_id) or {}).get("problems")
        unexplained = [("corrupt", f"version {version_id} was found damaged in the archive")]
        return [Problem(*problem) for problem in problems or unexplained]

    def _expired(self, manifest: Manifest, events: list[Event]) -> Version:
        row = manifest.row(None)
        event = _decode_event((self.read("expired", row.id) or {}).get("expiry"))
        row.expired_at, row.on_disk = event.occurred_at if event else manifest.archived_at, False
        events += [event] if event else []
        return row

    def _new_events(self, known: History) -> list[Event]:
        seen = {event.id for event in known.events}
        unread = [name for name in self.names("log") if name not in seen]
        records = in_parallel(lambda name: self.read("log", name), unread)
        return [event for record in records if (event := _decode_event(record))]


def _decode_event(record: Any) -> Event | None:
    try:
        return Event(**{name: record[name] for name in Event._fields})
    except (KeyError, TypeError):
        return None


def decode_rollback(record: Any) -> Rollback | None:
    try:
        versions = tuple((str(name), str(version)) for name, version in record["versions"])
        return Rollback(versions, float(record["newest"]), str(record["path"]))
    except (KeyError, TypeError, ValueError):
        return None
