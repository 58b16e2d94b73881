"""Deletes local checkpoints, each only once it is proved that the archive can give it back."""

from collections import Counter
from collections.abc import Container
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path

from ckptflow.archive.claims import live_claims
from ckptflow.archive.layout import run_token
from ckptflow.archive.ledger import Ledger
from ckptflow.archive.manifest import Manifest
from ckptflow.archive.records import MANIFESTS, PINS, SLIMMED
from ckptflow.archive.snapshots import is_archived
from ckptflow.errors import (
    CkptflowError,
    DamagedObjectError,
    StoreError,
    UsageError,
    collecting,
    distinct_errors,
)
from ckptflow.log import log
from ckptflow.model.history import Event
from ckptflow.model.versions import Version
from ckptflow.pipeline.deleting import Deleted, doomed
from ckptflow.pipeline.in_doubt import kept_as_a_guess, unless_in_doubt
from ckptflow.pipeline.shares import share_to_confirm
from ckptflow.pipeline.values import ready_for_retention
from ckptflow.rules.finishing import clear_if_finished
from ckptflow.rules.retention import Decision
from ckptflow.runs.joining import plan_for_a_folder
from ckptflow.runs.loading import after_writing, refreshed, without_folder, without_saves
from ckptflow.runs.reporting import report_folder
from ckptflow.runs.search import scan_options
from ckptflow.runs.state import Run, RunState
from ckptflow.runs.workspace import require_exclusive
from ckptflow.settings import Policy
from ckptflow.sources.bucket import BucketSource
from ckptflow.sources.uris import is_uri
from ckptflow.stores.base import Lock
from ckptflow.stores.disk import DiskFullError
from ckptflow.stores.locks import BusyError
from ckptflow.stores.mounts import memory_below
from ckptflow.transfer.confirm import confirm
from ckptflow.workdir import bucket_pruning
from ckptflow.workdir.locking import FolderLock, folder_lock
from ckptflow.workdir.pointers import remove_pointers
from ckptflow.workdir.pruning import (
    deleting,
    deleting_aside,
    has_leftovers,
    reason_to_keep,
    share_a_file_system,
)


@dataclass(frozen=True, kw_only=True)
class Pruning(Policy):
    """A policy with what only one command, or only a look at all runs, can add to it."""

    needed: frozenset[str] = frozenset()  # the versions that its budget needs gone
    finished: bool = False  # a finished run goes altogether
    aside: frozenset[str] = frozenset()  # only what is set aside of these goes, whatever the rules

    @classmethod
    def of(cls, policy: Policy) -> "Pruning":
        return cls(**vars(policy))


def plan_prune(state: RunState, policy: Policy) -> list[Decision]:
    """Decisions on what is in this folder."""
    now, here = state.run.workspace.now(), state.here
    pruning = Pruning.of(policy)
    if pruning.aside:
        wanted = pruning.aside & {each.version for each in state.run.scan.whole_aside()}
        rows = (row for row in state.history.versions if row.id in wanted and row.restorable)
        return [
            Decision(row, False, "makes room") for row in rows if not kept_as_a_guess(state, row)
        ]
    decisions = unless_in_doubt(state, plan_for_a_folder(state.history, policy, now, here))
    if pruning.has_budget:
        decisions = [_under_budget(decision, pruning.needed) for decision in decisions]
    if pruning.finished:
        decisions = clear_if_finished(state.history, decisions, state.run.scan.linked_from_outside)
    reasons = {row.id: _reason_to_keep(state, row) for row in doomed(decisions)}
    return [
        Decision(each.version, True, reason) if (reason := reasons.get(each.version.id)) else each
        for each in decisions
    ]


def _reason_to_keep(state: RunState, row: Version) -> str | None:
    if (run := state.run).in_place:
        return "its source has archive = false"
    if why := kept_as_a_guess(state, row):
        return why
    if row.id in state.aside:
        return None if run.scan.whole_aside(row.id) else "it was not whole when it was set aside"
    if isinstance(source := run.scan.source, BucketSource):
        return bucket_pruning.reason_to_keep(source, run.scan.root, row.checkpoint, _secrets(run))
    return reason_to_keep(Path(run.scan.root), row.checkpoint, scan_options(run.settings))


def _secrets(run: Run) -> set[str]:
    return {file.path for file in run.scan.withheld}


