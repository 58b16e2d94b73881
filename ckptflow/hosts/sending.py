"""Which of a host's shares are sent, and in which order."""

import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from typing import Literal

from ckptflow.archive.parts import Slot
from ckptflow.archive.snapshots import archive_snapshot
from ckptflow.errors import CkptflowError, SourceChangedError, collecting
from ckptflow.hosts.member import Member, note_outage
from ckptflow.hosts.own_files import archive_own_files
from ckptflow.hosts.readiness import Outgoing, obstacle, outgoing
from ckptflow.hosts.slots import Slots
from ckptflow.hosts.uploading import repair
from ckptflow.lineage.times import last_activity
from ckptflow.pipeline.catching import catching, say_lost, starved
from ckptflow.pipeline.failures import note_parts
from ckptflow.pipeline.run_files import archive_run_files, snapshot_is_due
from ckptflow.runs.loading import load
from ckptflow.runs.privacy import keep_private, say_withheld
from ckptflow.runs.reporting import report_folder
from ckptflow.runs.resting import Lookout
from ckptflow.runs.search import rescan
from ckptflow.runs.shares import Share

# next: the one that other hosts are sending, else the newest. last two: a host may lack the newest.
Which = Literal["all", "next", "newest", "last two", "backlog"]
_CANDIDATES = 3


@dataclass(slots=True)
class Sent:
    """Shares and saves are given by their units."""

    run: str
    slots: Slots | None = None  # as they were at the end
    stored: dict[str, int] = field(default_factory=dict)  # with their sizes
    unsent: dict[str, str] = field(default_factory=dict)  # with the reason
    awaited: list[tuple[Slot, Outgoing]] = field(default_factory=list)  # the newest first
    newest: str | None = None
    lost: Share | None = None  # the newest, if it changed during its upload
    may_settle: bool = False  # the newest is not stored, but may be being written
    errors: list[CkptflowError] = field(default_factory=list)

    @property
    def completed(self) -> list[str]:
        return self.slots.completed if self.slots else []

    @property
    def awaits_a_mate(self) -> bool:
        is_unsent = self.newest in self.unsent and not self.errors
        return bool(is_unsent and self.slots and len(self.slots.mates_for()) > 1)


def send_shares(member: Member, which: Which = "all", retries: Sequence[float] = ()) -> Sent:
    """The newest first, then those that the trainer will rotate away soonest."""
    run, result = member.run, Sent(member.run.name)
    assert run.folder
    with collecting(result.errors, run.name):
        result.slots = slots = Slots(member, retries, is_over=which == "last two")
        with collecting(result.errors, run.name):
            _send(member, slots, which, result)
            if result.lost and not result.errors and which != "last two":
                _send_the_next(member, result.lost, retries, result)
        note_parts(run, member.node, result.unsent, result.errors, slots.state.failure)
    if result.errors and not (result.unsent or result.stored):
        note_outage(run.workspace, run.name, member.node, run.folder, result.errors[0])
    return result


def _send_the_next(member: Member, lost: Share, retries: Sequence[float], result: Sent) -> None:
    """The hosts lose a save at the same moment, and so they catch the same one after it."""
    run, folder = member.run, member.run.folder
    assert folder
    lookout = Lookout(
        partial(rescan, folder), lost.checkpoints, run.settings.timers.quiet, of_a_node=True
    )
    with catching(run, lookout, with_copy=True) as caught:
        if caught:
            member = Member(replace(run, folder=replace(folder, scan=caught.scan)))
            result.unsent, result.lost, result.slots = {}, None, Slots(member, retries)
            _send(member, result.slots, "newest", result)
            if result.lost:
                raise starved(run.name)


