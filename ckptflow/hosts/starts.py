"""All hosts of one start resume from the same save, whatever arrives between their calls."""

from collections.abc import Callable, Sequence
from contextlib import suppress

from msgspec.structs import replace

from ckptflow.archive.layout import short_hash
from ckptflow.archive.parts import Start
from ckptflow.archive.records import RULINGS
from ckptflow.errors import AccessDeniedError
from ckptflow.hosts.assembling import assemble
from ckptflow.hosts.member import Member
from ckptflow.model.nodes import WRITER
from ckptflow.model.starts import Launch
from ckptflow.model.versions import Group
from ckptflow.runs.loading import load
from ckptflow.runs.reporting import record_start
from ckptflow.runs.state import RunState

_PROMPT = 120.0  # seconds after the decision, from which on a host may be of the next start
_LATE = "-late"
_FULL_STARTS_KEPT = 100
_PATIENCE = 60.0  # for another host that is putting a save together


def join_start(
    member: Member, choose: Callable[[RunState], Group], launch: Launch
) -> tuple[Start, RunState]:
    """The first host to ask decides. One that asks again opens the next start."""
    parts, node = member.parts, member.node

    def find() -> tuple[Start, RunState] | None:
        start = parts.last_start()
        if start is None or any(n.startswith(f"{node.number}-") for n in parts.joined(start)):
            return None
        state = load(member.run)
        if not _still_holds(start, state, member):
            return None
        parts.join(start, member.name + _LATE * (parts.start_age() > _PROMPT))
        return start, state

    def make() -> tuple[Start, RunState]:
        last = parts.last_start()
        for slot in parts.slots():
            with suppress(AccessDeniedError):
                assemble(member.run, slot, patience=_PATIENCE)
        slots, state = parts.slots(), load(member.run)
        arrivals = [v.arrival for v in state.history.versions] + [s.arrival for s in slots]
        if last and _still_holds(last, state, member) and _may_be_under_way(last, member):
            versions = last.versions
        else:
            versions = tuple(row.id for row in choose(state))
            state = load(member.run)
        start = Start(
            number=last.number + 1 if last else 1,
            nodes=node.total,
            versions=versions,
            arrival=max([last.arrival if last else 0, *arrivals]) + 1,
            orders=_orders(state),
            launch=node.launch,
            at=member.run.workspace.now(),
            full=_full_starts(last, member) if last else (),
        )
        parent = [row for each in versions if (row := state.history.version(each))]
        record_start(state, launch, parent, member.place, WRITER, seen=start.arrival)
        parts.join(start, member.name)
        parts.write_start(start)
        return start, state

    return parts.agree("start", find, make, member.run.settings.lock_timeout)


def call_off(member: Member, start: Start) -> None:
    """A job cannot start without this host, so the next call decides anew."""
    parts = member.parts
    with parts.store.lock(parts.lock_name("start"), member.run.settings.lock_timeout):
        if parts.last_start() == start:
            parts.write_start(replace(start, orders=""))


def _has_all(start: Start, joined: Sequence[str]) -> bool:
    return len({name.partition("-")[0] for name in joined}) >= start.nodes


def _full_starts(last: Start, member: Member) -> tuple[int, ...]:
    is_full = _has_all(last, member.parts.joined(last))
    return (*last.full, last.number)[-_FULL_STARTS_KEPT:] if is_full else last.full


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
    has_all = _has_all(start, joined)
    is_same_launch = bool(launch) and launch == start.launch
    is_repeated = member.name in joined and member.host().start < start.number  # after a failure
    return (
        is_same_launch or is_repeated or not has_all or any(name.endswith(_LATE) for name in joined)
    )
