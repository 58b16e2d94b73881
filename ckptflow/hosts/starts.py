"""All hosts of one start resume from the same save, whatever arrives between their calls."""

import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from msgspec.structs import replace

from ckptflow.archive.layout import short_hash
from ckptflow.archive.parts import STARTS_KEPT, Start
from ckptflow.archive.records import RULINGS
from ckptflow.errors import AccessDeniedError
from ckptflow.hosts.assembling import assemble
from ckptflow.hosts.matching import start_times
from ckptflow.hosts.member import Member
from ckptflow.hosts.sending import send_shares
from ckptflow.hosts.slots import ClosedError
from ckptflow.lineage.folders import recency
from ckptflow.log import log
from ckptflow.model.nodes import WRITER
from ckptflow.model.starts import Launch
from ckptflow.model.versions import Group
from ckptflow.runs.loading import load
from ckptflow.runs.reporting import record_start
from ckptflow.runs.resting import changed_at
from ckptflow.runs.share_view import stamp, stamps_in
from ckptflow.runs.state import RunState
from ckptflow.stores.parallel import in_parallel

_PROMPT = 120.0  # seconds after the decision, from which on a host may be of the next start
_PATIENCE = 60.0  # for another host that is putting a save together


def join_start(
    member: Member, choose: Callable[[RunState], Group], launch: Launch, failed: frozenset[str]
) -> Start:
    """The first host to ask decides. One that asks again opens the next start.

    `failed` has the versions of a save from which the job has failed to start.
    """
    parts, node, run = member.parts, member.node, member.of_all

    def find() -> Start | None:
        start = parts.last_start()
        if start is None or _has_joined(start, member):
            return None
        state = load(run)
        if not _still_holds(start, state, member) or _was_left_open(start, member, state):
            return None
        is_late = start.launch != node.launch or parts.start_age() > _PROMPT
        parts.join(start, member.seat._replace(mark="late") if is_late else member.seat)
        return start

    def make() -> Start:
        last = parts.last_start()
        for slot in parts.slots():
            with suppress(AccessDeniedError):
                assemble(run, slot, patience=_PATIENCE)
        slots, state = parts.slots(), load(run)
        arrivals = [v.arrival for v in state.history.versions] + [s.arrival for s in slots]
        is_retried = last and failed.isdisjoint(last.versions)
        if (
            last
            and is_retried
            and _still_holds(last, state, member)
            and _may_be_under_way(last, member)
        ):
            versions = last.versions
        else:
            versions = tuple(row.id for row in choose(state))
            state = load(run)
        parent = [row for each in versions if (row := state.history.version(each))]
        manifests = in_parallel(state.ledger.manifest, versions)
        owners = {m.version.id: {*m.owners} for m in manifests if m.nodes == node.total}
        start = Start(
            number=last.number + 1 if last else 1,
            nodes=node.total,
            versions=versions,
            arrival=max([last.arrival if last else 0, *arrivals]) + 1,
            orders=_orders(state),
            launch=node.launch,
            at=run.workspace.now(),
            by_exec=launch.by == "exec",
            repeats=bool(last and last.versions == versions and _is_idle(last, member, state)),
            earlier=tuple(start_times(parts, last, run.workspace.now).values())[1 - STARTS_KEPT :],
            only_for={
                v: n for v, own in owners.items() for n in own if own == {n} and n is not None
            },
        )
        record_start(state, launch, parent, member.place, WRITER, seen=start.arrival)
        if last and start.repeats and last.nodes == node.total:
            parts.keep_seats(start.number, parts.seats(last.number, last.nodes))
        parts.join(start, member.seat)
        parts.write_start(start)
        return start

    if found := find():
        return found
    if member.shares:
        # A job cannot start without its other hosts, so `exec` loses nothing by waiting.
        patience = run.settings.timers.lease * (2 if launch.by == "exec" else 0.5)
        _offer_what_the_archive_lacks(member, patience)
    return parts.agree("start", find, make, run.settings.lock_timeout)


