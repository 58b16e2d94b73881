"""One host of a run: its folder, and what it has told the archive of that."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from ckptflow.archive.layout import short_hash
from ckptflow.archive.parts import Host, Parts
from ckptflow.archive.view import write_folder_report
from ckptflow.errors import UsageError
from ckptflow.history.folders import newest_arrival, newest_job
from ckptflow.model.history import FolderReport
from ckptflow.model.nodes import Node
from ckptflow.model.versions import Place
from ckptflow.nodes.shares import Share, shares_in
from ckptflow.runs.search import RunFolder, empty_scan, require_usable, scan_options, settings_for
from ckptflow.runs.starts import runs_named
from ckptflow.runs.state import Run, RunState
from ckptflow.runs.surveying import run_files_of
from ckptflow.runs.workspace import Workspace
from ckptflow.scan.discovery import discover
from ckptflow.sources.base import kind_at
from ckptflow.sources.locations import LOCAL
from ckptflow.text import some

WRITER = "nodes"  # all hosts together are one folder of the run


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
        return Parts(self.run.workspace.archive, self.run.name)

    @cached_property
    def shares(self) -> list[Share]:
        """Only the first host answers for an export."""
        found = shares_in(self.folder.scan)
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
        others = newest_arrival(version for version in versions if version.writer != WRITER)
        report = FolderReport(WRITER, self.place, None, newest_job(versions), held, 0, others)
        if report not in (each._replace(seen=0) for each in state.archive.folders):
            write_folder_report(state.ledger, report._replace(seen=newest_arrival(versions)))


def member_at(workspace: Workspace, location: str, name: str | None, node: Node) -> Member:
    """`location` is the folder that the trainer saves into, or the one above it."""
    if name is None:
        raise UsageError("--node needs --name, by which the hosts find each other's parts.")
    require_usable(name)
    name, top = name.strip("/"), LOCAL.resolve(location)
    if "://" in location or kind_at(LOCAL, top) not in (None, "folder"):
        raise UsageError(f"{location}: with --node, name the folder that the trainer saves into.")
    options = scan_options(workspace.settings, nearest=True)
    scans = discover(top, options) if kind_at(LOCAL, top) else []
    scan = next((each for each in scans if each.root == top), None) or empty_scan(top)
    if not shares_in(scan):
        known = runs_named(registry, name) if name not in (registry := workspace.registry()).runs else []
        below = {f"{top}/{each.path}": empty_scan(f"{top}/{each.path}") for each in known}
        below |= {each.root: each for each in scans if each.saves and not each.only}
        if len(below) > 1 or any(each.only for each in scans):
            found = some(below) or "a single save"
            raise UsageError(f"{location} is no one run's folder ({found}). --node needs that.")
        scan = next(iter(below.values()), scan)
    settings = settings_for(workspace.settings, scan.root)
    files = run_files_of(scan, settings, options)
    folder = RunFolder(scan, scan.root, settings, run_files=files)
    run = Run(
        workspace=workspace,
        name=name + scan.root.removeprefix(top),
        settings=settings,
        scanned_at=workspace.now(),
    )
    return Member(run, node, folder)
