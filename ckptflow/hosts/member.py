"""One host of a run: its folder, and what it has told the archive of that."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from ckptflow.archive.layout import short_hash
from ckptflow.archive.parts import Host, Parts
from ckptflow.archive.records import FINISHED
from ckptflow.archive.view import read_reports, write_folder_report
from ckptflow.errors import CkptflowError, StoreError, UsageError
from ckptflow.hosts.shares import Share, shares_in, with_scant_shares
from ckptflow.model.history import FolderReport
from ckptflow.model.nodes import WRITER, Node
from ckptflow.model.versions import Place, newest_arrival
from ckptflow.pipeline.failures import note_outage_of_a_host
from ckptflow.runs.opening import runs_named
from ckptflow.runs.renames import name_now
from ckptflow.runs.search import (
    RunFolder,
    configured_source,
    empty_scan,
    require_usable,
    run_files_of,
    scan_options,
    settings_for,
)
from ckptflow.runs.state import Run, RunState
from ckptflow.runs.workspace import Workspace
from ckptflow.scan.discovery import discover
from ckptflow.scan.run_files import RunFiles
from ckptflow.settings import Settings
from ckptflow.sources.base import kind_at
from ckptflow.sources.locations import LOCAL
from ckptflow.sources.uris import is_uri
from ckptflow.text import some


@dataclass(frozen=True)
class Member:
    run: Run  # without a folder: no one host's disk shows the run
    node: Node
    folder: RunFolder

    @property
    def place(self) -> Place:
        return Place(self.run.workspace.host, self.folder.scan.root)

    @property
    def name(self) -> str:
        return f"{self.node.number}-{short_hash(*self.place, size=6)}"

    @cached_property
    def parts(self) -> Parts:
        return Parts(self.run.workspace.archive, self.run.name, self.run.home)

    @cached_property
    def shares(self) -> list[Share]:
        """Only the first host answers for an export."""
        found = shares_in(self.folder.scan)
        held = self.host().shares if found else {}
        found = [each for s in found if (each := s.without_leftovers(held.get(s.unit))).checkpoints]
        return [share for share in found if not (self.node.number and share.is_an_export)]

    def host(self) -> Host:
        return self.parts.host(self.name)

    def update(self, change: Callable[[Host], Host], known: Host | None = None) -> Host:
        """With what is `known`, nothing is locked unless there is something to change."""
        if known is not None and change(known) == known:
            return known
        store, timeout = self.parts.store, self.run.settings.lock_timeout
        with store.lock(self.parts.lock_name(self.name), timeout):
            self.parts.write_host(self.name, host := change(self.host()))
        return host

    def report(self, state: RunState, host: Host) -> None:
        """The first host says for all which versions are on disk."""
        if self.node.number:
            return
        versions = state.history.versions
        held = frozenset(each for share in host.shares.values() for each in share.versions)
        # Per-rank files are a version each, and this host has only its own ranks'.
        saves = {(row.arrival, row.step) for row in versions if row.id in held}
        held |= {row.id for row in versions if (row.arrival, row.step) in saves}
        report = FolderReport(WRITER, self.place, None, held)
        if report not in (each._replace(seen=0) for each in state.archive.folders):
            write_folder_report(state.ledger, report._replace(seen=newest_arrival(versions)))


def require_name(name: str | None) -> str:
    if name is None:
        raise UsageError("--node needs --name, by which the hosts find each other's parts.")
    require_usable(name)
    return name.strip("/")


def member_at(workspace: Workspace, location: str, name: str | None, node: Node) -> Member:
    """`location` is the folder that the trainer saves into, or one above it."""
    name, folder = require_name(name), folder_of_a_host(workspace.settings, location)
    top = LOCAL.resolve(location)
    registry = workspace.registry()
    if not folder.scan.checkpoints and name not in registry.runs:
        below = [f"{top}/{each.path}" for each in runs_named(registry, name)]
        folder = folder_of_a_host(workspace.settings, _only_one(location, below) or top)
    run_name, now = name + folder.scan.root.removeprefix(top), workspace.now()

    def member_of(run: str) -> Member:
        own = Run(workspace=workspace, name=run, settings=folder.settings, scanned_at=now)
        return Member(own, node, folder)

    return member_of(name_now(workspace, registry, run_name, lambda n: _belongs(member_of(n))))


def sender_at(
    workspace: Workspace, location: str, name: str | None, node: Node, *, creates: bool = False
) -> Member:
    """`member_at` for an upload, whose failure `status` must show."""
    try:
        if creates and kind_at(LOCAL, location):
            workspace.create_folders()
        member = member_at(workspace, location, name, node)
        _ = member.shares  # it reads the host's record, which may fail too
    except StoreError as outage:
        folder = folder_of_a_host(workspace.settings, location)
        run = require_name(name) + folder.scan.root.removeprefix(LOCAL.resolve(location))
        note_outage(workspace, run, node, folder, outage)
        raise
    return member


def note_outage(
    workspace: Workspace, run: str, node: Node, folder: RunFolder, error: CkptflowError
) -> None:
    for share in [each for each in shares_in(folder.scan) if not each.is_an_export][-1:]:
        note_outage_of_a_host(workspace, run, node, share.unit, share.checkpoints[0], error)


def _belongs(member: Member) -> bool:
    """Whether the run has had this host, or another with the same path, and is not gone."""
    ledger = member.run.open_ledger()
    paths = {report.place.path for report in read_reports(ledger)}
    if not paths and ledger.names(FINISHED):
        return False
    return member.place.path in paths or member.name in member.parts.host_names()


def folder_of_a_host(settings: Settings, location: str) -> RunFolder:
    """It need not exist."""
    top, options = LOCAL.resolve(location), scan_options(settings)
    if is_uri(location):
        raise UsageError(f"{location}: all hosts see the same bucket, so leave out --node.")
    if kind_at(LOCAL, top) not in (None, "folder"):
        raise UsageError(f"{location}: with --node, name the folder that the trainer saves into.")
    scans = discover(top, replace(options, nearest=True)) if kind_at(LOCAL, top) else []
    scans = [replace(each, checkpoints=each.known) for each in scans]
    if any(each.only for each in scans):
        raise UsageError(f"{location} is one save. With --node, name the folder above it.")
    found = {each.root: each for each in scans}
    scan = with_scant_shares(found.get(top) or empty_scan(top))
    if not scan.checkpoints and (
        below := _only_one(location, [r for r in found if found[r].checkpoints])
    ):
        scan = with_scant_shares(found[below])
    if (table := configured_source(settings, scan.root)) and not table.archive:
        raise UsageError(f"{location} has archive = false, but parts only meet in the archive.")
    settings = settings_for(settings, scan.root)
    files = run_files_of(scan, settings, options) or RunFiles()
    return RunFolder(scan, scan.root, settings, run_files=files.taken, left_out=files.left_out)


def _only_one(location: str, runs: Sequence[str]) -> str | None:
    if len(runs) > 1:
        raise UsageError(f"{location} holds several runs: {some(runs)}. --node takes one.")
    return next(iter(runs), None)
