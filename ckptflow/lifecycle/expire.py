"""Deletes versions from the archive: the manifest first, then the data."""

import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from ckptflow.archive.claims import OwnClaim, claiming
from ckptflow.archive.manifest import Manifest
from ckptflow.archive.records import MANIFESTS, PINS
from ckptflow.errors import CkptflowError, LockError, collecting
from ckptflow.history.retention import Decision, plan
from ckptflow.lifecycle.backlog import object_key
from ckptflow.lifecycle.deleted import Deleted
from ckptflow.lifecycle.grace import unmark_kept, waiting, with_grace
from ckptflow.lifecycle.later_starts import across_starts
from ckptflow.lifecycle.sweep import delete_data, sweep
from ckptflow.lifecycle.turns import CHUNK, REST_SECONDS, TURN_SECONDS
from ckptflow.lifecycle.values import ready_for_retention
from ckptflow.lifecycle.verify import find_damage
from ckptflow.model.versions import Version
from ckptflow.runs.loading import after_writing, load, refreshed
from ckptflow.runs.state import RunState
from ckptflow.runs.workspace import require_exclusive
from ckptflow.settings import Policy
from ckptflow.stores.base import Lock
from ckptflow.stores.locks import BusyError
from ckptflow.stores.parallel import in_parallel


def plan_expiry(state: RunState, policy: Policy) -> Deleted:
    """What `expire` would do now. Nothing is written."""
    decisions = _by_rules(state, policy)
    due = waiting(state, _doomed(decisions), policy.grace, mark=False)
    return Deleted(state, with_grace(state, decisions, due), due=due)


def expire(state: RunState, policy: Policy) -> Deleted:
    """Carry out the plan. The state is of a recent scan."""
    # Uploads that were cut short stay for the next pass to resume.
    state = sweep(state, resuming=None)
    if not policy.has_rules:  # it has no opinion, so it leaves the marks of others' rules too
        return Deleted(state, _by_rules(state, policy))
    if _doomed(_by_rules(state, policy)):
        state = ready_for_retention(state, policy, record=True)
    return _Expiry(state, policy).carry_out()


def _by_rules(state: RunState, policy: Policy) -> list[Decision]:
    now = state.run.workspace.now()
    return across_starts(state, "archive", lambda history, _: plan(history, policy, "archive", now))


def _doomed(decisions: Sequence[Decision]) -> list[Version]:
    return [decision.version for decision in decisions if not decision.keep]


