"""One host of a run: its folder, and what it has told the archive of that."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from ckptflow.archive.layout import short_hash
from ckptflow.archive.parts import Parts, Seat
from ckptflow.archive.records import FINISHED
from ckptflow.archive.view import read_reports
from ckptflow.errors import CkptflowError, StoreError, UsageError
from ckptflow.model.nodes import Node
from ckptflow.model.versions import Place
from ckptflow.pipeline.failures import note_outage_of_a_host
from ckptflow.runs.opening import runs_named
from ckptflow.runs.renames import finish_renames, name_now
from ckptflow.runs.search import (
    RunFolder,
    configured_source,
    empty_scan,
    require_usable,
    run_files_of,
    scan_options,
    settings_for,
)
from ckptflow.runs.shares import Share, shares_in, with_scant_shares
from ckptflow.runs.state import Run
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
    run: Run  # with its folder, which has the node

    @property
    def node(self) -> Node:
        assert self.run.node
        return self.run.node

    @property
    def of_all(self) -> Run:
        """As the archive alone shows it."""
        return replace(self.run, folder=None)

    @property
    def place(self) -> Place:
        return Place(self.run.workspace.host, self.run.scan.root)

    @cached_property
    def seat(self) -> Seat:
        found, place = LOCAL.folder_id(self.place.path), short_hash(*self.place, size=6)
        directory = short_hash(*found[:2], size=6) if found else place
        return Seat(self.node.number, self.node.total, directory, place)

    def seat_among(self, seats: Sequence[Seat]) -> Seat:
        """The number that this disk had then, which a requeue may have changed."""
        now = self.seat
        own = [s for s in seats if s.directory == now.directory or s.place == now.place]
        if then := min(own, key=lambda seat: seat.number != now.number, default=None):
            return now._replace(number=then.number, total=then.total)
        return now._replace(total=seats[0].total) if seats and now.number < seats[0].total else now

    def register(self, name: str) -> None:
        """Without a folder, since each host has another."""
        if name not in (workspace := self.run.workspace).registry().runs:
            finish_renames(workspace, workspace.registry())
            workspace.update_registry(lambda old: replace(old, runs={name: (), **old.runs}))

    @cached_property
    def parts(self) -> Parts:
        return Parts(self.run.workspace.archive, self.run.name, self.run.home)

    @cached_property
    def shares(self) -> list[Share]:
        """Only the first host answers for an export."""
        return [s for s in shares_in(self.run.scan) if not (self.node.number and s.is_an_export)]


def require_name(name: str | None) -> str:
    if name is None:
        raise UsageError("--node needs --name, by which the hosts find each other's parts.")
    require_usable(name)
    return name.strip("/")


def member_at(workspace: Workspace, location: str, name: str | None, node: Node) -> Member:
    """`location` is the folder that the trainer saves into, or one above it."""
    name, folder = require_name(name), folder_of_a_host(workspace.settings, location, node)
    top, registry = LOCAL.resolve(location), workspace.registry()
    if not folder.scan.known and name not in registry.runs:
        below = [f"{top}/{each.path}" for each in runs_named(registry, name)]
        folder = folder_of_a_host(workspace.settings, _only_one(location, below) or top, node)

    def belongs(run: str) -> bool:
        """Whether the run has had this host, or another with the same path, and is not gone."""
        member = Member(Run.of(workspace, run, folder))
        ledger, start = member.run.open_ledger(), member.parts.last_start()
        paths = {report.place.path for report in read_reports(ledger)}
        joined = member.parts.joined(start.number) if start else []
        is_awaited = joined and all(seat.number != node.number for seat in joined)
        has_joined = any(seat.place == member.seat.place for seat in joined)
        is_of_it = has_joined or (node.number and (folder.scan.known or is_awaited))
        return bool(member.place.path in paths or is_of_it) and bool(
            paths or not ledger.names(FINISHED)
        )

    run = name_now(workspace, registry, name + folder.scan.root.removeprefix(top), belongs)
    return Member(Run.of(workspace, run, folder))


def sender_at(
    workspace: Workspace, location: str, name: str | None, node: Node, *, creates: bool = False
) -> Member:
    """`member_at` for an upload, whose failure `status` must show."""
    try:
        if creates and kind_at(LOCAL, location):
            workspace.create_folders()
        return member_at(workspace, location, name, node)
    except StoreError as outage:
        folder = folder_of_a_host(workspace.settings, location, node)
        run = require_name(name) + folder.scan.root.removeprefix(LOCAL.resolve(location))
        note_outage(workspace, run, node, folder, outage)
        raise


def note_outage(
    workspace: Workspace, run: str, node: Node, folder: RunFolder, error: CkptflowError
) -> None:
    for share in [each for each in shares_in(folder.scan) if not each.is_an_export][-1:]:
        note_outage_of_a_host(workspace, run, node, share.unit, share.checkpoints[0], error)


def folder_of_a_host(settings: Settings, location: str, node: Node) -> RunFolder:
    """It need not exist."""
    top, options = LOCAL.resolve(location), scan_options(settings)
    if is_uri(location):
        raise UsageError(f"{location}: all hosts see the same bucket, so leave out --node.")
    if kind_at(LOCAL, top) not in (None, "folder"):
        raise UsageError(f"{location}: with --node, name the folder that the trainer saves into.")
    scans = discover(top, replace(options, nearest=True)) if kind_at(LOCAL, top) else []
    if any(each.only for each in scans):
        raise UsageError(f"{location} is one save. With --node, name the folder above it.")
    found = {each.root: each for each in scans}
    scan = with_scant_shares(found.get(top) or empty_scan(top))
    if not scan.known and (below := _only_one(location, [r for r in found if found[r].known])):
        scan = with_scant_shares(found[below])
    if (table := configured_source(settings, scan.root)) and not table.archive:
        raise UsageError(f"{location} has archive = false, but parts only meet in the archive.")
    settings = settings_for(settings, scan.root)
    files = run_files_of(scan, settings, options) or RunFiles()
    return RunFolder(
        scan, scan.root, settings, run_files=files.taken, left_out=files.left_out, node=node
    )


def _only_one(location: str, runs: Sequence[str]) -> str | None:
    if len(runs) > 1:
        raise UsageError(f"{location} holds several runs: {some(runs)}. --node takes one.")
    return next(iter(runs), None)
