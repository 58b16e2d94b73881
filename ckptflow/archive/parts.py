"""The records through which a job's hosts put a save together without talking to each other.

They lie outside the run's `_meta/`, which every command lists.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Annotated, NamedTuple, TypeVar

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
from ckptflow.stores.base import Store
from ckptflow.stores.keys import lock_key
from ckptflow.stores.locks import BusyError
from ckptflow.stores.parallel import in_parallel
from ckptflow.values.reading import Partial

T = TypeVar("T")
STARTS_KEPT = 100
_SEAT = re.compile(r"([0-9]+)-([0-9]+)-(\w+)-(\w+)-(\w+)")
_OPEN = "parts/open/"
_KINDS = ("open", "stored", "keepers", "names", "hosts", "starts", "joined", "given-up")
_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 3.0  # seconds


class Slot(Record, frozen=True):
    """A save whose parts are coming in. The first host that has one opens it."""

    id: Annotated[str, Meta(pattern="^[0-9a-f]+$")]
    run: Text
    unit: Text  # the folder's name, or the step of per-rank files
    step: int | None
    nodes: Annotated[int, Meta(ge=1, le=10**6)]
    arrival: Count
    until: Count  # the start that it was saved in
    saved_at: float  # both by the opener's clock
    opened_at: float  # moves on when the record is written again, so that its age tells that clock
    opener: tuple[Count, str] | None = None  # its node, and which directory its folder is
    traits: str = ""  # of the store, so that not every host probes it
    unconfirmed: tuple[Count, ...] = ()  # the nodes whose parts may be of an earlier try
    flaw: str | None = None  # all parts were in, and this is why they are no whole save
    shape: str | None = None  # of its files, if the flaw is only that it seems to lack some
    extends: str | None = None  # a version that was made before a host had all its files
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
    saved_at: float
    stamp: str  # of the host's files
    files: list[tuple[Text, FileRecord]]  # those that it stored, each with its checkpoint's name
    borrowed: list[tuple[Text, str]]  # path and digest of those that another host stores
    lenders: tuple[str, ...] = ()  # those of the slot's that it may have used
    # By the clock of the slot's opener. Parts are of one try if each was still the host's last
    # word when all the others had been written.
    written_at: float = 0.0
    current_at: float | None = None
    replaces: float = 0.0  # its try began after this
    left_out: tuple[Text, ...] = ()  # files that an earlier try has left there
    mates: tuple[Count, ...] = ()  # the nodes that share its folder
    disk: tuple[str, str] = ("", "")  # as in `Seat`
    read: dict[Text, Partial] = {}  # noqa: RUF012 - msgspec copies it; values by checkpoint


class Keeper(Record, frozen=True):
    """Who stores a file that several hosts may have."""

    node: Count
    digest: str


class Seat(NamedTuple):
    """Which node a host was in one start."""

    number: int
    total: int
    directory: str  # equal for hosts that share their folder
    place: str  # of its host's name and its path, which outlast a reboot
    mark: str = "joined"  # or late, or ready


class Start(Record, frozen=True):
    """What the hosts resume from, as the first to ask has decided."""

    number: Count
    nodes: Count
    versions: tuple[str, ...]  # none for a start from scratch
    arrival: Count  # what was saved before it arrives no later than this
    orders: str  # a digest of the rollbacks and rulings at the time
    launch: str
    at: float  # by the clock of the host that decided
    by_exec: bool = False
    repeats: bool = False  # the start before it, whose hosts may go on as they are
    earlier: tuple[float, ...] = ()  # the times of the last starts before it, by that clock
    only_for: dict[str, Count] = {}  # noqa: RUF012 - the versions that one node alone needs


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
        access = self.store.permissions.access(f"{run_prefix(self.home)}{META}/")
        self.store.put(f"{folder}{name}.json", encode(record), access)

    def slot(self, slot_id: str) -> Slot | None:
        slot = self._read(self._folder("open"), slot_id, Slot)
        if slot is None or (slot.id, slot.home) != (slot_id, self.home):
            return None
        return replace(slot, run=self.run, stored_as=self.home)  # it may have been renamed

    def glance(self) -> dict[str, int]:
        """One request. It differs once a slot was opened, judged or closed."""
        return self.store.list(self._folder("open"))

    def slots(self) -> list[Slot]:
        return [slot for slot in in_parallel(self.slot, self._names("open")) if slot]

    def write_slot(self, slot: Slot) -> None:
        self._write(self._folder("open"), slot.id, slot)

    def update(self, slot: Slot, **changes: object) -> None:
        self.write_slot(replace(slot, opened_at=slot.opened_at + self.age_of(slot), **changes))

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

    def give_up(self, slot: Slot) -> None:
        """For good: a host that still has its share does not open it again."""
        self._write(self._folder("given-up"), short_hash(slot.unit, slot.until), {})
        self.write_slot(replace(slot, is_given_up=True))

    def was_given_up(self, unit: str, start: int) -> bool:
        return bool(self.store.head(f"{self._folder('given-up')}{short_hash(unit, start)}.json"))

    def is_being_sent(self, slot: Slot) -> bool:
        """A host holds a lock for as long as it sends its part."""
        try:
            for node in self.senders(slot).intersection(self.awaited(slot)):
                with self.store.lock(self.lock_name(slot.id, node), 0):
                    pass
        except BusyError:
            return True
        return False

    def announce(self, slot: Slot, node: int, names: Iterable[str]) -> None:
        """Before any data, so that it can be found if the part never comes."""
        self._write(self._folder("names", slot.id), node, sorted(names))

    def has_announced(self, slot: Slot, node: int) -> bool:
        return self._read(self._folder("names", slot.id), node, list[str]) is not None

    def announced(self, slot: Slot) -> set[str]:
        folder = self._folder("names", slot.id)
        lists = in_parallel(
            lambda n: self._read(folder, n, list[str]), self._names("names", slot.id)
        )
        return {name for each in lists for name in each or ()}

    def senders(self, slot: Slot) -> set[int]:
        """The nodes that have begun to send, or are going to."""
        return {int(name) for name in self._names("names", slot.id) if name.isdecimal()}

    def awaited(self, slot: Slot) -> list[int]:
        stored = {*self._names("stored", slot.id)}
        return [node for node in range(slot.nodes) if str(node) not in stored]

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

    def last_start(self) -> Start | None:
        return self._read(self._folder("starts"), "last", Start)

    def write_start(self, start: Start) -> None:
        self._write(self._folder("starts"), "last", start)
        if (old := start.number - STARTS_KEPT) > 0:
            self.store.delete(self.store.list(self._folder("joined", old)))

    def start_age(self) -> float:
        return self.store.age(f"{self._folder('starts')}last.json")

    def joined(self, start: int) -> list[Seat]:
        found = filter(None, map(_SEAT.fullmatch, self._names("joined", start)))
        return [Seat(int(each[1]), int(each[2]), *each.groups()[2:]) for each in found]

    def join(self, start: Start, seat: Seat) -> None:
        self._write(self._folder("joined", start.number), "-".join(map(str, seat)), {})

    def seats(self, start: int, total: int) -> list[Seat]:
        """Those that have joined it, and for the other numbers those that were taken over."""
        seats = self.joined(start) if start else []
        numbers = {seat.number for seat in seats}
        if len(numbers) < total:
            kept = self._read(self._folder("joined", start), "kept", list[Seat]) or []
            seats += [seat for seat in kept if seat.number not in numbers]
        return seats

    def keep_seats(self, start: int, seats: Sequence[Seat]) -> None:
        """From the start that it repeats or, before the first, from the last whole save."""
        self._write(self._folder("joined", start), "kept", seats)

    def lock_name(self, *about: object) -> str:
        return f"{self._token}.{short_hash(*about, size=6)}"

    def agree(
        self, about: str, find: Callable[[], T | None], make: Callable[[], T], timeout: float
    ) -> T:
        """One host makes it and the others find it. None queues for the lock, so this scales."""
        import tenacity

        def attempt() -> T:
            if (found := find()) is not None:
                return found
            pulse.beat(waiting=True)
            with self.store.lock(self.lock_name(about), 0):
                return make() if (found := find()) is None else found

        return tenacity.Retrying(
            stop=tenacity.stop_after_delay(timeout),
            wait=tenacity.wait_exponential(_FIRST_PAUSE, _LONGEST_PAUSE),
            retry=tenacity.retry_if_exception_type(BusyError),
            reraise=True,
        )(attempt)


def runs_with_parts(store: Store) -> list[str]:
    """From one listing, and one record of each such run."""
    keys = {key.removeprefix(_OPEN).partition("/")[0]: key for key in store.list(_OPEN)}
    keys = {token: key for token, key in keys.items() if not store.permissions.is_closed(key)}
    slots = in_parallel(lambda key: decode_or_none(store.get(key), Slot), keys.values())
    homes = [slot.home for slot in slots if slot]
    registry = (Registry.read(store) if homes else None) or Registry()
    return sorted(map(registry.run_at, homes))
