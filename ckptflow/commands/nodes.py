"""`archive`, `resume` and `prune` for one host of several."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from msgspec import structs

from ckptflow.archive.parts import Held, Host, Start
from ckptflow.commands.choosing import choose
from ckptflow.commands.fresh_start import announce_fresh_start
from ckptflow.commands.retention import Choice
from ckptflow.errors import CkptflowError, Errors, UsageError
from ckptflow.hosts.member import Member, member_at, sender_at
from ckptflow.hosts.pruning import prune_shares
from ckptflow.hosts.sending import Sent, send_shares
from ckptflow.hosts.shares import Share, shares_in
from ckptflow.hosts.starts import call_off, join_start
from ckptflow.log import log
from ckptflow.model.nodes import Node
from ckptflow.model.starts import Launch
from ckptflow.model.versions import Group, Version, newest_arrival
from ckptflow.notify.at_exit import announce_at_exit
from ckptflow.notify.outbox import Outbox
from ckptflow.pipeline.explaining import explain_choice
from ckptflow.pipeline.fetch import Restored, access_of_folder, fetch
from ckptflow.pipeline.pending import Pending, pending_saves
from ckptflow.pipeline.pointers import point_at
from ckptflow.pipeline.results import PassResult, Plan, RunResult
from ckptflow.pipeline.run_files import restore_run_files
from ckptflow.pipeline.values import read_until_sure
from ckptflow.rules.selection import trainers_best
from ckptflow.runs.disk_only import path_of
from ckptflow.runs.loading import load
from ckptflow.runs.renames import refuse_a_former_name
from ckptflow.runs.state import RunState
from ckptflow.runs.workspace import Workspace
from ckptflow.settings import Policy
from ckptflow.sources.base import kind_at
from ckptflow.sources.locations import LOCAL
from ckptflow.sources.uris import as_location
from ckptflow.stores.permissions import restrict
from ckptflow.text import some
from ckptflow.workdir.locking import folder_lock
from ckptflow.workdir.moving import prepare_folder, units
from ckptflow.workdir.pruning import put_back
from ckptflow.workdir.writers import await_quiet

_POLL = 1.0  # seconds
_STARTS_KEPT = 4  # after which a replaced host is forgotten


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
        if not member.shares:
            raise UsageError(f"{location}: holds no part of a checkpoint.")
        if member.run.settings.on_archived:
            Outbox(workspace).begin(load(member.run))
        sent = send_shares(member)
        sent.stored |= before.stored if before else {}
        sent.completed += before.completed if before else []
    if sent.errors:
        return ArchivedPart(sent, (), tuple(sent.errors))
    state = load(member.run)
    if sent.completed or not node.number:
        announce_at_exit(workspace, [state])
        Outbox(workspace).hand_over(state)
    return ArchivedPart(
        sent, pending_saves(member.parts, state.history), reasons_for_alarm(sent, node)
    )


def prune(
    workspace: Workspace,
    location: str,
    name: str | None,
    node: Node,
    policies_of: Choice,
    apply: bool,
) -> PassResult:
    member = member_at(workspace, location, name, node)
    policies = policies_of(member.run.settings)
    if policies.is_metric_typed:
        policies.require_ranking(load(member.run))
    decisions, errors = prune_shares(member, policies.prune or Policy(), apply=apply)
    plans = [Plan(member.run.name, "prune", decisions)]
    return PassResult([RunResult(member.run, errors=errors, plans=plans)])


def resume(
    workspace: Workspace,
    location: str,
    name: str | None,
    node: Node,
    launch: Launch,
    rank: int | None = None,
    *,
    fresh: bool = False,
) -> Restored:
    """This host's part of the save that all hosts of this start resume from."""
    member = member_at(workspace, location, name, node)
    found = member.folder.scan.root
    if not (fresh or member.shares):
        refuse_a_former_name(workspace, workspace.registry(), member.run.name, found)
    is_new = not kind_at(LOCAL, found)
    root = prepare_folder(Path(found), workspace.settings.archive)
    with folder_lock(root, workspace.settings.lock_timeout) as lock:
        put_back(root)
        member = member_at(workspace, location, name, node)
        start, state = join_start(member, _choose, launch)
        group = [row for each in start.versions if (row := state.history.version(each))]
        pending = pending_saves(member.parts, state.history)
        if not group:
            _begin_from_scratch(member, state, start, pending, fresh)
            _note_start(member, state, start, [])
            return Restored(member.run.name, None)
        if is_new:
            restrict(root, access_of_folder(state, group))
        rows = [*group, *trainers_best(state.history, group)]
        rows = [row for row in rows if _is_needed(state, row, node)]
        own = [row for row in group if row in rows] or group
        path = path_of(root, own, rank)
        _say_choice(member, state, own, pending)
        moving = [unit for row in rows for unit in units(row.checkpoint)]
        await_quiet(root, moving, workspace.settings.timers.writer)
        restore_run_files(state, root, Path(LOCAL.resolve(location)), own)
        fetched = fetch(state, rows, root, lock, "set aside", node=node)
        point_at(state, own, root, redirect=True)
        _note_start(member_at(workspace, location, name, node), state, start, rows)
    return Restored(member.run.name, path, fetched, chosen=own)


