"""A run's history: what the catalog keeps, and the views of disk and archive merged into it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

from ckptflow.model.access import OPEN, Access
from ckptflow.model.checkpoints import Checkpoint, FolderId, Pointer, Problem, RunProblem
from ckptflow.model.findings import Finding
from ckptflow.model.forks import Origin
from ckptflow.model.health import LateValues, Ruling, Stamp
from ckptflow.model.labels import Naming, Score
from ckptflow.model.saves import Save, saves_of
from ckptflow.model.starts import Start
from ckptflow.model.versions import Group, Place, Version


class Event(NamedTuple):
    id: str
    action: str
    occurred_at: float
    name: str | None = None
    version: str | None = None
    host: str | None = None
    flow_run_id: str | None = None


@dataclass(frozen=True, slots=True)
class RollbackNote:
    """What `restore --step` leaves in a folder, for commands that have no record of it."""

    versions: tuple[tuple[str, str], ...]  # name and version
    newest: float  # the time of the newest save when it was made
    at: float = 0.0


class Sighting(NamedTuple):
    """A save's start, from when it was first seen. A manifest has it only later."""

    version: str
    stamp: Stamp
    arrival: int
    start: str


class FolderReport(NamedTuple):
    """What a run folder last told the archive of itself."""

    writer: str
    place: Place
    folder_id: FolderId | None = None
    versions: frozenset[str] = frozenset()  # those on its disk
    seen: int = 0  # the arrival of the run's newest save at the time
    sightings: frozenset[Sighting] = frozenset()


@dataclass(frozen=True, slots=True, kw_only=True)
class UploadFailure:
    run: str
    host: str
    saves: dict[str, str]  # the names of those left unsent, by version or by sighting
    error: str
    since: float  # the first of the tries that failed
    at: float  # the last
    only_for: str | None = None  # the run's name is a guess, which holds if this is its folder
    node: int | None = None


class Choice(NamedTuple):
    """The save that a folder goes on from."""

    group: Group
    why: Literal["newest", "pointer", "rollback"] = "newest"
    rival: Version | None = None  # in a tie, the save that may as well be the latest


@dataclass(frozen=True, kw_only=True)
class History:
    versions: tuple[Version, ...] = ()  # by series, then oldest first
    findings: tuple[Finding, ...] = ()
    events: tuple[Event, ...] = ()
    pointers: tuple[str, ...] = ()  # the names that pointer files gave when last seen
    linked: tuple[str, ...] = ()  # the names that links led to when last seen
    first_seen: float | None = None
    finished_at: float | None = None  # when the user last marked the run as finished
    starts: tuple[Start, ...] = ()  # oldest first
    counts_anew: bool = False  # a person has said that its trainer does, at each start
    ignored: Mapping[str, Version] = field(default_factory=dict)  # by the start that ignored it
    rivals: tuple[Start, ...] = ()  # the starts that save at the same time
    origin: Origin | None = None  # if it is a fork
    namings: tuple[Naming, ...] = ()  # oldest first
    # With `metrics_from`: the folders whose logs have yet to be read.
    unlogged: frozenset[Place] | None = None
    choice: Choice = field(default_factory=lambda: Choice([]))

    @property
    def latest(self) -> Group:
        return self.choice.group

    @cached_property
    def saves(self) -> list[Save]:
        """Oldest first."""
        return saves_of(self.versions)

    @cached_property
    def version(self) -> Callable[[str], Version | None]:
        return {row.id: row for row in self.versions}.get

    def begins_the_fork(self, start: Start) -> bool:
        if self.origin is None:
            return False
        if start.parent is None:
            return not any(row.is_copy and row.start == start.id for row in self.versions)
        return bool((parent := self.version(start.parent.version)) and parent.is_copy)

    def save_of(self, row: Version) -> Save:
        return self.saves[row.standing.save]

    @property
    def open_findings(self) -> tuple[Finding, ...]:
        return tuple(finding for finding in self.findings if finding.resolved_at is None)

    @property
    def unacknowledged(self) -> tuple[Finding, ...]:
        """The open findings that people are told of. Rules go by all open ones."""
        return tuple(finding for finding in self.open_findings if not finding.acknowledged_at)

    @property
    def unacknowledged_stretches(self) -> list[Version]:
        """The first save of each stretch of sick ones, even before the suite has raised it."""
        closed = {(f.version, f.message) for f in self.open_findings if f.acknowledged_at}
        firsts = (row for row in self.versions if row.diagnosis.finding)
        return [row for row in firsts if (row.id, row.diagnosis.finding) not in closed]


@dataclass(frozen=True, slots=True, kw_only=True)
class DiskView:
    """What a folder holds now, each save with the version that it was found to be."""

    place: Place
    checkpoints: Sequence[tuple[str, Checkpoint]]
    pointers: Sequence[Pointer] = ()
    linked: tuple[str, ...] = ()
    problems: Sequence[RunProblem] = ()
    only: str | None = None
    elsewhere: frozenset[str] = frozenset()  # versions seen to be in another folder still
    amended: Mapping[str, str] = field(default_factory=dict)  # new version -> one of the same save
    duplicates: Mapping[str, str] = field(default_factory=dict)  # new version -> what it copies
    folder_id: FolderId | None = None
    aside: frozenset[str] = (
        frozenset()
    )  # those of `checkpoints` that are out of the trainer's sight
    rested: frozenset[str] = frozenset()  # those that cannot be checked, and pass for whole
    named_before: frozenset[str] = frozenset()  # those, that the pointers named until `resume`
    report: FolderReport | None = None  # how the folder stands to the run
    rollback: RollbackNote | None = None
    pointed_at: float = 0.0  # when the pointers were written

    @property
    def here(self) -> set[str]:
        return {version_id for version_id, save in self.checkpoints if not save.listed}


@dataclass(frozen=True, slots=True, kw_only=True)
class ArchiveView:
    """What the archive says of a run."""

    stored: Mapping[str, str] = field(default_factory=dict)  # version -> its archive_uri, if known
    uncataloged: Sequence[Version] = ()  # from manifests and expiries that the history lacks
    pinned: frozenset[str] = frozenset()
    damage: Mapping[str, Sequence[Problem]] = field(default_factory=dict)
    events: tuple[Event, ...] = ()
    pointers: tuple[str, ...] = ()  # of the newest snapshot
    pointed_at: float = 0.0  # when they were written
    pointed_in: Place | None = None
    linked: tuple[str, ...] = ()
    starts: Sequence[Start] = ()
    folders: Sequence[FolderReport] = ()
    values: Mapping[str, LateValues] = field(default_factory=dict)  # that the history lacks
    rulings: Sequence[Ruling] = ()  # oldest first
    scores: Mapping[str, Sequence[Score]] = field(default_factory=dict)  # by `save_key` or id
    namings: Sequence[Naming] = ()  # oldest first
    origin: Origin | None = None
    forks: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # by version
    finished_at: float | None = None
    inherited: Mapping[str, int] = field(default_factory=dict)  # `inherited_bytes` by version
    access: Access = OPEN  # of `uncataloged`
    unreadable: Mapping[str, str] = field(default_factory=dict)  # kind of record -> the message
