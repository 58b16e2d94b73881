"""Finds or opens the slot for a host's share, puts its part there, and sees the save through."""

import secrets
import time
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import pairwise

from msgspec import structs

from ckptflow import pulse
from ckptflow.archive.parts import Part, Seat, Slot
from ckptflow.archive.records import MANIFESTS
from ckptflow.errors import CkptflowError
from ckptflow.hosts import matching
from ckptflow.hosts.assembling import assemble
from ckptflow.hosts.member import Member
from ckptflow.hosts.readiness import Outgoing, current_until
from ckptflow.hosts.uploading import upload_share
from ckptflow.model.nodes import WRITER
from ckptflow.pipeline.pending import Pending
from ckptflow.pipeline.pieces import lenders_for
from ckptflow.runs.loading import load
from ckptflow.runs.resting import changed_at
from ckptflow.runs.shares import Share

_FIRST_PAUSE, _LONGEST_PAUSE = 0.2, 5.0  # seconds between two looks at a slot
_STAGGER, _LONGEST_STAGGER = 0.05, 2.0


class ClosedError(CkptflowError):
    """Another host has made the save whole, or it was given up."""


class Slots:
    """Of one run, as one host sees them."""

    def __init__(self, member: Member, retries: Sequence[float], *, is_over: bool = False) -> None:
        """`retries` are the restarts that the launcher has made by itself.

        With `is_over`, the shares are of an earlier launch than this command.
        """
        self._member, self._parts, self._now = member, member.parts, member.run.workspace.now
        self._retries, self._is_over = retries, is_over
        self._seats: dict[int, tuple[Seat, tuple[int, ...]]] = {}
        # Slots first: one that is gone by the time of the load has left its manifests.
        self.open = self._parts.slots()
        self.state, self.start = load(member.run), self._parts.last_start()
        self._starts = matching.start_times(self._parts, self.start, self._now)
        self.completed: list[str] = []  # the units whose last part came from here
        self.pending: list[Pending] | None = None  # if sending has shown it

    @property
    def restarts(self) -> list[float]:
        return [*self._starts.values(), *self._retries]

    def _seat_in(self, start: int) -> tuple[Seat, tuple[int, ...]]:
        """Which node this host was, and which nodes had this very folder."""
        if start not in self._seats:
            is_past = self._is_over or start < max(self._starts, default=0)
            seats = self._parts.seats(start, self._member.node.total) if start or is_past else []
            own = self._member.seat_among(seats if is_past else [])
            mates = {
                s.number for s in seats if (s.total, s.directory) == (own.total, own.directory)
            }
            self._seats[start] = own, tuple(sorted(mates)) if own.number in mates else (own.number,)
        return self._seats[start]

    def mates_for(self, sent: Outgoing | None = None) -> tuple[int, ...]:
        return self._seat_in(self._written(sent).start if sent else max(self._starts, default=0))[1]

    def number_in(self, slot: Slot) -> int:
        return self._seat_in(slot.until)[0].number if slot.nodes > 1 else 0

    def _written(self, sent: Outgoing) -> matching.Written:
        share, start = sent.share, self._start_at(sent.written_at)
        nodes = 1 if share.is_an_export else self._seat_in(start)[0].total
        size = sum(file.size or 0 for file in share.files)
        return matching.Written(share.unit, nodes, start, share.saved_at + self._dated_behind, size)

    def _ahead_by(self, slot: Slot) -> float:
        return matching.ahead_by(slot.opened_at, self._parts.age_of(slot), self._now())

    @cached_property
    def _dated_behind(self) -> float:
        """By how much this host's files are dated before the others', if two saves show it."""
        here = (v for v in self.state.history.versions if v.id in self.state.in_sight)
        whole, offsets = {v.step: v.saved_at or 0 for v in here if v.has_manifest}, []
        for share in self._member.shares:
            own = share.step, self._start_at(changed_at(self.state.run.scan, share.tensors))
            theirs = [s.saved_at for s in self.open if (s.step, s.until) == own]
            theirs = [whole[share.step]] if share.step in whole else theirs
            offsets += sorted((at - share.saved_at for at in theirs), key=abs)[:1]
        return matching.steady_offset(offsets)

    def _start_at(self, moment: float) -> int:
        before = min(self._starts, default=1) - 1
        return max((n for n, at in self._starts.items() if at <= moment), default=before)

    def slot_of(self, sent: Outgoing) -> Slot | None:
        shares, written = self._member.shares, self._written(sent)
        dated = shares if len(shares) > 2 else self.state.history.versions[-8:]
        within = matching.tolerance([each.saved_at or 0 for each in dated], written.size)
        slots = [slot for slot in self.open if slot.step == sent.share.step and not slot.is_done]
        return matching.nearest(written, slots, within, self._ahead_by)

    def find_or_open(
        self, choices: Sequence[Outgoing], *, is_newest: bool
    ) -> tuple[Outgoing, Slot | None]:
        """The first that another host has begun, else the last. No slot if it needs none."""

        def find(*, anew: bool = True) -> tuple[Outgoing, Slot | None] | None:
            self.open = self._parts.slots() if anew else self.open
            return next(((each, slot) for each in choices if (slot := self.slot_of(each))), None)

        def make() -> tuple[Outgoing, Slot | None]:
            return choices[-1], self._open(choices[-1], is_newest=is_newest)

        timeout = self._member.run.settings.lock_timeout
        if not (found := find(anew=False)):
            time.sleep(
                min(self._member.node.number * _STAGGER, _LONGEST_STAGGER)
            )  # not all rush at the lock
        return found or self._parts.agree("slot", find, make, timeout)

    def _open(self, sent: Outgoing, *, is_newest: bool) -> Slot | None:
        run, written, share = self._member.run, self._written(sent), sent.share
        state = load(run)
        stored = {
            v.name for v in state.history.versions if v.id in state.in_sight and v.has_manifest
        }
        if all(save.name in stored for save in share.checkpoints):
            return None  # it has become whole meanwhile
        if not is_newest and self._parts.was_given_up(share.unit, written.start):
            return None
        self._member.register(run.name)
        rows = [row for row in state.history.versions if row.has_manifest]
        known = [(v.arrival, v.step, v.saved_at or 0) for v in rows]
        known += [(slot.arrival, slot.step, slot.saved_at) for slot in self.open]
        # A save that is sent late did not arrive after those that followed it.
        later = [
            n for n, step, at in known if at > written.saved_at and (step or 0) > (share.step or 0)
        ]
        if self.start and written.start < self.start.number:  # it came before each start since
            launches = [s for s in state.history.starts if s.is_launch and s.writer == WRITER]
            later += [
                self.start.arrival,
                *(s.seen for s in launches[written.start - self.start.number :]),
            ]
        highest = max([self.start.arrival if self.start else 0, *(n for n, *_ in known)])
        seat = self._seat_in(written.start)[0]
        slot = Slot(
            id=secrets.token_hex(8),
            run=run.name,
            stored_as=self._parts.home,
            unit=share.unit,
            step=share.step,
            nodes=written.nodes,
            arrival=min(later, default=highest + 1),
            until=written.start,
            saved_at=written.saved_at,
            opened_at=self._now(),
            traits=self._parts.store.traits.exchange(),
            opener=(seat.number if written.nodes > 1 else 0, seat.directory),
            lenders=tuple(lenders_for(share.checkpoints, rows)) if run.settings.compress else (),
            extends=sent.extends,
        )
        self._parts.write_slot(slot)
        self.open.append(slot)
        return slot

    def has_part(self, slot: Slot, sent: Outgoing) -> bool:
        """If the others doubt that it is of their try, it says so now."""
        part = self._parts.part(slot, number := self.number_in(slot))
        if part and part.stamp == sent.stamp and number in slot.unconfirmed:
            current_at = current_until(self.state, sent, self._starts.values()) + self._ahead_by(
                slot
            )
            if part.current_at is not None and current_at > part.current_at:
                self._write(slot, structs.replace(part, current_at=current_at))
                self._go_on(slot)
        return bool(part and part.stamp == sent.stamp)

    def send(self, slot: Slot, sent: Outgoing) -> bool:
        """Whether it has sent anything."""
        parts, run, number = self._parts, self._member.run, self.number_in(slot)
        seat, mates = self._seat_in(slot.until)
        # One host sends for all that share a folder.
        is_shared = slot.opener and slot.opener[1] == seat.directory
        sender = slot.opener[0] if slot.opener and is_shared else min(number, *mates)
        if sender != number and sender in mates:
            return False
        parts.store.traits.exchange(slot.traits)
        # A second process under this number would write over what may be a version by then.
        with parts.store.lock(parts.lock_name(slot.id, number), run.settings.lock_timeout):
            before, now = parts.part(slot, number), parts.slot(slot.id)
            if before and before.stamp == sent.stamp:
                return False
            if not now or now.is_done or (before and not self._withdraw(slot, before)):
                raise ClosedError(f"{run.name}: {slot.unit} was closed meanwhile. Run again.")
            is_ahead = number not in now.unconfirmed  # else it only catches up
            is_begun = bool(before) or parts.has_announced(slot, number)
            ahead = self._ahead_by(now)
            parts.announce(slot, number, (save.name for save in sent.share.checkpoints))
            share = sent.share if sender == number else Share(slot.unit, [])
            retried = [at + ahead for at in self._retries if at <= sent.written_at]
            part = structs.replace(
                upload_share(self.state, share, slot, number, resume=is_begun),
                saved_at=sent.share.saved_at,
                stamp=sent.stamp,
                written_at=sent.written_at + ahead,
                current_at=current_until(self.state, sent, self._starts.values()) + ahead,
                replaces=max([_last_word_of(before, sent) if before and is_ahead else 0, *retried]),
                left_out=sent.left_out,
                mates=tuple(sorted({sender, *mates})) if slot.nodes > 1 else (),
                disk=(seat.directory, seat.place),
            )
            self._write(slot, part)
        self._go_on(slot)
        return sender == number

    def _withdraw(self, slot: Slot, part: Part) -> bool:
        """For a share that has grown, or was saved over."""
        ledger = self.state.ledger
        with self._member.run.workspace.lock(slot.run):  # which whoever puts it together holds
            ledger.list_again(MANIFESTS)
            now = self._parts.slot(slot.id)
            if (
                not now
                or now.is_given_up
                or any(ledger.has(MANIFESTS, slot.version_of(n)) for n, _ in part.files)
            ):
                return False
            self._parts.withdraw(slot, [self.number_in(slot)])
        return True

    def _write(self, slot: Slot, part: Part) -> None:
        empty = structs.replace(part, files=[], borrowed=[], read={})
        number = self.number_in(slot)
        mates = self._seat_in(slot.until)[1] if part.files and slot.nodes > 1 else [number]
        for node in sorted(mates, key=number.__eq__):
            self._parts.write_part(slot, node, part if node == number else empty)

    def _go_on(self, slot: Slot) -> None:
        if (now := self._parts.slot(slot.id)) is None:  # given up or finished meanwhile
            self._parts.withdraw(slot, {self.number_in(slot), *self._seat_in(slot.until)[1]})
        elif awaited := self._parts.awaited(now):
            self.pending = [Pending(now, awaited)] if self.open == [now] else None
        else:
            self.assemble(now, anew=True)

    def assemble(self, slot: Slot, *, anew: bool = False) -> None:
        if assemble(self._member.of_all, slot, anew=anew):
            self.completed.append(slot.unit)

    def is_the_last(self, slot: Slot) -> bool:
        """Else a host has gone on to a later save."""
        return not any(s.nodes == slot.nodes and s.arrival > slot.arrival for s in self.open)

    def see_through(
        self,
        slot: Slot,
        sent: Outgoing,
        patience: Callable[[], float],
        may_stay: Callable[[], bool] = lambda: True,
    ) -> None:
        """Waits while other hosts are sending, and for `patience` if none is."""
        parts, pause, seen, checked_at = self._parts, _FIRST_PAUSE, None, time.monotonic()
        # Or the save that the others begin next may be rotated away before this host notices.
        times = [share.saved_at for share in self._member.shares if not share.is_an_export]
        longest = min([_LONGEST_PAUSE, *(max(b - a, 1) / 3 for a, b in pairwise(times[-2:]))])
        while slot.unit not in self.completed and may_stay():
            pulse.beat()
            time.sleep(pause)
            pause, is_due = min(2 * pause, longest), time.monotonic() > checked_at + patience()
            if seen != (seen := parts.glance()) or is_due:
                self.open = parts.slots()
            now = next((each for each in self.open if each.id == slot.id), None)
            if not now or now.is_done or now.is_given_up:
                return
            if self.number_in(now) in now.unconfirmed and not self.has_part(now, sent):
                return
            if is_due and not any(map(parts.is_being_sent, self.open[::-1])):
                self.assemble(now)  # whoever was at it may have died
                return
            checked_at = time.monotonic() if is_due else checked_at


def _last_word_of(before: Part, sent: Outgoing) -> float:
    """If the share was saved over since, and has not merely grown."""
    now = {file.path: file for file in sent.share.tensors}
    pairs = ((now[old.path], old) for _, old in before.files if old.path in now)
    is_saved_over = any(
        new.token[0] != old.ctime_ns and (new.size or 0) <= old.size for new, old in pairs
    )
    return (before.current_at or 0) if is_saved_over else before.replaces
