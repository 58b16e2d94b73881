"""Finds or opens the slot for a host's share, puts its part there, and sees the save through."""

import secrets
import time
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import pairwise

from msgspec import structs

from ckptflow import pulse
from ckptflow.archive.parts import Part, Slot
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
from ckptflow.runs.shares import Share

_FIRST_PAUSE, _LONGEST_PAUSE = 0.2, 5.0  # seconds between two looks at a slot
_STAGGER, _LONGEST_STAGGER = 0.05, 2.0


class Slots:
    """Of one run, as one host sees them."""

    def __init__(self, member: Member, job_began: Callable[[], float | None]) -> None:
        self._member, self._parts, self._number = member, member.parts, member.node.number
        self._now, self._job_began = member.run.workspace.now, job_began
        # Slots first: one that is gone by the time of the load has left its manifests.
        self.open = self._parts.slots()
        self.state, self.start = load(member.run), self._parts.last_start()
        self._starts = matching.start_times(self._parts, self.start, self._now)
        self.completed: list[str] = []  # the units whose last part came from here
        self.pending: list[Pending] | None = None  # if sending has shown it

    @property
    def restarts(self) -> list[float]:
        """Through `resume`, and the last one that the job has made by itself."""
        return [*self._starts.values(), *filter(None, [self._job_began()])]

    @cached_property
    def mates(self) -> tuple[int, ...]:
        """The nodes that have started in this very folder."""
        start = self.start
        joined = (
            self._parts.joined(start) if start and start.nodes == self._member.node.total else []
        )
        own = {int(n.partition("-")[0]) for n in joined if f"-{self._member.directory}" in n}
        return tuple(sorted(own)) if self._number in own else (self._number,)

    def _written(self, sent: Outgoing) -> matching.Written:
        share, before = sent.share, min(self._starts, default=1) - 1
        start = max((n for n, at in self._starts.items() if at <= sent.written_at), default=before)
        nodes = 1 if share.is_an_export else self._member.node.total
        size = sum(file.size or 0 for file in share.files)
        return matching.Written(
            share.unit, nodes, start, share.saved_at + self._dated_behind(), size
        )

    def _ahead_by(self, slot: Slot) -> float:
        return matching.ahead_by(slot.opened_at, self._parts.age_of(slot), self._now())

    def _dated_behind(self) -> float:
        """By how much this host's files are dated before the others', if two saves show it."""
        theirs = {v.step: v.saved_at or 0 for v in self.state.history.versions if v.has_manifest}
        theirs |= {each.step: each.saved_at for each in self.open}
        offsets = [theirs[s.step] - s.saved_at for s in self._member.shares if s.step in theirs]
        return matching.steady_offset(offsets)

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
            time.sleep(min(self._number * _STAGGER, _LONGEST_STAGGER))  # not all rush at the lock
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
            traits=self._parts.store.traits(),
            opener=(self._number, self._member.directory),
            lenders=tuple(lenders_for(share.checkpoints, rows)) if run.settings.compress else (),
            extends=sent.extends,
        )
        self._parts.write_slot(slot)
        self.open.append(slot)
        return slot

    def has_part(self, slot: Slot, sent: Outgoing) -> bool:
        """If the others doubt that it is of their try, it says so now."""
        part = self._parts.part(slot, self._number)
        if part and part.stamp == sent.stamp and self._number in slot.unconfirmed:
            current_at = current_until(self.state, sent, self.restarts) + self._ahead_by(slot)
            if part.current_at is not None and current_at > part.current_at:
                self._write(slot, structs.replace(part, current_at=current_at))
                self._go_on(slot)
        return bool(part and part.stamp == sent.stamp)

    def send(self, slot: Slot, sent: Outgoing) -> bool:
        """Whether it has sent anything."""
        parts, run, mates = self._parts, self._member.run, self.mates
        # One host sends for all that share a folder.
        is_shared = slot.opener and slot.opener[1] == self._member.directory
        sender = slot.opener[0] if slot.opener and is_shared else mates[0]
        if sender != self._number and sender in mates:
            return False
        mates = tuple(sorted({sender, *mates}))
        parts.store.traits(slot.traits)
        # A second process under this number would write over what may be a version by then.
        with parts.store.lock(parts.lock_name(slot.id, self._number), run.settings.lock_timeout):
            before, now = parts.part(slot, self._number), parts.slot(slot.id)
            if before and before.stamp == sent.stamp:
                return False
            if not now or now.is_done or (before and not self._withdraw(slot, before)):
                raise CkptflowError(f"{run.name}: {slot.unit} was closed meanwhile. Run again.")
            is_ahead = self._number not in now.unconfirmed  # else it only catches up
            is_begun = bool(before) or parts.has_announced(slot, self._number)
            parts.announce(slot, self._number, (save.name for save in sent.share.checkpoints))
            share = sent.share if sender == self._number else Share(slot.unit, [])
            part = upload_share(self.state, share, slot, resume=is_begun)
            ahead = self._ahead_by(slot)
            part = structs.replace(
                part,
                saved_at=sent.share.saved_at,
                stamp=sent.stamp,
                written_at=sent.written_at + ahead,
                current_at=current_until(self.state, sent, self.restarts) + ahead,
                replaces=_last_word_of(before, sent) if before and is_ahead else 0,
                left_out=sent.left_out,
                mates=mates,
            )
            self._write(slot, part)
        self._go_on(slot)
        return sender == self._number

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
            self._parts.withdraw(slot, [self._number])
        return True

    def _write(self, slot: Slot, part: Part) -> None:
        empty = structs.replace(part, files=[], borrowed=[], read={})
        nodes = self.mates if part.files and slot.nodes > 1 else [self._number]
        for node in sorted(nodes, key=self._number.__eq__):
            self._parts.write_part(slot, node, part if node == self._number else empty)

    def _go_on(self, slot: Slot) -> None:
        if (now := self._parts.slot(slot.id)) is None:  # given up or finished meanwhile
            self._parts.withdraw(slot, self.mates)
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
            if self._number in now.unconfirmed and not self.has_part(now, sent):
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
