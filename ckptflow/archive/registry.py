"""The list of runs, their names, and the folders that each is saved into."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import count
from typing import TypeVar

from ckptflow.archive.codec import decode_or_none, encode
from ckptflow.archive.layout import META, REGISTRY_KEY, Home, run_prefix, short_hash
from ckptflow.archive.ledger import Ledger
from ckptflow.archive.records import Kind, PlaceRecord, Record, RegistryRecord, RunRecord, Text, Top
from ckptflow.errors import RebuildableError, UsageError
from ckptflow.model.checkpoints import FolderId
from ckptflow.model.versions import Place
from ckptflow.stores.base import Store
from ckptflow.text import near_names, some


class NameRecord(Record, frozen=True):
    name: Text
    formerly: tuple[Text, ...] = ()  # oldest first


NAMES = Kind("names", NameRecord)  # numbered, and only the newest counts


def ending_of(name: str) -> str:
    """With it, a listing shows whether a run still has this name."""
    return f"-{short_hash(name)}"


def write_name(store: Store, home: Home, record: NameRecord) -> None:
    """Needs the lock of the list of runs."""
    Ledger(store, record.name, home).append(NAMES, short_hash(record.name), record)


T = TypeVar("T")
_DIRECTORIES_KEPT = 16


@dataclass(frozen=True)
class Registry:
    runs: Mapping[str, tuple[Place, ...]] = field(default_factory=dict)  # the last is its home
    wanted: Mapping[str, str] = field(default_factory=dict)  # run -> the name it could not have
    # The directories that each run was seen in, oldest first; also those that were replaced.
    directories: Mapping[str, tuple[tuple[Place, FolderId], ...]] = field(default_factory=dict)
    homes: Mapping[str, Home] = field(default_factory=dict)  # those that are not the run's name
    formerly: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # oldest first
    cataloged_as: Mapping[str, str] = field(default_factory=dict)  # while a rename is unfinished
    tops: Mapping[str, Top] = field(default_factory=dict)
    store: Store | None = field(default=None, compare=False, repr=False)  # that it was read from

    @classmethod
    def read(cls, store: Store) -> "Registry | None":
        if (data := store.get(REGISTRY_KEY)) is None:
            return None
        if (record := decode_or_none(data, RegistryRecord)) is None:
            raise RebuildableError(f"{store.uri(REGISTRY_KEY)} is damaged.")
        runs = record.runs.items()
        return cls(
            {name: tuple(Place(p.host, p.path) for p in run.places) for name, run in runs},
            {name: run.wanted for name, run in runs if run.wanted},
            {name: run.directories for name, run in runs},
            {name: Home(run.home) for name, run in runs if run.home},
            {name: run.formerly for name, run in runs if run.formerly},
            {name: run.cataloged_as for name, run in runs if run.cataloged_as},
            {name: run.top for name, run in runs if run.top},
            store,
        )

    @cached_property
    def readable(self) -> Mapping[str, tuple[Place, ...]]:
        """The runs, without other users' private ones."""
        return {run: places for run, places in self.runs.items() if not self._is_closed(run)}

    def _is_closed(self, run: str) -> bool:
        records = f"{run_prefix(self.home_of(run))}{META}/"
        return self.store is not None and self.store.permissions.is_closed(records)

    def write(self, store: Store) -> None:
        runs = {
            name: RunRecord(
                [PlaceRecord(*place) for place in places],
                self.wanted.get(name),
                self.directories.get(name, ()),
                self.homes.get(name),
                self.formerly.get(name, ()),
                self.cataloged_as.get(name),
                self.tops.get(name),
            )
            for name, places in sorted(self.runs.items())
        }
        store.put(REGISTRY_KEY, encode(RegistryRecord(runs)))

    def home_of(self, run: str) -> Home:
        """Also for a new run, which must stay clear of the keys of one that was renamed."""
        if run in self.runs or not self.homes:
            return self.homes.get(run, Home(run))
        home, others = Home(run), (Home(f"{run}-{short_hash(run, n, size=4)}") for n in count())
        while run_prefix(home) in self._prefixes:
            home = next(others)
        return home

    def run_at(self, home: Home) -> str:
        return next((run for run, own in self.homes.items() if own == home), home)

    @cached_property
    def _prefixes(self) -> set[str]:
        return {run_prefix(self.home_of(run)) for run in self.runs}

    def with_homes_from(self, before: "Registry") -> "Registry":
        """Each run that is new gets the home which the list had ready for it."""
        new = self.runs.keys() - before.runs.keys() - self.formerly.keys() - self.homes.keys()
        homes = {run: home for run in new if (home := before.home_of(run)) != run}
        return replace(self, homes={**self.homes, **homes})

    def once_named(self, name: str) -> list[str]:
        return sorted(run for run, names in self.formerly.items() if name in names)

    def stands_alone(self, name: str) -> bool:
        """Whether the name stands only for the runs that bear it, and none from their folder."""
        return any(
            top.is_alone and f"{run}/".startswith(f"{name}/") for run, top in self.tops.items()
        )

    def without(self, run: str) -> "Registry":
        def rest(entries: Mapping[str, T]) -> dict[str, T]:
            return {name: each for name, each in entries.items() if name != run}

        return Registry(
            rest(self.runs),
            rest(self.wanted),
            rest(self.directories),
            rest(self.homes),
            rest(self.formerly),
            rest(self.cataloged_as),
            rest(self.tops),
        )

    def renamed(self, old: str, new: str) -> "Registry":
        rest, home = self.without(old), self.home_of(old)
        earlier = (name for name in self.formerly.get(old, ()) if name != new)
        return Registry(
            {**rest.runs, new: self.runs[old]},
            rest.wanted,
            {**rest.directories, new: self.directories.get(old, ())},
            {**rest.homes, new: home} if home != new else rest.homes,
            {**rest.formerly, new: (*earlier, old)},
            {**rest.cataloged_as, new: old},
            {**rest.tops, new: self.tops[old]} if old in self.tops else rest.tops,
        )

    def by_place(self) -> dict[Place, str]:
        return {place: name for name, places in self.runs.items() for place in places}

    def with_places(self, owners: Mapping[Place, str], *, as_home: bool = True) -> "Registry":
        """Each of these folders belongs to that run, and no longer to another."""
        runs = {run: tuple(p for p in own if p not in owners) for run, own in self.runs.items()}
        for place, run in owners.items():
            others = runs.get(run, ())
            runs[run] = (*others, place) if as_home else (place, *others)
        return replace(self, runs=runs)

    def directory_at(self, place: Place, run: str) -> FolderId | None:
        return next(
            (id_ for at, id_ in reversed(self.directories.get(run, ())) if at == place), None
        )

    def with_directories(self, seen: Iterable[tuple[str, Place, FolderId]]) -> "Registry":
        """Each of these directories belongs to that run, and no longer to another."""
        latest = {(place.host, id_.key): (run, place, id_) for run, place, id_ in seen}
        directories = {
            run: tuple((at, id_) for at, id_ in own if (at.host, id_.key) not in latest)
            for run, own in self.directories.items()
        }
        for run, place, id_ in latest.values():
            directories[run] = (*directories.get(run, ())[-_DIRECTORIES_KEPT:], (place, id_))
        return replace(self, directories=directories)

    def require(self, run: str, archive: str) -> None:
        if run not in self.runs or self._is_closed(run):
            raise self.lack_of(run, archive)

    def lack_of(self, run: str, archive: str) -> UsageError:
        if run in self.runs:
            return UsageError(f"In {archive}, {run!r} is another user's private run.")
        renamed = self.once_named(run)
        hint = f"It was renamed to {some(renamed)}." if renamed else near_names(run, self.runs)
        return UsageError(f"{archive} has no run {run!r}. {hint}")