def _offer_what_the_archive_lacks(member: Member, patience: float) -> None:
    """If every host has such a save, it becomes whole. One that has none decides at once."""
    parts, timers = member.parts, member.run.settings.timers
    start, changed = parts.last_start(), changed_at(member.run.scan, member.shares[-1].files)
    rest = min(changed + timers.quiet - time.time(), timers.quiet)
    while parts.last_start() == start:
        sent = send_shares(member, "last two")
        for error in (each for each in sent.errors if not isinstance(each, ClosedError)):
            raise error
        if rest > 0 and sent.newest in sent.unsent:
            time.sleep(rest)
            rest = 0
            continue
        slots = sent.slots
        assert slots
        good = (v for v in slots.state.history.versions if v.has_manifest and not v.is_bad)
        last = max(map(recency, good), default=(0, 0))
        awaited = [each for each in sent.awaited if (each[0].arrival, each[0].step or 0) > last]
        deadline = time.monotonic() + patience
        for slot, share in awaited[:2]:
            if slot.until == (start.number if start else 0) and not slot.flaw:
                log.info(f"Waiting for the other hosts' parts of {slot.unit}.")
                left = partial(max, 0, deadline - time.monotonic())
                slots.see_through(slot, share, left, lambda: parts.last_start() == start)
        if all(parts.slot(slot.id) for slot, _ in awaited):
            return  # or one has become whole. If it is bad, those before it are next.


def mark_ready(member: Member, start: Start) -> None:
    member.parts.join(start, member.seat._replace(mark="ready"))


def is_a_mate_ready(member: Member, start: Start) -> bool:
    """Then the folder is as it should be, and that host's job may be saving there."""
    seats = member.parts.joined(start.number)
    return any((s.directory, s.mark) == (member.seat.directory, "ready") for s in seats)


def is_left_behind(member: Member) -> bool:
    """Whether another host's `exec` has made a start that this one has to join, and has not."""
    start = member.parts.last_start()
    if not (start and start.by_exec and start.earlier) or start.repeats:
        return False
    return start.nodes == member.node.total and not _has_joined(start, member)


def _has_joined(start: Start, member: Member) -> bool:
    return any(seat.number == member.node.number for seat in member.parts.joined(start.number))


def _was_left_open(start: Start, member: Member, state: RunState) -> bool:
    """By a launch that has run without this host joining it, as when a second rank has asked."""
    if start.repeats:
        return start.launch != member.node.launch or _has_saved_since(start, member, state)
    is_running = start.by_exec or is_a_mate_ready(member, start)
    return not is_running and _has_written_since(start, member, state)


def _has_written_since(start: Start, member: Member, state: RunState) -> bool:
    names = {save.name for share in member.shares for save in share.checkpoints}
    # A host that shares the folder may have fetched these.
    known = {each for row in state.history.versions if row.name in names for each in stamps_in(row)}
    new = [file for share in member.shares for file in share.tensors if stamp(file) not in known]
    now = member.run.workspace.now
    return bool(new) and (
        changed_at(member.run.scan, new) > start_times(member.parts, start, now)[start.number]
    )


def _has_saved_since(start: Start, member: Member, state: RunState) -> bool:
    """Whether any host has, as far as this one can tell."""
    return (
        _has_written_since(start, member, state)
        or any(slot.until >= start.number for slot in member.parts.slots())
        or any(row.arrival > start.arrival for row in state.history.versions)
    )


def _is_idle(start: Start, member: Member, state: RunState) -> bool:
    """Nothing was saved since, and no host has yet to be stopped for it."""
    has_all = len({seat.number for seat in member.parts.joined(start.number)}) >= start.nodes
    is_settled = has_all or start.repeats or not start.by_exec
    return is_settled and not _has_saved_since(start, member, state)


def call_off(member: Member, start: Start) -> None:
    """A job cannot start without this host, so the next call decides anew."""
    parts = member.parts
    with parts.store.lock(parts.lock_name("start"), member.run.settings.lock_timeout):
        if parts.last_start() == start:
            parts.write_start(replace(start, orders="", at=start.at + parts.start_age()))


def _orders(state: RunState) -> str:
    return short_hash(
        [start.id for start in state.history.starts if not start.writer],
        state.ledger.names(RULINGS),
    )


def _still_holds(start: Start, state: RunState, member: Member) -> bool:
    """Not once the job has saved since, or a person has said otherwise."""
    versions = state.history.versions
    usable = {row.id for row in versions if row.restorable and not row.is_bad}
    has_gone_on = any(row.can_resume and row.arrival > start.arrival for row in versions)
    is_same_job = (start.nodes, start.orders) == (member.node.total, _orders(state))
    return is_same_job and usable.issuperset(start.versions) and not has_gone_on


def _may_be_under_way(start: Start, member: Member) -> bool:
    """Whether another host may have been given its save for the start that this call is of."""
    joined, launch = member.parts.joined(start.number), member.node.launch
    has_all = len({seat.number for seat in joined}) >= start.nodes
    is_same_launch = bool(launch) and launch == start.launch
    is_repeated = member.seat in joined and member.seat._replace(mark="ready") not in joined
    return is_same_launch or is_repeated or not has_all or any(s.mark == "late" for s in joined)