def _choose(state: RunState) -> Group:
    return choose(read_until_sure(state, lambda now: now.history.latest, record=True))


def _is_needed(state: RunState, row: Version, node: Node) -> bool:
    manifest = state.ledger.manifest(row.id)
    return manifest.nodes != node.total or bool(manifest.as_seen_by(node.number).objects)


def _begin_from_scratch(
    member: Member, state: RunState, start: Start, pending: Sequence[Pending], fresh: bool
) -> None:
    reasons = [str(each) for each in pending] or [f"{s.unit} is not whole" for s in member.shares]
    reasons += [f"{row.name} cannot be resumed from" for row in state.history.versions[-1:]]
    if reasons and not fresh:
        call_off(member, start)
        node, root = member.node.flag, member.folder.scan.root
        send = member.run.settings.commands.hint("archive", root, name=member.run.name, node=node)
        raise CkptflowError(
            f"{member.run.name}: no save is whole in the archive: {some(reasons, 3)}. If every "
            f"host still has its part, run {send} here, and the same with its own number on each "
            "other host. To start from scratch, give --fresh.",
            way_on="--fresh",
        )
    announce_fresh_start(
        replace(state, run=replace(state.run, folder=member.folder)),
        member.run.workspace.registry(),
    )


def _say_choice(member: Member, state: RunState, group: Group, pending: Sequence[Pending]) -> None:
    first, run = group[0], member.run
    explain_choice(state.run, state.history, group, (), fetches=True)
    step = first.step or 0
    newer = [each for each in pending if (each.slot.step or 0) > step]
    for each in newer:
        log.warning(f"Passing over a newer save: {each}.")
    known = {each.slot.unit for each in newer} | {
        v.name for v in state.history.versions if v.stored
    }
    for share in (s for s in member.shares if (s.step or 0) > step and s.unit not in known):
        log.warning(f"Passing over {share.unit}, of which no part is in the archive.")
    why = "the newest save that is whole"
    if not first.is_latest:
        why = "as decided for all hosts of this start, though a newer save has become whole since"
    log.info(
        f"Resuming {run.name} on {member.node} from {first.name}, {why}. It is in "
        f"{run.workspace.archive.uri()}."
    )


def _note_start(member: Member, state: RunState, start: Start, restored: Sequence[Version]) -> None:
    """What lies on the disk now belongs to earlier starts."""
    ids = {row.name: row.id for row in restored}
    # Nothing in a save that was just restored is a leftover.
    whole = {
        s.unit: s
        for s in shares_in(member.folder.scan)
        if all(v.name in ids for v in s.checkpoints)
    }
    on_disk = [whole.get(share.unit, share) for share in member.shares]

    def before_this_start(host: Host, share: Share) -> Held:
        held = host.shares.get(share.unit)
        held = held if held and held.stamp == share.stamp else share.noted(host.start)
        if all(save.name in ids for save in share.checkpoints):
            versions = tuple(ids[save.name] for save in share.checkpoints)
            held = structs.replace(held, slot=None, versions=versions)
        return held if held.until is not None else structs.replace(held, until=start.number - 1)

    def joined(host: Host) -> Host:
        shares = {share.unit: before_this_start(host, share) for share in on_disk}
        return Host(start.number, newest_arrival(state.history.versions), host.clock_offset, shares)

    member.report(state, member.update(joined))
    prefix, parts = f"{member.node.number}-", member.parts
    others = [
        name for name in parts.host_names() if name.startswith(prefix) and name != member.name
    ]
    parts.remove_hosts(
        name for name in others if parts.host(name).start < start.number - _STARTS_KEPT
    )
