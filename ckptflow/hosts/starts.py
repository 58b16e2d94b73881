"""All hosts of one start resume from the same save, whatever arrives between their calls."""

import time
from collections.abc import Callable
from contextlib import suppress

from msgspec.structs import replace

from ckptflow.archive.layout import short_hash
from ckptflow.archive.parts import Start
from ckptflow.archive.records import RULINGS
from ckptflow.errors import AccessDeniedError
from ckptflow.hosts.assembling import assemble
from ckptflow.hosts.matching import start_times
from ckptflow.hosts.member import Member
from ckptflow.hosts.sending import send_shares
from ckptflow.log import log
from ckptflow.model.nodes import WRITER
from ckptflow.model.starts import Launch
from ckptflow.model.versions import Group
from ckptflow.runs.loading import load
from ckptflow.runs.reporting import record_start
from ckptflow.runs.state import RunState
from ckptflow.sources.locations import LOCAL
from ckptflow.stores.parallel import in_parallel

_PROMPT = 120.0  # seconds after the decision, from which on a host may be of the next start
_LATE, _READY = "-late", "-ready"
_TIMES_KEPT = 100
_PATIENCE = 60.0  # for another host that is putting a save together


def join_start(member: Member, choose: Callable[[RunState], Group], launch: Launch) -> Start:
    """The first host to ask decides. One that asks again opens the next start."""
    parts, node, run = member.parts, member.node, member.of_all

    def find() -> Start | None:
        start = parts.last_start()
        if start is None or any(n.startswith(f"{node.number}-") for n in parts.joined(start)):
            return None
        if not _still_holds(start, load(run), member):
            return None
        parts.join(start, _name_of(member) + _LATE * (parts.start_age() > _PROMPT))
        return start

    def make() -> Start:
        last = parts.last_start()
        for slot in parts.slots():
            with suppress(AccessDeniedError):
                assemble(run, slot, patience=_PATIENCE)
        slots, state = parts.slots(), load(run)
        arrivals = [v.arrival for v in state.history.versions] + [s.arrival for s in slots]
        if last and _still_holds(last, state, member) and _may_be_under_way(last, member):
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
            earlier=tuple(start_times(parts, last, run.workspace.now).values())[-_TIMES_KEPT:],
            only_for={
                v: n for v, own in owners.items() for n in own if own == {n} and n is not None
            },
        )
        record_start(state, launch, parent, member.place, WRITER, seen=start.arrival)
        parts.join(start, _name_of(member))
        parts.write_start(start)
        return start

    if found := find():
        return found
    _offer_what_the_archive_lacks(member)
    return parts.agree("start", find, make, run.settings.lock_timeout)


def _offer_what_the_archive_lacks(member: Member) -> None:
    """If every host has such a save, it becomes whole. One that has none decides at once."""
    sent = send_shares(member, "last two") if member.shares else None
    for error in sent.errors if sent else ():
        raise error
    if not (sent and (slots := sent.slots)):
        return
    whole = max((v.arrival for v in slots.state.history.versions if v.has_manifest), default=0)
    deadline = time.monotonic() + member.run.settings.timers.lease / 2
    for slot, share in (each for each in sent.awaited[:2] if each[0].arrival > whole):
        if slot.until == (slots.start.number if slots.start else 0) and not slot.flaw:
            log.info(f"Waiting for the other hosts' parts of {slot.unit}.")
            patience = max(0, deadline - time.monotonic())
            slots.see_through(
                slot, share, patience, lambda: member.parts.last_start() == slots.start
            )


def _name_of(member: Member) -> str:
    """It tells which hosts share a folder."""
    folder = LOCAL.folder_id(member.place.path)
    return f"{member.name}-{short_hash(*folder[:2] if folder else [member.name], size=6)}"


def mark_ready(member: Member, start: Start) -> None:
    member.parts.join(start, _name_of(member) + _READY)


def is_a_mate_ready(member: Member, start: Start) -> bool:
    """Then the folder is as it should be, and that host's job may be saving there."""
    folder = _name_of(member).rpartition("-")[2]
    return any(name.endswith(f"-{folder}{_READY}") for name in member.parts.joined(start))


def call_off(member: Member, start: Start) -> None:
    """A job cannot start without this host, so the next call decides anew."""
    parts = member.parts
    with parts.store.lock(parts.lock_name("start"), member.run.settings.lock_timeout):
        if parts.last_start() == start:
            parts.write_start(replace(start, orders=""))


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
    joined, launch = member.parts.joined(start), member.node.launch
    has_all = len({name.partition("-")[0] for name in joined}) >= start.nodes
    is_same_launch = bool(launch) and launch == start.launch
    is_repeated = _name_of(member) in joined and _name_of(member) + _READY not in joined
    return (
        is_same_launch or is_repeated or not has_all or any(name.endswith(_LATE) for name in joined)
    )
