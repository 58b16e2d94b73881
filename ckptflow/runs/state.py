"""The two values that commands and stages work on: which run, and what is known of it."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ckptflow.archive.layout import Home
from ckptflow.archive.ledger import Ledger
from ckptflow.archive.snapshots import Snapshot
from ckptflow.catalog.last_pass import LastPass, read_last_pass
from ckptflow.catalog.run_tables import RunTables
from ckptflow.errors import DamagedObjectError, Errors
from ckptflow.model.findings import Finding
from ckptflow.model.forks import Origin
from ckptflow.model.history import ArchiveView, DiskView, History, UploadFailure
from ckptflow.model.nodes import Node
from ckptflow.model.versions import Group, Place, Version
from ckptflow.rules.selection import Selection, select
from ckptflow.runs.search import RunFolder
from ckptflow.runs.workspace import Workspace
from ckptflow.scan.result import RunScan
from ckptflow.settings import Settings
from ckptflow.sources.aside import AsIfBack
from ckptflow.sources.base import FileSource


@dataclass(frozen=True, slots=True, kw_only=True)
class Run:
    """Without a `folder`, the run is handled from the archive and the catalog alone."""

    workspace: Workspace
    name: str
    settings: Settings  # the workspace's, with those of the run's source laid over them
    # What is on disk is judged as of then: a long upload must not make a run look stalled.
    scanned_at: float
    folder: RunFolder | None = None
    wanted_name: str | None = None  # the name that it would have, if another run had not
    deep: bool = False  # read every byte of the saves
    in_full_pass: bool = False  # only a pass that keeps its findings raises `stalled`
    absent: Place | None = None  # its folder, if that was looked for and not found

    @classmethod
    def of(cls, workspace: Workspace, name: str, folder: RunFolder | None = None) -> "Run":
        settings, now = (folder or workspace).settings, workspace.now()
        return cls(workspace=workspace, name=name, settings=settings, scanned_at=now, folder=folder)

    @property
    def scan(self) -> RunScan:
        assert self.folder is not None
        return self.folder.scan

    @property
    def in_place(self) -> bool:
        """Whether nothing is copied from its folder, and so nothing is pruned there."""
        return self.folder is not None and self.folder.in_place

    @property
    def node(self) -> Node | None:
        return self.folder.node if self.folder else None

    @property
    def tables(self) -> RunTables:
        return RunTables(self.workspace.catalog, self.name)

    def last_pass(self) -> LastPass:
        return read_last_pass(self.workspace.catalog, self.name)

    def open_ledger(self) -> Ledger:
        return self.workspace.ledger(self.name)

    @property
    def home(self) -> Home:
        return self.workspace.home_of(self.name)


class Verdict(NamedTuple):
    """What the suite found in one series."""

    digest: str  # of the series as it was judged; empty if a part of the suite did not run
    findings: Sequence[Finding]
    by_suite: bool = True  # False: by the judges alone, which say nothing of a user's expectations


@dataclass(frozen=True, slots=True, kw_only=True)
class RunState:
    """A run's history as merged from catalog, archive and disk, with what it was merged from."""

    run: Run
    history: History
    last_pass: LastPass
    catalog_damage: DamagedObjectError | None
    ledger: Ledger
    ledger_digest: str  # of the records that `archive` reflects
    archive: ArchiveView
    disk: DiskView | None
    snapshot: Snapshot | None  # None also if the state files changed while they were read
    verdicts: Mapping[str, Verdict]  # by series
    stalls_at: float | None = None  # when the run counts as stalled, unless it saves
    failure: UploadFailure | None = None
    unrecorded_origin: Origin | None = None

    @property
    def here(self) -> set[str]:
        """The versions whose files the scan found. `on_disk` covers other folders too."""
        return self.disk.here if self.disk else set()

    @property
    def aside(self) -> frozenset[str]:
        """Those of `here` that `resume` has set aside."""
        return self.disk.aside if self.disk else frozenset()

    @property
    def in_sight(self) -> set[str]:
        """Those of `here` that a trainer would find."""
        return self.here - self.aside

    @property
    def only_has_to_rest(self) -> bool:
        """Whether a save that cannot be checked will be whole after a few quiet seconds."""
        writing = (row for row in self.history.versions if row.status == "writing")
        return any(row.id in self.here and not row.checkpoint.problems for row in writing)

    @property
    def unlogged(self) -> frozenset[Place] | None:
        """The folders whose logs have yet to be read. None without `metrics_from`."""
        run = self.run
        unread = {run.workspace.place(run.scan.origin): True} if run.folder else {}
        unread |= {each.place: each.is_unread for each in self.last_pass.logs}
        return frozenset(filter(unread.get, unread)) if run.settings.metrics_from else None

    def source_of(self, row: Version) -> FileSource:
        """Through which its files are found under their own paths."""
        scan = self.run.scan
        if row.id not in self.aside:
            return scan.source
        return AsIfBack(scan.root, [each for each in scan.aside if each.version == row.id][-1:])

    @property
    def record_errors(self) -> Errors:
        return tuple(map(DamagedObjectError, self.archive.unreadable.values()))

    def select(self, selection: Selection, here: Container[str] = ()) -> Group:
        name, commands = self.run.name, self.run.settings.commands
        return select(name, self.history, self.archive, selection, commands, here)

    def require_sound(self) -> None:
        """Nothing is deleted on the word of a history with holes in it."""
        if error := self.catalog_damage or next(iter(self.record_errors), None):
            raise error