def _under_budget(decision: Decision, needed: Container[str]) -> Decision:
    if decision.keep:
        return decision
    if decision.version.id in needed:
        return Decision(decision.version, False, "makes room")
    return Decision(decision.version, True, "there is room for it")


def refuse_same_disk(run: Run, policy: Policy) -> None:
    """Or an archive in memory: neither holds a copy that outlasts the run's disk."""
    archive, root = run.settings.archive, run.scan.root
    if run.in_place or is_uri(archive) or policy.allow_same_disk or run.settings.allow_same_disk:
        return
    remedy = "Use another archive, or --allow-same-disk (allow_same_disk = true)."
    # What is set aside makes room even there: the job would fail otherwise.
    is_exempt = is_uri(root) or Pruning.of(policy).aside
    if not is_exempt and share_a_file_system(Path(root), archive):
        raise UsageError(
            f"The archive {archive} is on the same file system as {root}, so one failure "
            f"would take both. {remedy}",
            way_on="--allow-same-disk",
        )
    if memory := memory_below(Path(archive)):
        raise UsageError(
            f"The archive {archive} is not durable: {memory.point} ({memory.kind}) loses its "
            f"files when the machine stops. {remedy}",
            way_on="--allow-same-disk",
        )


def prune(state: RunState, policy: Policy) -> Deleted:
    """Scan the folder again, and carry out the plan for what it holds then."""
    if not doomed(decisions := plan_prune(state, policy)):
        state = refreshed(state, scan_again=True)
        decisions = plan_prune(state, policy)
    if policy.has_rules or doomed(decisions):
        refuse_same_disk(state.run, policy)
    if not doomed(decisions):
        return Deleted(state, decisions)
    if doubt := state.run.workspace.archive.traits.doubt():
        raise StoreError(doubt)
    return _Deleting(state, policy).carry_out()


class _SparedError(CkptflowError):
    """A reason to keep a save that came up after the plan."""


