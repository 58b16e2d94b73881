"""Deletes versions from the archive: the manifest first, then the data."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain

from ckptflow.archive.claims import OwnClaim, claiming
from ckptflow.archive.manifest import Manifest
from ckptflow.archive.parts import Parts
from ckptflow.archive.records import FORKS, MANIFESTS, PINS
from ckptflow.archive.sharing import freed_bytes
from ckptflow.errors import CkptflowError, DamagedObjectError, LockError, collecting
from ckptflow.lineage.unknown_files import superseded
from ckptflow.log import log
from ckptflow.model.versions import Version
from ckptflow.pipeline.deleting import CHUNK, REST_SECONDS, Deleted, doomed, end_of_turn
from ckptflow.pipeline.grace import Marks, grace_for, unmark_kept, with_grace
from ckptflow.pipeline.in_doubt import unless_in_doubt
from ckptflow.pipeline.pending import clear_hopeless
from ckptflow.pipeline.sweep import delete_data, sweep
from ckptflow.pipeline.values import ready_for_retention
from ckptflow.pipeline.verify import find_damage
from ckptflow.rules.retention import Decision, in_their_place, plan
from ckptflow.runs.loading import after_writing, load, refreshed
from ckptflow.runs.state import RunState
from ckptflow.runs.workspace import require_exclusive
from ckptflow.settings import Policy
from ckptflow.stores.base import Lock
from ckptflow.stores.locks import BusyError
from ckptflow.stores.parallel import in_parallel


def plan_expiry(state: RunState, policy: Policy) -> Deleted:
    """What `expire` would do now. Nothing is written."""
    decisions = by_rules(state, policy)
    due = Marks(state, grace_for(state, policy, decisions)).waiting(doomed(decisions), mark=False)
    decisions = with_grace(state, decisions, due)
    freed, parts = would_free(state, doomed(decisions)), clear_hopeless(state, policy, apply=False)
    return Deleted(state, [*decisions, *parts], due=due, freed=freed)


def would_free(
    state: RunState,
    rows: Sequence[Version],
    what_stays: Callable[[Manifest], Iterable[Manifest]] = lambda manifest: (),
) -> int | None:
    """None if no row is compressed, since their sizes tell it then."""
    if not any(row.compressed for row in rows):
        return None
    ledger, ids = state.ledger, {row.id for row in rows}

    def manifests(versions: Iterable[str]) -> Iterator[Manifest]:
        for version_id in versions:
            with suppress(DamagedObjectError):
                yield ledger.read_manifest(ledger.kind_of(version_id), version_id)

    others = (v.id for v in state.history.versions if v.stored and v.compressed and v.id not in ids)
    rests = (rest for each in manifests(ids) for rest in what_stays(each))
    return freed_bytes(manifests(ids), chain(manifests(others), rests))


def expire(state: RunState, policy: Policy) -> Deleted:
    """Carry out the plan. The state is of a recent scan."""
    # Uploads that were cut short stay for the next pass to resume.
    state = sweep(state, resuming=None)
    done = Deleted(state, by_rules(state, policy))
    if policy.has_rules:  # else it has no opinion, so it leaves the marks of others' rules too
        if done.versions:
            state = ready_for_retention(state, policy, record=True)
        done = Expiry(state, policy).carry_out()
    parts = clear_hopeless(done.state, policy, apply=True)
    return replace(done, decisions=[*done.decisions, *parts])


def by_rules(state: RunState, policy: Policy) -> list[Decision]:
    now = state.run.workspace.now()
    return unless_in_doubt(state, plan(state.history, policy, "archive", now))


class Expiry:
    """`slim` takes the same steps, with other decisions and another way to take files away."""

    def __init__(self, state: RunState, policy: Policy) -> None:
        self._state, self._policy = state, policy
        self._errors: list[CkptflowError] = []
        self._checked: dict[str, bool] = {}  # and whether every byte was read
        self._planned: dict[str, Decision] = {}  # the newest decision on each version
        self._due: dict[str, float] = {}
        self._open: set[str] = set()  # the versions that are yet to be deleted or spared
        self._spared: dict[str, str] = {}  # with the reason
        self._gone: set[str] = set()
        self._before = state.history.versions
        self._has_leftovers = False  # shared pieces, for a later sweep

    def carry_out(self) -> Deleted:
        decisions = self._plan_on_sound_copies()
        self._unmark(decisions)
        self._due = Marks(self._state, self._grace(decisions)).waiting(doomed(decisions), mark=True)
        self._open = {row.id for row in doomed(decisions)} - self._due.keys()
        self._catch_up()
        with collecting(self._errors, self._state.run.name):
            while self._open:
                self._plan_on_sound_copies()
                self._take_turn()
                if self._open:
                    time.sleep(REST_SECONDS)
        self._catch_up()
        return self._result()

    def _catch_up(self) -> None:
        if self._state.ledger.digest != self._state.ledger_digest:
            self._state = after_writing(self._state)

    def _result(self) -> Deleted:
        due = {v: at for v, at in self._due.items() if not self._planned[v].keep}
        left = {row.id for row in doomed(self._planned.values())} - self._gone - due.keys()
        decisions = [
            Decision(each.version, True, self._spared.get(v, "could not be deleted"))
            if v in left
            else each
            for v, each in self._planned.items()
            if v in self._gone or self._state.ledger.has(MANIFESTS, v)
        ]
        decisions = with_grace(self._state, decisions, due)
        is_final = not (left or self._spared or self._has_leftovers)
        return Deleted(self._state, decisions, tuple(self._errors), due, is_final, self._freed())

    def _freed(self) -> int | None:
        if not any(row.compressed and row.id in self._gone for row in self._before):
            return None
        after = {row.id: row.stored_bytes or 0 for row in self._state.history.versions}
        rows = (v for v in self._before if v.stored and (v.id in self._gone or after.get(v.id)))
        return max(0, sum((row.stored_bytes or 0) - after.get(row.id, 0) for row in rows))

    def _decisions(self) -> list[Decision]:
        return by_rules(self._state, self._policy)

    def _unmark(self, decisions: Sequence[Decision]) -> None:
        unmark_kept(self._state, decisions)

    def _plan(self) -> list[Decision]:
        decisions = self._decisions()
        self._planned |= {d.version.id: d for d in decisions if d.version.id not in self._gone}
        return decisions

    def _grace(self, decisions: Sequence[Decision]) -> float | None:
        return grace_for(self._state, self._policy, decisions)

    def _unchecked(self, decisions: Sequence[Decision]) -> dict[str, bool]:
        """Older versions go only if the newest ones that stay in their place are really there.

        A size says little. So without checksums the newest is read, once something is due to go.
        """
        reads = bool(self._open) and not self._state.ledger.store.traits.keeps_checksums
        wanted: dict[str, bool] = {}
        for rows in in_their_place(decisions) if doomed(decisions) else ():
            wanted |= {row.id: reads and row is rows[-1] for row in rows[-self._policy.min_keep :]}
        return {v: deep for v, deep in wanted.items() if self._checked.get(v) not in (deep, True)}

    def _plan_on_sound_copies(self) -> list[Decision]:
        while unchecked := self._unchecked(decisions := self._plan()):
            state, deep = self._state, any(unchecked.values())
            newest = sorted(v for v, each in unchecked.items() if each == deep)
            self._checked |= dict.fromkeys(newest, deep)
            found = find_damage(state.run, state.ledger, newest, deep=deep)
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
                self._has_leftovers |= bool(claim.record.deleting)
        except LockError as error:
            if not isinstance(error, BusyError):
                with suppress(CkptflowError):  # or else the next pass puts the manifests back
                    self._state = sweep(self._state, resuming=None)
            raise
        self._catch_up()

    def _remove_manifests(self, claim: OwnClaim, lock: Lock) -> None:
        """Leaves in the claim the versions whose data is to go."""
        began, state = time.monotonic(), refreshed(self._state)
        # A record can change without changing the listing.
        if state is self._state:
            state = load(state.run, None, state.verdicts)
        self._state, ledger = state, state.ledger
        claim.ledger = ledger
        state.require_sound()
        decisions = self._plan()
        self._unmark(decisions)
        rows = [row for row in doomed(decisions) if row.id in self._open]
        self._open = {row.id for row in rows}
        if not rows or self._unchecked(decisions):
            return
        pins = ledger.held
        self._claim(claim, rows)
        for rival in claim.rivals():
            record = rival.record
            for version_id in self._open & {*record.uploading, *record.deleting, *record.borrowing}:
                self._spare(version_id, f"{rival.holder} is at work on it")
        for slot in Parts.of(ledger).slots() if any(row.compressed for row in rows) else ():
            for version_id in self._open.intersection(slot.lenders):
                self._spare(version_id, f"the parts of {slot.unit} may share its tensors")
        rows = [row for row in rows if row.id in self._open]
        removed: dict[str, list[str]] = {}
        marks = Marks(state, self._grace([*self._planned.values()]))
        deadline = end_of_turn(began, time.monotonic())
        while rows and time.monotonic() < deadline:
            chunk = rows[:CHUNK]
            del rows[:CHUNK]
            self._open -= {row.id for row in chunk}
            # Another process may have taken a mark off, or set it anew.
            self._due |= marks.waiting(chunk, mark=True)
            lock.check()
            removed |= self._take_away([row for row in chunk if row.id not in self._due], lock)
        _decide(claim, lock, removed, pins)

    def _claim(self, claim: OwnClaim, rows: Sequence[Version]) -> None:
        claim.write(deleting={v.id: claim.ledger.data_keys(v, v.checkpoint.files) for v in rows})

    def _take_away(self, rows: list[Version], lock: Lock) -> dict[str, list[str]]:
        """The keys that each version no longer needs."""
        ledger, workspace = self._state.ledger, self._state.run.workspace

        def retire(row: Version) -> Manifest | None:
            manifest = ledger.try_manifest(row.id)
            if not isinstance(manifest, Manifest):
                self._errors.append(CkptflowError(f"{row.name} was not expired: {manifest}"))
                return None
            if manifest.version.is_unread and not row.is_unread:  # their own record will go
                manifest = replace(manifest, version=manifest.version._replace(values=row.values))
            ledger.retire(manifest, workspace.event("expired", row, once_for=manifest.archived_at))
            return manifest

        keys = {each.version.id: each.keys for each in in_parallel(retire, rows) if each}
        lock.check()
        ledger.remove(MANIFESTS, keys)
        return keys

    def _spare(self, version_id: str, reason: str) -> None:
        self._spared[version_id] = reason
        self._open.discard(version_id)


def _decide(claim: OwnClaim, lock: Lock, removed: dict[str, list[str]], pins: set[str]) -> None:
    """Data may go only if the lease held from the plan until now, and no pin came in late."""
    ledger = claim.ledger
    lock.check()
    try:
        claim.write(deleting=removed, is_decided=True)
        # Again, since whoever took the lock before that write may have put the manifests back.
        lock.check()
        ledger.list_again(PINS)
        ledger.list_again(FORKS)
        if ledger.held - pins:
            raise LockError(f"A save of {ledger.run} was pinned during the expiry. Run again.")
    except BaseException:
        claim.note(is_decided=False)
        raise


class _Superseding(Expiry):
    """Needs no policy, and so takes no notice of any policy's marks."""

    def _decisions(self) -> list[Decision]:
        history = self._state.history
        old, rows = superseded(history), (v for v in history.versions if v.is_unknown and v.stored)
        return [Decision(row, row.id not in old, "a later state supersedes it") for row in rows]

    def _unmark(self, decisions: Sequence[Decision]) -> None:
        pass

    def _grace(self, decisions: Sequence[Decision]) -> None:
        return None


def drop_old_states(state: RunState) -> RunState:
    """Of the unknown files. They stay where the archive allows no deleting."""
    if not superseded(state.history) or state.history.rivals:
        return state
    done = _Superseding(state, Policy(min_keep=1)).carry_out()
    for error in done.errors:
        log.info(f"{state.run.name}: earlier states of its unknown files stay. {error}")
    return done.state