def _send(member: Member, slots: Slots, which: Which, result: Sent) -> None:
    state, run = slots.state, member.run
    keep_private(state)
    here = {v.name: v for v in state.history.versions if v.id in state.in_sight and v.has_manifest}
    regular = [share for share in member.shares if not share.is_an_export] or member.shares
    result.newest, extended = regular[-1].unit if regular else None, {s.extends for s in slots.open}
    due: list[Outgoing] = []  # oldest first
    for share in member.shares:
        rows = [here.get(save.name) for save in share.checkpoints]
        if not all(rows):
            each = outgoing(state, share, slots.restarts)
        elif not extended.isdisjoint(row.id for row in rows if row):
            each = outgoing(state, share, ())  # another host has added a file
        else:
            continue
        if (slot := slots.slot_of(each)) and slots.has_part(slot, each):
            result.awaited.insert(0, (slot, each))
        elif slot or not all(rows):
            due.append(each)
            result.unsent[share.unit] = "it is not its turn yet"
    older = [each for each in due if each.share.unit != result.newest]
    # Only what is older than a save that this host has sent is backlog: that gives way, and the
    # other hosts may be waiting for the rest.
    passed = {s.unit for s in regular if s.unit not in result.unsent}
    if which == "last two":  # a job is to go on from one, which must be whole and good
        good = {name for name, row in here.items() if not row.is_bad}
        passed = {s.unit for s in regular if all(save.name in good for save in s.checkpoints)}
    since = max((s.saved_at for s in regular if s.unit in passed), default=0)
    fresh = [e for e in due if e not in older or (e.share in regular and e.share.saved_at > since)]
    ready = _last_ready(slots, fresh, result) if which != "backlog" else []
    turns = {
        "all": [[each] for each in (*ready[:1], *(e for e in older if e not in ready[:1]))],
        "next": [[*ready[1:], each] for each in ready[:1]],
        "newest": [ready[:1]] if ready else [],
        "backlog": [[each] for each in older if each not in fresh],
        "last two": [[each] for each in ready[:2]],
    }[which]
    for choices in turns:
        with collecting(result.errors, run.name):
            _try(member, slots, choices, result)
    for each in (each for each in older if each.share.unit in result.unsent):
        if slot := slots.slot_of(each):  # so that nobody gives it up
            member.parts.announce(
                slot, slots.number_in(slot), (s.name for s in each.share.checkpoints)
            )
    if result.newest in result.unsent:
        last = max(map(last_activity, regular[-1].checkpoints))
        result.may_settle = abs(time.time() - last) < run.settings.settle
    for slot in (each for each in slots.open if each.unit not in result.stored):
        slots.assemble(slot)
    if which == "last two" or slots.mates_for()[0] != member.node.number:
        return
    for row in (each for each in here.values() if each.damaged):
        with collecting(result.errors, run.name):
            result.stored |= {row.name: row.size or 0} if repair(state, row) else {}
    if which != "backlog":
        result.errors += archive_own_files(member)
    if member.node.number == 0 and member.shares:
        _describe_folder(member, slots)


def _last_ready(slots: Slots, shares: list[Outgoing], result: Sent) -> list[Outgoing]:
    """The newest first."""
    ready = (each for each in reversed(shares) if _is_ready(slots, each, result))
    return list(islice(ready, _CANDIDATES))


def _is_ready(slots: Slots, each: Outgoing, result: Sent) -> bool:
    if reason := obstacle(slots.state, each, len(slots.mates_for(each))):
        result.unsent[each.share.unit] = reason
    return not reason


def _try(member: Member, slots: Slots, choices: list[Outgoing], result: Sent) -> None:
    run, own = member.run, choices[-1]
    if not _is_ready(slots, own, result):
        return
    each, slot = slots.find_or_open(choices, is_newest=own.share.unit == result.newest)
    share = each.share
    try:
        if slot and slots.send(slot, each):
            result.stored[share.unit] = sum(file.size or 0 for file in share.files)
            say_withheld(run.name, run.scan, {save.name for save in share.checkpoints})
    except SourceChangedError as error:
        say_lost(
            run.name,
            share.unit,
            share.checkpoints,
            error,
            rescan(run.folder) if run.folder else None,
        )
        result.lost = share if share.unit == result.newest else result.lost
        result.unsent[share.unit] = "it changed during the upload"
    else:
        del result.unsent[share.unit]
        result.awaited += [(slot, each)] if slot else []
        result.awaited.sort(key=lambda each: -each[1].share.saved_at)


def _describe_folder(member: Member, slots: Slots) -> None:
    state = report_folder(load(member.run) if slots.completed else slots.state)
    if state.snapshot and snapshot_is_due(state):
        with suppress(SourceChangedError), member.run.workspace.lock(member.run.name):
            archive_snapshot(state.ledger, state.snapshot)
    archive_run_files(state, anew=False)
