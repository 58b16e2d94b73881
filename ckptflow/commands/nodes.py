"""`archive`, `resume` and `prune` for one host of several."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ckptflow.archive.parts import Start
from ckptflow.commands.readying import Resume
from ckptflow.commands.retention import Choice, retain_found
from ckptflow.commands.run_to_resume import Meant, Target
from ckptflow.errors import CkptflowError, Errors, UsageError
from ckptflow.hosts.member import Member, member_at, sender_at
from ckptflow.hosts.own_files import restore_own_files
from ckptflow.hosts.sending import Sent, send_shares
from ckptflow.hosts.starts import call_off, is_a_mate_ready, join_start, mark_ready
from ckptflow.log import log
from ckptflow.model.nodes import Node
from ckptflow.model.starts import Launch
from ckptflow.model.starts import Start as Recorded
from ckptflow.model.versions import Group, Version
from ckptflow.notify.at_exit import announce_at_exit
from ckptflow.notify.outbox import Outbox
from ckptflow.pipeline.fetch import Restored, access_of_folder, fetch
from ckptflow.pipeline.parse import load_run, put_back_leftovers
from ckptflow.pipeline.pending import Pending, pending_saves
from ckptflow.pipeline.results import PassResult, RunResult
from ckptflow.rules.selection import trainers_best
from ckptflow.runs.loading import load
from ckptflow.runs.locating import Below, Located
from ckptflow.runs.renames import refuse_a_former_name
from ckptflow.runs.reporting import report_folder
from ckptflow.runs.state import RunState
from ckptflow.runs.workspace import Workspace
from ckptflow.sources.base import kind_at
from ckptflow.sources.locations import LOCAL
from ckptflow.sources.uris import as_location
from ckptflow.stores.permissions import restrict
from ckptflow.text import some
from ckptflow.workdir.locking import FolderLock
from ckptflow.workdir.moving import prepare_folder
from ckptflow.workdir.pruning import put_back

_POLL = 1.0  # seconds


@dataclass(frozen=True, slots=True)
class ArchivedPart:
    sent: Sent
    pending: Sequence[Pending]
    errors: Errors


def one_folder(sources: Sequence[str]) -> str:
    if len(sources) != 1:
        raise UsageError("With --node, give the one folder that the trainer saves into.")
    return as_location(sources[0])


def reasons_for_alarm(sent: Sent, node: Node) -> Errors:
    """None if this host's newest part is stored."""
    if sent.errors or sent.newest not in sent.unsent:
        return tuple(sent.errors)
    reason = sent.unsent[sent.newest]
    return (CkptflowError(f"{sent.run}: {sent.newest} of {node} was not archived: {reason}."),)


def archive(
    workspace: Workspace, location: str, name: str | None, node: Node, wait: float = 0
) -> ArchivedPart:
    """Done once this host's own part is stored."""
    deadline, sent = time.monotonic() + wait, None
    while sent is None or (sent.may_settle and not sent.errors and time.monotonic() < deadline):
        time.sleep(_POLL if sent else 0)
        member, before = sender_at(workspace, location, name, node, creates=True), sent
        if not member.run.scan.checkpoints:
            raise UsageError(f"{location}: holds no part of a checkpoint.")
        if member.run.settings.on_archived:
            Outbox(workspace).begin(load(member.of_all))
        sent = send_shares(member)
        sent.stored |= before.stored if before else {}
    if sent.errors or not (slots := sent.slots):
        return ArchivedPart(sent, (), tuple(sent.errors))
    for slot, share in sent.awaited[:1]:
        slots.see_through(slot, share, lambda: wait, lambda: time.monotonic() < deadline)
    state = load(member.of_all) if sent.completed or not node.number else slots.state
    if sent.completed or not node.number:
        announce_at_exit(workspace, [state])
        Outbox(workspace).hand_over(state)
    pending = (
        slots.pending if slots.pending and not (wait or sent.completed) else pending_saves(state)
    )
    return ArchivedPart(sent, pending, reasons_for_alarm(sent, node))


def prune(
    workspace: Workspace, location: str, name: str | None, node: Node, choose: Choice, apply: bool
) -> PassResult:
    found = PassResult([RunResult(member_at(workspace, location, name, node).run)])
    return retain_found(found.through(put_back_leftovers, load_run), choose, apply=apply)


