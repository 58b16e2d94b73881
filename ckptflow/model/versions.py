"""A version of a checkpoint, and where its files are."""

import math
from collections.abc import Container, Iterable
from itertools import groupby
from operator import attrgetter
from typing import Literal, NamedTuple

from ckptflow.model.checkpoints import FINAL_MODEL, UNKNOWN_FILES, Checkpoint, FileEntry, Mode
from ckptflow.model.health import Diagnosis
from ckptflow.model.labels import Score
from ckptflow.model.values import Health, Values

Status = Literal["complete", "writing", "broken", "listed"]
TimeSource = Literal["recorded", "mtime", "copied", "unknown"]

_TRAINING_STATE = ("optimizer", "scheduler", "rng", "state")
CLOCK_SLACK = 120.0  # seconds by which a file server's clock may well be ahead


class Place(NamedTuple):
    """A run folder."""

    host: str
    path: str


class Presence(NamedTuple):
    """A folder in which a version was seen, and whether its files are still there."""

    place: Place
    on_disk: bool


class Slimming(NamedTuple):
    """What was taken out of an archived version."""

    at: float
    dropped: tuple[tuple[FileEntry, str], ...]  # each with its digest


class Standing(NamedTuple):
    """A version's place in the tree of starts. It follows from the records, and is not stored."""

    turn: int = 0  # in the order of the whole run
    save: int = 0  # the number of its save, in that order
    needs: frozenset[str] = frozenset()  # the ranks and parts without which it is of no use
    usual: frozenset[str] = frozenset()  # the parts that it `lacked`, or all saves before it had
    previous: str | None = None  # the `save_key` of the one before it, in its series and branch
    line: int = 0  # only within a line may one save take another's place
    is_left: bool = False  # it is off the branch on which its job has saved last
    is_rolled_back: bool = False  # and a person has meant that


def rank_part(family: str, rank: int) -> str:
    return f"{family}\0{rank}"


class Version(NamedTuple):
    """One content of a checkpoint's name: a row of the `checkpoints` table."""

    id: str
    checkpoint: Checkpoint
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
    arrival: int = 0  # counts the looks at the run that found new saves
    first_seen: float | None = None  # by the clock of the host that saw it
    start: str = ""  # empty until it has been given one
    job: int = 0  # unrelated jobs that came to share the run's name differ in this
    writer: str = ""  # the folder that it was saved into, under any of its paths; if known
    save_id: str = ""  # the same for all versions of one save; if known
    lacked: tuple[str, ...] = ()  # the parts of its save that were cut short when it was archived
    values: Values | None = None  # None until someone has tried to read them
    diagnosis: Diagnosis = Diagnosis()
    compressed: bool = False
    added_bytes: int | None = None  # in the archive, if that is not its size
    inherited_bytes: int = 0  # of shared pieces that count for it, since their version is gone
    slimming: Slimming | None = None
    standing: Standing = Standing()
    scores: tuple[Score, ...] = ()
    forks: tuple[str, ...] = ()  # the runs that began from it
    is_copy: bool = False  # of a save of the run from which this one was forked

    @property
    def metrics(self) -> dict[str, float]:
        """The trainer's own, and its scores."""
        return dict(self.checkpoint.metrics) | {each.metric: each.value for each in self.scores}

    @property
    def modes(self) -> dict[str, Mode]:
        return dict(self.checkpoint.modes) | {s.metric: s.mode for s in self.scores if s.mode}

    @property
    def step(self) -> int | None:
        return self.checkpoint.step

    @property
    def series(self) -> str:
        return self.checkpoint.series

    @property
    def rank(self) -> int | None:
        return self.checkpoint.rank

    @property
    def is_unknown(self) -> bool:
        return self.checkpoint.name == UNKNOWN_FILES

    @property
    def turn(self) -> int:
        return self.standing.turn

    @property
    def part(self) -> str:
        """What it is within a save."""
        save = self.checkpoint
        return save.series if save.rank is None else rank_part(save.family or "", save.rank)

    @property
    def source_time(self) -> float:
        """When its files were written, by the file system's own clock where that is known."""
        return self.checkpoint.source_changed_at or self.saved_at or 0

    @property
    def health(self) -> Health | None:
        return self.diagnosis.health

    @property
    def is_bad(self) -> bool:
        return self.diagnosis.health == "bad"

    @property
    def is_accepted(self) -> bool:
        return self.diagnosis.is_decided and not self.is_bad

    @property
    def counts_as_good(self) -> bool:
        return self.status == "complete" and self.diagnosis.health in ("good", None)

    @property
    def is_unread(self) -> bool:
        """Whether reading its values could tell something new."""
        return self.status == "complete" and (self.values is None or self.values.is_provisional)

    @property
    def save_key(self) -> str:
        """A save to which a file was added, or from which one was taken, is still one save."""
        return self.save_id or f"{self.name}@{self.saved_at}"

    def path_within(self, file: FileEntry) -> str:
        """Without its own name, which holds its step. Empty if it is that one file."""
        inner = file.path if self.name == FINAL_MODEL else file.path.removeprefix(self.name)
        return inner.lstrip("/")

    def is_ahead(self, now: float = math.inf) -> bool:
        """Whether its time lies in the future, or did when it was first seen."""
        return (self.saved_at or 0) > min(self.first_seen or now, now) + CLOCK_SLACK

    @property
    def trusted_time(self) -> float | None:
        return None if self.is_ahead() else self.time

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
        return self.checkpoint.name

    @property
    def size(self) -> int | None:
        if size := getattr(self.checkpoint.files, "size", None):  # they are shelved
            return int(size)
        sizes = [file.size for file in self.checkpoint.files if file.size is not None]
        return sum(sizes) if sizes else None

    @property
    def stored_bytes(self) -> int | None:
        """Each object in the archive counts for one version."""
        own = (self.size or 0) if self.added_bytes is None else self.added_bytes
        return own + self.inherited_bytes if self.stored else None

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
        return (
            self.status == "complete" and self.checkpoint.resumable is not False and not self.is_bad
        )

    @property
    def nonfinite(self) -> str | None:
        return next(
            (text for kind, text in self.checkpoint.notes if kind == "nonfinite_metric"), None
        )

    @property
    def time(self) -> float | None:
        """When it was saved, if that is really known."""
        return None if self.time_source == "copied" else self.saved_at


