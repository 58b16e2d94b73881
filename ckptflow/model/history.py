"""A run's history: what the catalog keeps, and the two kinds of news that are merged into it."""

from dataclasses import dataclass, field
from itertools import groupby
from operator import attrgetter
from typing import Literal, NamedTuple

from ckptflow.model.saves import Pointer, Problem, RunProblem, Save
from ckptflow.settings import Severity

Status = Literal["complete", "writing", "broken", "listed"]
TimeSource = Literal["recorded", "mtime", "copied", "unknown"]
# What raised a finding, and so what alone may resolve it.
Origin = Literal["disk", "archive", "history", "suite"]


class Place(NamedTuple):
    host: str
    path: str


@dataclass(slots=True)
class Version:
    """One content of a checkpoint's name: a row of the `checkpoints` table."""

    id: str
    save: Save
    status: Status
    place: Place  # the host and the run folder where it was last seen
    saved_at: float | None = None
    time_source: TimeSource = "unknown"
    on_disk: bool = False
    sequence: int | None = None  # its place in the series; None until it has been ordered
    attempt: int = 1
    is_latest: bool = False
    archive_uri: str | None = None
    archived_at: float | None = None
    expired_at: float | None = None
    pinned: bool = False
    damaged: bool = False  # `verify` found its archived copy wrong
    digests: tuple[str, ...] = ()  # one per file, once it has been archived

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


@dataclass(frozen=True, slots=True, kw_only=True)
class Finding:
    series: str | None
    name: str | None
    version: str | None
    step: int | None
    kind: str
    message: str
    origin: Origin
    severity: Severity = "warning"
    lost_seconds: float | None = None
    occurred_at: float | None = None
    first_seen: float | None = None
    resolved_at: float | None = None

    @property
    def key(self) -> tuple[str | None, str, str | None, str | None]:
        return self.series, self.kind, self.name, self.version


class Event(NamedTuple):
    id: str
    action: str
    occurred_at: float
    name: str | None = None
    version: str | None = None
    host: str | None = None
    flow_run_id: str | None = None


class Rollback(NamedTuple):
    """A deliberate return to earlier saves. It holds until something newer than `newest` exists."""

    versions: tuple[tuple[str, str], ...]  # name and version
    newest: float
    path: str  # the folder that was rolled back


@dataclass(slots=True, kw_only=True)
class History:
    versions: list[Version] = field(default_factory=list)  # by series, then oldest first
    findings: list[Finding] = field(default_factory=list)
    events: list[Event] = field(default_factory=list)
    pointers: tuple[str, ...] = ()  # the names that pointer files gave when last seen
    linked: tuple[str, ...] = ()  # the names that links led to when last seen
    first_seen: float | None = None
    finished_at: float | None = None  # when the user last marked the run as finished

    @property
    def latest(self) -> list[Version]:
        return [version for version in self.versions if version.is_latest]

    @property
    def open_findings(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.resolved_at is None]


@dataclass(frozen=True, slots=True, kw_only=True)
class Sighting:
    """What a folder holds now, each save with the version that it was found to be."""

    place: Place
    saves: list[tuple[str, Save]]
    pointers: list[Pointer] = field(default_factory=list)
    linked: tuple[str, ...] = ()
    problems: list[RunProblem] = field(default_factory=list)
    only: str | None = None
    elsewhere: frozenset[str] = frozenset()  # versions that another folder still has
    rollback: Rollback | None = None

    @property
    def here(self) -> set[str]:
        return {version_id for version_id, save in self.saves if not save.listed}


@dataclass(frozen=True, slots=True, kw_only=True)
class ArchiveFacts:
    """What the archive says of a run."""

    stored: dict[str, str] = field(default_factory=dict)  # version -> its archive_uri, if known
    news: list[Version] = field(default_factory=list)  # manifests and expiries not cataloged yet
    pinned: frozenset[str] = frozenset()
    damage: dict[str, list[Problem]] = field(default_factory=dict)
    events: list[Event] = field(default_factory=list)
    pointers: tuple[str, ...] = ()  # of the newest snapshot
    pointed_at: float = 0.0  # when they were written
    pointed_in: Place | None = None
    linked: tuple[str, ...] = ()
    rollback: Rollback | None = None
    finished_at: float | None = None


def by_series(versions: list[Version]) -> dict[str, list[Version]]:
    series: dict[str, list[Version]] = {}
    for name, rows in groupby(versions, attrgetter("save.series")):
        series.setdefault(name, []).extend(rows)
    return series


def by_family(versions: list[Version]) -> dict[str, list[Version]]:
    """The per-rank saves, with all the ranks of a series together."""
    families: dict[str, list[Version]] = {}
    for version in versions:
        if version.save.rank is not None:
            families.setdefault(version.save.family or "", []).append(version)
    return families


def sizes_and_mtimes(save: Save) -> list[tuple[str, int | None, int]]:
    return [(file.path, file.size, file.mtime_ns) for file in save.files]


def finding_on(
    version: Version, kind: str, message: str, origin: Origin, lost_seconds: float | None = None
) -> Finding:
    return Finding(
        series=version.save.series,
        name=version.name,
        version=version.id,
        step=version.save.step,
        kind=kind,
        message=message,
        origin=origin,
        lost_seconds=lost_seconds,
        occurred_at=version.time,
    )
