"""A run's history: what the catalog keeps, and the views of disk and archive merged into it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ckptflow.model.findings import Finding
from ckptflow.model.saves import Pointer, Problem, RunProblem, Save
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
    """A deliberate return to earlier saves. It holds until something newer than `newest` exists."""

    versions: tuple[tuple[str, str], ...]  # name and version
    newest: float
    path: str  # the folder that was rolled back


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


@dataclass(frozen=True, slots=True, kw_only=True)
class DiskView:
    """What a folder holds now, each save with the version that it was found to be."""

    place: Place
    saves: Sequence[tuple[str, Save]]
    pointers: Sequence[Pointer] = ()
    linked: tuple[str, ...] = ()
    problems: Sequence[RunProblem] = ()
    only: str | None = None
    elsewhere: frozenset[str] = frozenset()  # versions that another folder still has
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
    rollback: Rollback | None = None
    finished_at: float | None = None
    unreadable: Mapping[str, str] = field(default_factory=dict)  # kind of record -> the message
