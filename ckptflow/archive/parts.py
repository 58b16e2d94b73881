"""The records through which a job's hosts put a save together without talking to each other.

They lie outside the run's `_meta/`, which every command lists.
"""

import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Annotated, TypeVar

from msgspec import Meta
from msgspec.structs import replace

from ckptflow import pulse
from ckptflow.archive.codec import decode_or_none, encode
from ckptflow.archive.layout import (
    META,
    Home,
    data_prefix,
    pieces_prefix,
    run_prefix,
    run_token,
    short_hash,
)
from ckptflow.archive.ledger import Ledger
from ckptflow.archive.records import Count, FileRecord, Record, Text
from ckptflow.archive.registry import Registry
from ckptflow.model.checkpoints import Role
from ckptflow.stores.base import Store
from ckptflow.stores.keys import lock_key
from ckptflow.stores.locks import BusyError
from ckptflow.stores.parallel import in_parallel

T = TypeVar("T")
_OPEN = "parts/open/"
_KINDS = ("open", "stored", "keepers", "names", "hosts", "starts", "joined")
_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 3.0  # seconds


class Slot(Record, frozen=True):
    """A save whose parts are coming in. The first host that has one opens it."""

    id: Annotated[str, Meta(pattern="^[0-9a-f]+$")]
    run: Text
    unit: Text  # the folder's name, or the step of per-rank files
    step: int | None
    nodes: Annotated[int, Meta(ge=1, le=10**6)]
    arrival: Count
    since: Count  # it was saved in one of the starts from `since` to `until`
    until: Count
    saved_at: float  # both by the opener's clock
    opened_at: float
    flaw: str | None = None  # all parts were in, and this is why they are no whole save
    shape: str | None = None  # of its files, if the flaw is only that it seems to lack some
    extends: str | None = None  # the slot that became a version before a host had all its files
    is_given_up: bool = False
    is_done: bool = False  # its manifests are written
    lenders: tuple[str, ...] = ()  # the versions whose pieces its parts may use
    stored_as: Text | None = None  # the run's home; else that is `run`

    @property
    def home(self) -> Home:
        return Home(self.stored_as or self.run)

    def version_of(self, name: str) -> str:
        return short_hash(self.id, name)

    def prefix_of(self, name: str) -> str:
        return data_prefix(self.home, name, self.version_of(name))

    def prefixes_of(self, name: str) -> tuple[str, str]:
        """Of its files and of its pieces."""
        files = self.prefix_of(name)
        return files, f"{pieces_prefix(files)}{self.version_of(name)}/"


class Part(Record, frozen=True):
    """Written when all of a host's files are stored."""

    host: Text
    path: Text
    since: Count
    until: Count
    saved_at: float
    stamp: str  # of the host's files
    files: list[tuple[Text, FileRecord]]  # those that it stored, each with its checkpoint's name
    borrowed: list[tuple[Text, str]]  # path and digest of those that another host stores
    lenders: tuple[str, ...] = ()  # those of the slot's that it may have used


class Keeper(Record, frozen=True):
    """Who stores a file that several hosts may have."""

    node: Count
    digest: str


class Held(Record, frozen=True):
    """What a host knows of a share on its disk."""

    stamp: str
    files: list[tuple[str, Role, int, int]]  # path, role, size and mtime
    since: Count
    until: Count | None = None  # set when the host resumes
    slot: str | None = None  # that it was sent to
    versions: tuple[str, ...] = ()
    is_outdated: bool = False  # the disk has other files by now, which are yet to be sent
    leftovers: tuple[tuple[str, int], ...] = ()  # path and mtime of an earlier attempt's files


class Host(Record, frozen=True):
    """One folder of one node."""

    start: Count = 0  # the last that it has joined
    arrival: Count = 0  # the run's newest when this was written
    clock_offset: float = 0.0  # of its files' times against the other hosts'
    shares: dict[str, Held] = {}  # noqa: RUF012 - msgspec copies it


class Start(Record, frozen=True):
    """What the hosts resume from, as the first to ask has decided."""

    number: Count
    nodes: Count
    versions: tuple[str, ...]  # none for a start from scratch
    arrival: Count  # what was saved before it arrives no later than this
    orders: str  # a digest of the rollbacks and rulings at the time
    launch: str
    at: float  # by the clock of the host that decided
    full: tuple[Count, ...] = ()  # the last of the earlier starts that every node joined