class _Expiry:
    def __init__(self, state: RunState, policy: Policy) -> None:
        self._state, self._policy = state, policy
        self._errors: list[CkptflowError] = []
        self._checked: set[str] = set()
        self._planned: dict[str, Decision] = {}  # the newest decision on each version
        self._due: dict[str, float] = {}
        self._open: set[str] = set()  # the versions that are yet to be deleted or spared
        self._spared: dict[str, str] = {}  # with the reason
        self._gone: set[str] = set()

    def carry_out(self) -> Deleted:
        decisions = self._plan_on_sound_copies()
        unmark_kept(self._state, decisions)
        self._due = waiting(self._state, _doomed(decisions), self._policy.grace, mark=True)
        self._open = {row.id for row in _doomed(decisions)} - self._due.keys()
        self._catch_up()
        with collecting(self._errors, self._state.run.name):
            while self._open:
                self._take_turn()
                if self._open:
                    time.sleep(REST_SECONDS)
                    self._plan_on_sound_copies()
        self._catch_up()
        return self._result()

    def _catch_up(self) -> None:
        if self._state.ledger.digest != self._state.ledger_digest:
            self._state = after_writing(self._state)

    def _result(self) -> Deleted:
        due = {v: at for v, at in self._due.items() if not self._planned[v].keep}
        decisions = [
            Decision(row, True, self._spared.get(row.id, "could not be deleted"))
            if not (keep or row.id in self._gone or row.id in due)
            else Decision(row, keep, reason)
            for row, keep, reason in self._planned.values()
            if row.id in self._gone or self._state.ledger.has(MANIFESTS, row.id)
        ]
        decisions = with_grace(self._state, decisions, due)
        is_final = not self._spared and all(
            each.keep or v in self._gone or v in due for v, each in self._planned.items()
        )
        return Deleted(self._state, decisions, tuple(self._errors), due, is_final)

    def _plan(self) -> list[Decision]:
        decisions = _by_rules(self._state, self._policy)
        self._planned |= {decision.version.id: decision for decision in decisions}
        return decisions

    def _unchecked(self, decisions: Sequence[Decision]) -> set[str]:
        """Older versions go only if the newest ones that stay in their place are really there."""
        kept: dict[str, list[str]] = {}
        for row, keep, _ in decisions if _doomed(decisions) else ():
            if keep and row.restorable and row.can_resume:
                kept.setdefault(row.save.series, []).append(row.id)
        return {v for ids in kept.values() for v in ids[-self._policy.min_keep :]} - self._checked

    def _plan_on_sound_copies(self) -> list[Decision]:
        while newest := self._unchecked(decisions := self._plan()):
            state = self._state
            self._checked |= newest
            found = find_damage(state.run, state.ledger, sorted(newest), deep=False)
            self._errors += found.errors
            if found.damaged:
                state.ledger.list_again(MANIFESTS)  # another expiry may have run meanwhile
                for version_id, damage in found.damaged.items():
                    if state.ledger.has(MANIFESTS, version_id):
                        state.ledger.mark_damaged(version_id, damage)
                self._state = after_writing(state)
        return decisions

    def _take_turn(self) -> None:
        run = self._state.run
        try:
            with claiming(self._state.ledger) as claim:
                with run.workspace.lock(run.name) as lock:
                    require_exclusive(lock, run.workspace)
                    self._remove_manifests(claim, lock)
                self._gone.update(claim.record.deleting)
                delete_data(claim)
        except LockError as error:
            if not isinstance(error, BusyError):
                with suppress(CkptflowError):  # or else the next pass puts the manifests back
                    self._state = sweep(self._state, resuming=None)
            raise
        self._catch_up()

    def _remove_manifests(self, claim: OwnClaim, lock: Lock) -> None:
        """Leaves in the claim the versions whose data is to go."""
        state = refreshed(self._state)
        # A record can change without changing the listing.
        if state is self._state:
            state = load(state.run, None, state.verdicts)
        self._state, ledger = state, state.ledger
        claim.ledger = ledger
        state.require_sound()
        decisions = self._plan()
        unmark_kept(state, decisions)
        rows = [row for row in _doomed(decisions) if row.id in self._open]
        self._open = {row.id for row in rows}
        if not rows or self._unchecked(decisions):
            return
        pins = set(ledger.names(PINS))
        claim.write(
            deleting={v.id: [object_key(state.run, v, f) for f in v.save.files] for v in rows}
        )
        for rival in claim.rivals():
            for version_id in self._open & {*rival.record.uploading, *rival.record.deleting}:
                self._spare(version_id, f"{rival.holder} is at work on it")
        rows = [row for row in rows if row.id in self._open]
        removed: dict[str, list[str]] = {}
        deadline = time.monotonic() + TURN_SECONDS
        while rows and time.monotonic() < deadline:
            manifests, rows = self._retire(rows[:CHUNK], lock), rows[CHUNK:]
            lock.check()
            ledger.remove(MANIFESTS, [each.version.id for each in manifests])
            removed |= {m.version.id: [stored.key for stored in m.objects] for m in manifests}
        _decide(claim, lock, removed, pins)

    def _spare(self, version_id: str, reason: str) -> None:
        self._spared[version_id] = reason
        self._open.discard(version_id)

    def _retire(self, rows: list[Version], lock: Lock) -> list[Manifest]:
        ledger, workspace = self._state.ledger, self._state.run.workspace
        self._open -= {row.id for row in rows}
        # Another process may have taken a mark off, or set it anew.
        self._due |= waiting(self._state, rows, self._policy.grace, mark=True)
        rows = [row for row in rows if row.id not in self._due]

        def retire(row: Version) -> Manifest | None:
            manifest = ledger.try_manifest(row.id)
            if not isinstance(manifest, Manifest):
                self._errors.append(CkptflowError(f"{row.name} was not expired: {manifest}"))
                return None
            if manifest.version.is_unread and not row.is_unread:  # their own record will go
                manifest = replace(manifest, version=manifest.version._replace(values=row.values))
            ledger.retire(manifest, workspace.event("expired", row, once_for=manifest.archived_at))
            return manifest

        lock.check()
        return [manifest for manifest in in_parallel(retire, rows) if manifest]


def _decide(claim: OwnClaim, lock: Lock, removed: dict[str, list[str]], pins: set[str]) -> None:
    """Data may go only if the lease held from the plan until now, and no pin came in late."""
    ledger = claim.ledger
    lock.check()
    try:
        claim.write(deleting=removed, is_decided=True)
        # Again, since whoever took the lock before that write may have put the manifests back.
        lock.check()
        ledger.list_again(PINS)
        if set(ledger.names(PINS)) - pins:
            raise LockError(f"A save of {ledger.run} was pinned during the expiry. Run again.")
    except BaseException:
        claim.note(is_decided=False)
        raise
