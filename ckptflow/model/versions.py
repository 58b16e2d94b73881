"""A version of a checkpoint, and where its files are."""

from collections.abc import Iterable
from itertools import groupby
from operator import attrgetter
from typing import Literal, NamedTuple

from ckptflow.model.saves import Save

Status = Literal["complete", "writing", "broken", "listed"]
TimeSource = Literal["recorded", "mtime", "copied", "unknown"]


class Place(NamedTuple):
    """A run folder."""

    host: str
    path: str


class Presence(NamedTuple):
    """A folder in which a version was seen, and whether its files are still there."""

    place: Place
    on_disk: bool


class Version(NamedTuple):
    """One content of a checkpoint's name: a row of the `checkpoints` table."""

    id: str
    save: Save
    status: Status
    presence: tuple[Presence, ...]  # never empty; the folder where it was seen last comes last
    saved_at: float | None = None
    time_source: TimeSource = "unknown"
    sequence: int | None = None  # its position in the series; None until it has been ordered
    attempt: int = 1
    is_latest: bool = False
    archive_uri: str | None = None
    archived_at: float | None = None
    expired_at: float | None = None
    pinned: bool = False
    damaged: bool = False  # `verify` found its archived copy wrong
    digests: tuple[str, ...] = ()  # one per file, once it has been archived

    @property
    def on_disk(self) -> bool:
        return self._best_presence.on_disk

    @property
    def place(self) -> Place:
        """The last folder that has it or, if none has, the last that had."""
        return self._best_presence.place

    @property
    def _best_presence(self) -> Presence:
        last = self.presence[-1]
        if last.on_disk or len(self.presence) == 1:
            return last
        return next((each for each in reversed(self.presence) if each.on_disk), last)

    def off_every_disk(self) -> "Version":
        return self._replace(presence=tuple(Presence(place, False) for place, _ in self.presence))

    @property
    def name(self) -> str:
        return self.save.name

    @property
    def size(self) -> int | None:
        sizes = [file.size for file in self.save.files if file.size is not None]
        return sum(sizes) if sizes else None

    @property
    def stored(self) -> bool:
        return self.archive_uri is not None

    @property
    def restorable(self) -> bool:
        return self.archive_uri is not None and not self.damaged

    @property
    def has_manifest(self) -> bool:
        """Its content is on record, in a manifest or in the note of its expiry."""
        return self.archive_uri is not None or self.expired_at is not None

    @property
    def sound(self) -> bool:
        """It counts as a save when steps and times are judged."""
        return self.status == "complete" or self.status == "listed"

    @property
    def can_resume(self) -> bool:
        return self.status == "complete" and self.save.resumable is not False

    @property
    def nonfinite(self) -> str | None:
        return next((text for kind, text in self.save.notes if kind == "nonfinite_metric"), None)

    @property
    def time(self) -> float | None:
        """When it was saved, if that is really known."""
        return None if self.time_source == "copied" else self.saved_at


# One save of a run: a single version, or one per rank.
Group = list[Version]


def by_series(versions: Iterable[Version]) -> dict[str, list[Version]]:
    series: dict[str, list[Version]] = {}
    for name, rows in groupby(versions, attrgetter("save.series")):
        series.setdefault(name, []).extend(rows)
    return series


def by_family(versions: Iterable[Version]) -> dict[str, list[Version]]:
    """The per-rank saves, with all the ranks of a series together."""
    families: dict[str, list[Version]] = {}
    for version in versions:
        if version.save.rank is not None:
            families.setdefault(version.save.family or "", []).append(version)
    return families


def sizes_and_mtimes(save: Save) -> list[tuple[str, int | None, int]]:
    return [(file.path, file.size, file.mtime_ns) for file in save.files]