class Parts:
    """One run's records."""

    def __init__(self, store: Store, run: str, home: Home) -> None:
        self.store, self.run, self.home, self._token = store, run, home, run_token(home)

    @classmethod
    def of(cls, ledger: Ledger) -> "Parts":
        return cls(ledger.store, ledger.run, ledger.home)

    def everything(self) -> dict[str, int]:
        """Sizes by key, the slots first."""
        listings = in_parallel(self.store.list, [self._folder(kind) for kind in _KINDS])
        return {key: size for each in listings for key, size in each.items()}

    def _folder(self, kind: str, *below: object) -> str:
        return "".join(f"{name}/" for name in ("parts", kind, self._token, *below))

    def _names(self, kind: str, *below: object) -> list[str]:
        prefix = self._folder(kind, *below)
        return sorted(k.removeprefix(prefix).removesuffix(".json") for k in self.store.list(prefix))

    def _read(self, folder: str, name: object, shape: type[T]) -> T | None:
        return decode_or_none(self.store.get(f"{folder}{name}.json"), shape)

    def _write(self, folder: str, name: object, record: object) -> None:
        access = self.store.access(f"{run_prefix(self.home)}{META}/")
        self.store.put(f"{folder}{name}.json", encode(record), access)

    def slot(self, slot_id: str) -> Slot | None:
        slot = self._read(self._folder("open"), slot_id, Slot)
        if slot is None or (slot.id, slot.home) != (slot_id, self.home):
            return None
        return replace(slot, run=self.run, stored_as=self.home)  # it may have been renamed

    def slots(self) -> list[Slot]:
        return [slot for slot in in_parallel(self.slot, self._names("open")) if slot]

    def write_slot(self, slot: Slot) -> None:
        self._write(self._folder("open"), slot.id, slot)

    def age_of(self, slot: Slot) -> float:
        return self.store.age(f"{self._folder('open')}{slot.id}.json")

    def close(self, slot: Slot) -> None:
        """The slot goes last, so that what a kill leaves is found again."""
        keepers = [slot.id + name for name in self._names("keepers", slot.id)]
        locks = [self.lock_name(about) for about in (slot.id, *keepers)]
        locks += [self.lock_name(slot.id, node) for node in range(slot.nodes)]
        self.store.delete(map(lock_key, locks))  # what they guard is over, so none must hold
        for kind in ("stored", "keepers", "names"):
            self.store.delete(self.store.list(self._folder(kind, slot.id)))
        self.store.delete([f"{self._folder('open')}{slot.id}.json"])

    def announce(self, slot: Slot, node: int, names: Iterable[str]) -> None:
        """Before any data, so that it can be found if the part never comes."""
        self._write(self._folder("names", slot.id), node, sorted(names))

    def announced(self, slot: Slot) -> set[str]:
        folder = self._folder("names", slot.id)
        lists = in_parallel(
            lambda n: self._read(folder, n, list[str]), self._names("names", slot.id)
        )
        return {name for each in lists for name in each or ()}

    def senders(self, slot: Slot) -> set[int]:
        """The nodes that have begun to send."""
        return {int(name) for name in self._names("names", slot.id) if name.isdecimal()}

    def nodes_in(self, slot: Slot) -> set[int]:
        return {int(name) for name in self._names("stored", slot.id) if name.isdecimal()}

    def part(self, slot: Slot, node: int) -> Part | None:
        return self._read(self._folder("stored", slot.id), node, Part)

    def write_part(self, slot: Slot, node: int, part: Part) -> None:
        self._write(self._folder("stored", slot.id), node, part)

    def withdraw(self, slot: Slot, nodes: Iterable[int]) -> None:
        self.store.delete(f"{self._folder('stored', slot.id)}{node}.json" for node in nodes)

    def keeper(self, slot: Slot, path: str) -> Keeper | None:
        return self._read(self._folder("keepers", slot.id), short_hash(path), Keeper)

    def about_keeper(self, slot: Slot, path: str) -> str:
        """For `agree`."""
        return slot.id + short_hash(path)

    def write_keeper(self, slot: Slot, path: str, keeper: Keeper) -> Keeper:
        self._write(self._folder("keepers", slot.id), short_hash(path), keeper)
        return keeper

    def host(self, name: str) -> Host:
        """`name` is the node's number, a dash and a hash of its folder."""
        return self._read(self._folder("hosts"), name, Host) or Host()

    def host_names(self) -> list[str]:
        return self._names("hosts")

    def write_host(self, name: str, host: Host) -> None:
        self._write(self._folder("hosts"), name, host)

    def remove_hosts(self, names: Iterable[str]) -> None:
        self.store.delete(f"{self._folder('hosts')}{name}.json" for name in names)

    def last_start(self) -> Start | None:
        return self._read(self._folder("starts"), "last", Start)

    def write_start(self, start: Start) -> None:
        self._write(self._folder("starts"), "last", start)
        if start.number > 2:
            self.store.delete(self.store.list(self._folder("joined", start.number - 2)))

    def start_age(self) -> float:
        return self.store.age(f"{self._folder('starts')}last.json")

    def joined(self, start: Start) -> list[str]:
        return self._names("joined", start.number)

    def join(self, start: Start, name: str) -> None:
        self._write(self._folder("joined", start.number), name, {})

    def lock_name(self, *about: object) -> str:
        return f"{self._token}.{short_hash(*about, size=6)}"

    def agree(
        self, about: str, find: Callable[[], T | None], make: Callable[[], T], timeout: float
    ) -> T:
        """One host makes it and the others find it. None queues for the lock, so this scales."""
        deadline, pause = time.monotonic() + timeout, _FIRST_PAUSE
        while (found := find()) is None:
            with ExitStack() as stack:
                try:
                    stack.enter_context(self.store.lock(self.lock_name(about), 0))
                except BusyError:
                    if time.monotonic() > deadline:
                        raise
                else:
                    return make() if (found := find()) is None else found
            pulse.beat(waiting=True)
            time.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)
        return found


def runs_with_parts(store: Store) -> list[str]:
    """From one listing, and one record of each such run."""
    keys = {key.removeprefix(_OPEN).partition("/")[0]: key for key in store.list(_OPEN)}
    keys = {token: key for token, key in keys.items() if not store.is_closed(key)}
    slots = in_parallel(lambda key: decode_or_none(store.get(key), Slot), keys.values())
    homes = [slot.home for slot in slots if slot]
    registry = (Registry.read(store) if homes else None) or Registry()
    return sorted(map(registry.run_at, homes))