# One version of each checkpoint of a save. A trainer is given the path of the first.
Group = list[Version]


def newest(versions: Iterable[Version]) -> Version | None:
    return max(versions, key=attrgetter("turn"), default=None)


def known_saves(versions: Iterable[Version]) -> list[Version]:
    return [row for row in versions if not row.is_unknown]


def newest_arrival(versions: Iterable[Version]) -> int:
    return max((row.arrival for row in versions if row.status == "complete"), default=0)


def branch_to(last: Version, series: Iterable[Version]) -> list[Version]:
    """That save after those of its series that led to it, each in its last version."""
    by_key, line = {row.save_key: row for row in series}, [last]
    while row := by_key.pop(line[-1].standing.previous or "", None):
        line.append(row)
    return line[::-1]


def by_series(versions: Iterable[Version]) -> dict[str, list[Version]]:
    series: dict[str, list[Version]] = {}
    for name, rows in groupby(versions, attrgetter("checkpoint.series")):
        series.setdefault(name, []).extend(rows)
    return series


def by_family(versions: Iterable[Version]) -> dict[str, list[Version]]:
    """The per-rank saves, with all the ranks of a series together."""
    families: dict[str, list[Version]] = {}
    for version in versions:
        if version.rank is not None:
            families.setdefault(version.checkpoint.family or "", []).append(version)
    return families


def sizes_and_mtimes(save: Checkpoint) -> list[tuple[str, int | None, int]]:
    return [(file.path, file.size, file.mtime_ns) for file in save.files]


def fullest_versions(versions: Iterable[Version], prefer: Container[str] = ()) -> list[Version]:
    """For each save the version that stands for it, in the order given."""
    saves: dict[str, Version] = {}

    def fullness(version: Version) -> tuple[bool, int, int, bool]:
        save = version.checkpoint
        needed = [file.mtime_ns for file in save.files if file.role in _TRAINING_STATE]
        # A file of state beside the weights may have been saved over while they stayed.
        renewed = 0 if save.is_folder else max(needed, default=0)
        return version.can_resume, len(needed), renewed, version.id in prefer

    for version in versions:
        other = saves.get(version.save_key)
        if other is None or fullness(version) >= fullness(other):
            saves[version.save_key] = version
    return list(saves.values())


def by_line(versions: Iterable[Version]) -> list[list[Version]]:
    """Each series of each line."""
    lines: dict[tuple[str, int], list[Version]] = {}
    for row in versions:
        lines.setdefault((row.series, row.standing.line), []).append(row)
    return list(lines.values())
