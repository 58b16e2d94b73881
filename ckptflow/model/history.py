"""A run's history: what the catalog keeps, and the views of disk and archive merged into it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ckptflow.model.access import OPEN, Access
from ckptflow.model.findings import Finding
from ckptflow.model.health import LateValues, Ruling, Stamp
from ckptflow.model.saves import Checkpoint, FolderId, Pointer, Problem, RunProblem
from ckptflow.model.versions import Place, Version


class Event(NamedTuple):
    id: str
    action: str
    occurred_at: float
    name: str | None = None
    version: str | None = None
    host: str | None = None
    flow_run_id: str | None = None


class Rollback(NamedTuple):
    """A deliberate return to an earlier save. It holds until the run saves again."""

    versions: tuple[tuple[str, str], ...]  # name and version; none if it undoes a rollback
    newest: float  # the time of the newest save when it was made
    path: str  # the folder that was rolled back
    everywhere: bool = False  # also for other folders that have saves of their own
    number: int = 0  # a higher one replaces a lower one
    step: int | None = None
    highest_step: int | None = None
    arrival: int | None = None  # of the newest save when it was made, if that is known
    host: str = ""
    at: float = 0.0


class Sighting(NamedTuple):
    """A save's place in the order, from when it was first seen. A manifest has it only later."""

    version: str
    stamp: Stamp
    arrival: int
    outvoted: bool


class FolderReport(NamedTuple):
    """What a run folder last told the archive of itself."""

    writer: str
    place: Place
    folder_id: FolderId | None = None  # None until it is known to belong to `job`
    job: int = 0
    versions: frozenset[str] = frozenset()  # those on its disk
    seen: int = 0  # the arrival of the run's newest save at the time
    took_over: int = 0  # it went on from other folders' saves up to this arrival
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


@dataclass(frozen=True, slots=True, kw_only=True)
class History:
    versions: tuple[Version, ...] = ()  # by series, then oldest first
    findings: tuple[Finding, ...] = ()
    events: tuple[Event, ...] = ()
    pointers: tuple[str, ...] = ()  # the names that pointer files gave when last seen
    linked: tuple[str, ...] = ()  # the names that links led to when last seen
    first_seen: float | None = None
    finished_at: float | None = None  # when the user last marked the run as finished

    @property
    def latest(self) -> list[Version]:
        return [version for version in self.versions if version.is_latest]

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
    saves: Sequence[tuple[str, Checkpoint]]
    pointers: Sequence[Pointer] = ()
    linked: tuple[str, ...] = ()
    problems: Sequence[RunProblem] = ()
    only: str | None = None
    elsewhere: frozenset[str] = frozenset()  # versions seen to be in another folder still
    amended: Mapping[str, str] = field(default_factory=dict)  # new version -> one of the same save
    duplicates: Mapping[str, str] = field(default_factory=dict)  # new version -> what it copies
    folder_id: FolderId | None = None
    aside: frozenset[str] = frozenset()  # those of `saves` that are out of the trainer's sight
    named_before: frozenset[str] = frozenset()  # those, that the pointers named until `resume`
    report: FolderReport | None = None  # how the folder stands to the run
    rollback: Rollback | None = None

    @property
    def here(self) -> set[str]:
        return {version_id for version_id, save in self.saves if not save.listed}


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
    rollbacks: Sequence[Rollback] = ()  # the newest, and the newest that holds everywhere
    folders: Sequence[FolderReport] = ()
    values: Mapping[str, LateValues] = field(default_factory=dict)  # that the history lacks
    rulings: Sequence[Ruling] = ()  # oldest first
    finished_at: float | None = None
    inherited: Mapping[str, int] = field(default_factory=dict)  # `inherited_bytes` by version
    access: Access = OPEN  # of `uncataloged`
    unreadable: Mapping[str, str] = field(default_factory=dict)  # kind of record -> the message