def resume(
    given: Target,
    node: Node,
    launch: Launch,
    rank: int | None,
    fresh: bool,
    weights_only: bool,
    before: frozenset[str],
) -> Restored:
    """This host's share of the save that all hosts of this start resume from."""
    workspace, location, name = given.workspace, given.location, given.name
    member, registry = member_at(workspace, location, name, node), workspace.registry()
    root, run = member.place.path, member.run.name
    if not (fresh or member.shares):
        refuse_a_former_name(workspace, registry, run, root)
    is_new = not kind_at(LOCAL, root)
    prepare_folder(Path(root), workspace.settings.archive)
    folder = Below(root.removeprefix(given.root).lstrip("/"), run)
    meant = Meant(Located(folder, ()), registry, None, (), ())
    common = given, meant, registry, launch, folder, (), rank, fresh, weights_only, before
    alone = Resume(*common)
    # Before the folder is locked, since a host that shares it may be awaited.
    start = join_start(member, lambda state: alone.choose(state)[1], launch, before)
    return _HostResume(*common, node=node, start=start, is_new=is_new).look_until_ready()


@dataclass(kw_only=True)
class _HostResume(Resume):
    """It takes the same steps as one host alone, but the hosts choose together."""

    node: Node
    start: Start
    is_new: bool  # its folder
    own_files: Version | None = None

    def _load(self, lock: FolderLock | None) -> RunState:
        if lock:
            put_back(lock.root)
        member = member_at(self.given.workspace, self.given.location, self.given.name, self.node)
        if lock and not self.own_files:
            self.own_files = restore_own_files(member, self.registry, lock)
        return load(member.run)

    def choose(self, state: RunState) -> tuple[RunState, Group]:
        node, only_for = self.node, {} if self.node.is_renumbered else self.start.only_for
        group = [row for each in self.start.versions if (row := state.history.version(each))]
        own = [row for row in group if only_for.get(row.id, node.number) == node.number]
        ranks = sorted(row.rank for row in own if row.rank is not None)
        if self.rank is None and ranks and own == group:  # it has the other hosts' ranks too
            if node.is_renumbered and len(ranks) == node.total and self.given.needs_a_path:
                raise node.refusal(f"Each host has its own file of step {group[0].step}")
            self.rank = ranks[node.number * len(ranks) // node.total]
        if self.is_new and group:
            restrict(Path(state.run.scan.root), access_of_folder(state, own or group))
        return state, own or group

    def _to_fetch(self, state: RunState, group: Group) -> list[Version]:
        """Also what seems to be here: only its bytes show that a share is all of that save."""
        rows = [*group, *trainers_best(state.history, group)]
        return [row for row in rows if row.id not in state.aside]

    def _without_a_save(self, state: RunState, unknown: Version | None) -> Path | str | None:
        member, pending = Member(state.run), pending_saves(state)
        try:
            if pending and not self.fresh:
                run, root = state.run, state.run.scan.root
                send = run.settings.commands.hint(
                    "archive", root, name=run.name, node=self.node.flag
                )
                raise CkptflowError(
                    f"{run.name}: no save is whole in the archive: {some(map(str, pending), 3)}. "
                    f"If every host still has its part, run {send} here, and the same with its "
                    "own number on each other host. To start from scratch, give --fresh.",
                    way_on="--fresh",
                )
            return super()._without_a_save(state, self.own_files)
        except CkptflowError:
            call_off(member, self.start)
            raise

    def _make_ready(
        self, state: RunState, group: Group, wanted: Sequence[Version], lock: FolderLock
    ) -> list[Version] | None:
        if is_a_mate_ready(Member(state.run), self.start):
            return fetch(state, wanted, lock.root, lock, "set aside")
        for each in pending_saves(state) if group else ():
            if (each.slot.step or 0) > (group[0].step or 0) and not each.is_hopeless:
                log.warning(f"Passing over a newer save: {each}.")
        return super()._make_ready(state, group, wanted, lock)

    def _record(self, state: RunState, group: Group, fetched: Sequence[Version]) -> Recorded | None:
        mark_ready(Member(state.run), self.start)
        if self.node.number == 0 and group:
            report_folder(state, {*state.here, *(row.id for row in fetched)})
            for row in fetched:
                state.ledger.log(state.run.workspace.event("restored", row))
        return next((s for s in reversed(state.history.starts) if s.is_launch), None)
