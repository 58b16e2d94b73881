"""The archive's format version, its list of runs, and the folders that each is saved into."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from ckptflow.archive.codec import decode_or_none, encode
from ckptflow.archive.layout import (
    FORMAT_KEY,
    FORMAT_VERSION,
    REGISTRY_KEY,
    require_known_format,
)
from ckptflow.archive.records import FormatRecord, PlaceRecord, RegistryRecord, RunRecord
from ckptflow.errors import RebuildableError, UsageError
from ckptflow.model.saves import FolderId
from ckptflow.model.versions import Place
from ckptflow.stores.base import Store
from ckptflow.text import near_names

_DIRECTORIES_KEPT = 16


def format_of(store: Store) -> int | None:
    """None if there is no archive yet. One of a newer format is refused."""
    if (data := store.get(FORMAT_KEY)) is None:
        return None
    record = decode_or_none(data, FormatRecord)
    require_known_format(record and record.format_version, store.uri(FORMAT_KEY))
    return record.format_version if record else None


def archive_exists(store: Store) -> bool:
    return format_of(store) is not None


def create_archive(store: Store, version: int = FORMAT_VERSION) -> None:
    store.put(FORMAT_KEY, encode(FormatRecord(version)))


@dataclass(frozen=True, slots=True)
class Registry:
    runs: Mapping[str, tuple[Place, ...]] = field(default_factory=dict)  # the last is its home
    wanted: Mapping[str, str] = field(default_factory=dict)  # run -> the name it could not have
    # The directories that each run was seen in, oldest first; also those that were replaced.
    directories: Mapping[str, tuple[tuple[Place, FolderId], ...]] = field(default_factory=dict)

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
        )

    def write(self, store: Store) -> None:
        runs = {
            name: RunRecord(
                [PlaceRecord(*place) for place in places],
                self.wanted.get(name),
                self.directories.get(name, ()),
            )
            for name, places in sorted(self.runs.items())
        }
        store.put(REGISTRY_KEY, encode(RegistryRecord(runs)))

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
        if run not in self.runs:
            raise UsageError(f"{archive} has no run {run!r}. {near_names(run, self.runs)}")