class _Deleting:
    def __init__(self, state: RunState, policy: Policy) -> None:
        self._state, self._policy = state, policy
        self._decisions: dict[str, Decision] = {}
        self._errors: list[CkptflowError] = []
        self._unlogged: list[Event] = []
        self._is_final = self._can_lock = True

    def carry_out(self) -> Deleted:
        run = self._state.run
        with collecting(self._errors, run.name), _one_prune_at_a_time(run) as held:
            self._plan_and_delete(held)
        try:
            for event in self._unlogged:
                self._state.ledger.log(event)
        except DiskFullError as error:
            log.warning(f"What was pruned is missing from the log. {error}")
        decisions, errors = list(self._decisions.values()), distinct_errors(self._errors)
        if not decisions and errors:  # the folder was not even scanned
            raise errors[0]
        return Deleted(after_writing(self._state), decisions, errors, is_final=self._is_final)

    def _plan_and_delete(self, held: FolderLock | Lock) -> None:
        run = self._state.run
        self._state = refreshed(self._state, scan_again=True)
        self._state.require_sound()
        self._state = ready_for_retention(self._state, self._policy, record=True)
        plan = {each.version.id: each for each in plan_prune(self._state, self._policy)}
        rows = doomed(plan.values())
        self._decisions = plan | {v.id: Decision(v, True, "could not be deleted") for v in rows}
        events, total = self._state.history.events, sum(row.size or 0 for row in rows)
        self._restores = Counter(each.version for each in events if each.action == "restored")
        self._scanned = {save.name: save for save in self._state.run.scan.checkpoints}
        try:
            with run.workspace.meter(f"prune {run.name}", total) as progress:
                for row in rows:
                    self._try_one(plan[row.id], held)
                    progress(row.size or 0)
        finally:
            pruned = doomed(self._decisions.values())
            if pruned := [row for row in pruned if self._goes_altogether(row)]:
                self._state = without_saves(self._state, pruned)
        if pruned and not self._state.in_sight:
            self._remove_pointers()

    def _goes_altogether(self, row: Version) -> bool:
        """A job that redoes a save to the bit leaves one version both in sight and set aside."""
        return row.id in self._state.aside or not Pruning.of(self._policy).aside

    def _remove_pointers(self) -> None:
        """They would lead a trainer to a save that is gone. A restore brings them back."""
        state = self._state
        if state.snapshot and is_archived(state.ledger, state.snapshot):
            if is_uri(root := state.run.scan.root):
                bucket_pruning.remove_pointers(root, state.run.settings, state.snapshot)
            else:
                remove_pointers(Path(root), state.snapshot)
            self._state = without_folder(report_folder(state))

    def _try_one(self, decision: Decision, held: FolderLock | Lock) -> None:
        row, errors = decision.version, list[CkptflowError]()
        with collecting(errors, self._state.run.name):
            self._delete(row, held)
            self._decisions[row.id] = decision
        for error in errors:
            if isinstance(error, BusyError) or not self._can_lock:
                raise error
            if isinstance(error, _SparedError):
                self._decisions[row.id], self._is_final = Decision(row, True, str(error)), False
            else:
                self._errors.append(error)

    def _delete(self, row: Version, held: FolderLock | Lock) -> None:
        run, ledger, restores = self._state.run, self._state.ledger, self._restores[row.id]
        identities = [run.scan.source.identity(file.token) for file in row.checkpoint.files]
        # The same files after a crash are the same event; copied back, they are other files.
        event = run.workspace.event("pruned", row, once_for=(identities, restores))
        manifest, root = _confirmed_manifest(self._state, row), run.scan.root
        # The first host's disk is the one on record, and the only one that holds back an expiry.
        is_on_record = not (run.node and run.node.number)
        aside, options = run.scan.whole_aside(row.id), scan_options(run.settings)
        in_sight = row.id not in self._state.aside and self._goes_altogether(row)
        deletion: AbstractContextManager[None] = nullcontext()
        if is_uri(root):
            save = self._scanned.get(row.name, row.checkpoint)
            deletion = bucket_pruning.deleting(
                root, run.settings, save, manifest, ledger, _secrets(run)
            )
        elif in_sight:
            deletion = deleting(Path(root), row, manifest, options)
        # The run's lock is taken once the save is hashed, and kept until it is gone.
        with ExitStack() as locked, deleting_aside(Path(root), aside, manifest, options), deletion:
            lock = None
            # On a full disk the lock's file may not exist, and then nobody holds it.
            with suppress(DiskFullError):
                if is_on_record:
                    lock = locked.enter_context(run.workspace.lock(run.name))
                    self._can_lock = lock.exclusive
                    require_exclusive(lock, run.workspace)
            if in_sight and not (is_uri(root) or has_leftovers(root)):
                raise _SparedError("another process put it back")
            _take_last_look(ledger, row)
            try:
                if is_on_record:
                    ledger.log(event)
            except DiskFullError:
                self._unlogged.append(event)
            if lock:
                lock.check()
            held.check()


def _one_prune_at_a_time(run: Run) -> AbstractContextManager[FolderLock | Lock]:
    if is_uri(run.scan.root):
        return run.workspace.archive.lock(f"{run_token(run.name)}.prune", run.settings.lock_timeout)
    return folder_lock(Path(run.scan.root), run.settings.lock_timeout)


def _take_last_look(ledger: Ledger, row: Version) -> None:
    for claim in live_claims(ledger):
        if row.id in claim.record.deleting:
            raise _SparedError(f"{claim.holder} is deleting its archived copy")
    if row.stored and ledger.store.head(ledger.key(MANIFESTS, row.id)) is None:
        raise _SparedError("no longer archived")
    if not row.slimming and ledger.store.head(ledger.key(SLIMMED, row.id)):
        raise _SparedError("its archived copy was slimmed")
    ledger.list_again(PINS)
    if ledger.has(PINS, row.id):
        raise _SparedError("pinned")


def _confirmed_manifest(state: RunState, row: Version) -> Manifest:
    ledger, options = state.ledger, state.run.workspace.transfer
    try:
        manifest = ledger.manifest(row.id, fresh=True)
        objects = manifest.objects
        if state.run.node:
            manifest, objects = share_to_confirm(state, row, manifest)
    except DamagedObjectError as error:
        errors: list[CkptflowError] = [error]
    else:
        wrong = confirm(ledger.store, objects, options, lambda done: None, level="sure")
        if not (errors := [error for _, error in wrong]):
            return manifest
    ledger.list_again(MANIFESTS)  # an expiry may have run meanwhile
    if ledger.has(MANIFESTS, row.id):
        ledger.mark_damaged(row.id, errors)
    raise CkptflowError(f"{row.name} was not pruned: {errors[0]}")
