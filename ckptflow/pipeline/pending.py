"""Saves of several hosts that are not whole yet: who is awaited, and which never will be."""

from collections.abc import Sequence
from dataclasses import dataclass

from ckptflow.archive.parts import Parts, Slot
from ckptflow.archive.records import EXPIRED, MANIFESTS
from ckptflow.formats.sharing import is_named_like_an_export
from ckptflow.model.checkpoints import Checkpoint, FileEntry
from ckptflow.model.versions import Place, Presence, Version
from ckptflow.rules.retention import Decision
from ckptflow.runs.state import RunState
from ckptflow.runs.workspace import require_exclusive
from ckptflow.settings import Policy
from ckptflow.stores.parallel import in_parallel
from ckptflow.text import some


@dataclass(frozen=True, slots=True)
class Pending:
    slot: Slot
    awaited: Sequence[int]
    is_hopeless: bool = False
    is_overdue: bool = False  # the run has no later save, and nobody has begun to send the rest
    folder: str | None = None  # of a part that has come, where someone has looked it up

    def __str__(self) -> str:
        slot, plural = self.slot, "s" * (len(self.awaited) > 1)
        nodes = f"node{plural} {some(self.awaited)} of {slot.nodes}"
        if self.is_hopeless:
            cause = (
                f"no part came from {nodes}" if self.awaited else slot.flaw or "it is of two tries"
            )
            return f"{slot.unit} can never become whole: {cause}"
        if self.awaited:
            return f"{slot.unit} awaits {nodes}"
        if slot.unconfirmed:
            doubted = some(slot.unconfirmed)
            return f"{slot.unit} awaits word from node {doubted} that its part is of the same try"
        if slot.flaw:
            return f"{slot.unit} has all its parts, but they are not whole: {slot.flaw}"
        return f"{slot.unit} has all its parts, which the next command with --node puts together"

    def summary(self) -> dict[str, object]:
        slot = self.slot
        known = {"run": slot.run, "name": slot.unit, "step": slot.step, "nodes": slot.nodes}
        state = {"awaited": self.awaited, "hopeless": self.is_hopeless, "overdue": self.is_overdue}
        return known | state | {"message": str(self)}


def pending_saves(state: RunState) -> list[Pending]:
    """Oldest first. A part is given up only once the run has a newer save, and none is to come."""
    parts, patience = Parts.of(state.ledger), state.run.settings.timers.lease
    whole = [
        v for v in state.history.versions if v.restorable and v.checkpoint.resumable is not False
    ]
    whole = [v for v in whole if not is_named_like_an_export(v.checkpoint)]  # one host's word
    slots = sorted(
        (s for s in parts.slots() if not s.is_done), key=lambda s: (s.arrival, s.step or 0)
    )

    def judge(slot: Slot) -> Pending:
        awaited = parts.awaited(slot)
        is_stuck = (
            not parts.senders(slot) >= {*awaited}
            if awaited
            else bool(slot.flaw or slot.unconfirmed)
        )
        if slot.is_given_up or any(
            (v.arrival, v.step or 0) > (slot.arrival, slot.step or 0) for v in whole
        ):
            return Pending(slot, awaited, slot.is_given_up or is_stuck)
        is_overdue = is_stuck and (slot is not slots[-1] or parts.age_of(slot) > patience)
        return Pending(slot, awaited, is_overdue=is_overdue)

    return list(map(judge, slots))


def clear_hopeless(state: RunState, policy: Policy, *, apply: bool) -> list[Decision]:
    """For `expire`. Its grace counts from when the first part came."""
    parts, decisions = Parts.of(state.ledger), []
    for pending in pending_saves(state):
        slot = pending.slot
        goes = pending.is_hopeless and parts.age_of(slot) >= (policy.grace or 0)
        prefixes = {each: name for name in parts.announced(slot) for each in slot.prefixes_of(name)}
        objects = {
            k: n for each in in_parallel(parts.store.list, prefixes) for k, n in each.items()
        }
        if goes and apply:
            goes = _clear(state, parts, pending, prefixes)
        reason = str(pending).removeprefix(f"{slot.unit} ")
        decisions.append(Decision(_as_row(slot, sum(objects.values())), not goes, reason))
    return decisions


def _clear(state: RunState, parts: Parts, pending: Pending, prefixes: dict[str, str]) -> bool:
    slot, ledger, workspace = pending.slot, state.ledger, state.run.workspace
    with workspace.lock(slot.run) as lock:
        require_exclusive(lock, workspace)
        ledger.list_again()
        versions = [slot.version_of(name) for name in prefixes.values()]
        if any(ledger.has(kind, each) for each in versions for kind in (MANIFESTS, EXPIRED)):
            return False  # it has become whole after all, or is being put together
        now = parts.slot(slot.id)
        if now is None or not (
            now.is_given_up or now.flaw or now.unconfirmed or parts.awaited(now)
        ):
            return False
        lock.check()
        parts.give_up(now)
        lock.check()
    for prefix in prefixes:
        parts.store.abort_uploads(prefix)
        parts.store.delete(parts.store.list(prefix))
    parts.close(slot)
    return True


def _as_row(slot: Slot, size: int) -> Version:
    files = (FileEntry(slot.unit, "other", size),)
    save = Checkpoint(slot.unit, "parts", slot.unit, slot.step, files=files)
    return Version(slot.id, save, "broken", (Presence(Place("", ""), False),))
