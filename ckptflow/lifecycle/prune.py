"""Deletes local checkpoints, each only once it is proved that the archive can give it back."""

from pathlib import Path

from ckptflow.archive.manifest import Manifest
from ckptflow.errors import (
    CkptflowError,
    DamagedObjectError,
    UsageError,
    collecting,
    distinct_errors,
)
from ckptflow.history.retention import Decision, plan
from ckptflow.lifecycle.deleted import Deleted
from ckptflow.model.versions import Version
from ckptflow.runs.loading import without_saves
from ckptflow.runs.state import Run, RunState
from ckptflow.runs.workspace import require_exclusive
from ckptflow.settings import Policy
from ckptflow.stores.base import Lock
from ckptflow.transfer.confirm import confirm
from ckptflow.workdir.locking import folder_lock
from ckptflow.workdir.pruning import deleting, share_a_file_system, unarchived_entries


def plan_prune(state: RunState, policy: Policy) -> list[Decision]:
    """Decisions on what is in this folder; copies in other folders do not count toward a rule."""
    decisions = plan(state.history, policy, "disk", state.run.workspace.now(), among=state.here)
    for index, (row, keep, _) in enumerate(decisions):
        if not keep and (others := unarchived_entries(Path(state.run.scan.root), row.save)):
            decisions[index] = Decision(row, True, f"{others[0]} is not archived")
    return decisions


def refuse_same_disk(run: Run, policy: Policy) -> None:
    archive = run.settings.archive
    if "://" in archive or policy.allow_same_disk or run.settings.allow_same_disk:
        return
    if share_a_file_system(Path(run.scan.root), archive):
        raise UsageError(
            f"The archive {archive} is on the same file system as {run.scan.root}, so one failure "
            "would take both. Use another archive, or --allow-same-disk (allow_same_disk = true)."
        )


def prune(state: RunState, policy: Policy, lock: Lock) -> Deleted:
    """Carry out the plan. The state is current, and of a scan made under the lock."""
    run, decisions = state.run, plan_prune(state, policy)
    if policy.has_rules:
        refuse_same_disk(run, policy)
    if all(decision.keep for decision in decisions):
        return Deleted(state, decisions)
    require_exclusive(lock, run.workspace)
    total = sum(decision.version.size or 0 for decision in decisions if not decision.keep)
    errors: list[CkptflowError] = []
    root = Path(run.scan.root)
    with folder_lock(root), run.workspace.meter(f"prune {run.name}", total) as progress:
        for index, decision in enumerate(decisions):
            if not decision.keep:
                decisions[index] = Decision(decision.version, True, "could not be deleted")
                with collecting(errors, run.name):
                    _delete(state, decision.version, lock)
                    decisions[index] = decision
                progress(decision.version.size or 0)
    pruned = [decision.version for decision in decisions if not decision.keep]
    return Deleted(without_saves(state, pruned), decisions, distinct_errors(errors))


def _delete(state: RunState, row: Version, lock: Lock) -> None:
    restores = sum(e.action == "restored" and e.version == row.id for e in state.history.events)
    identities = [state.run.scan.source.identity(file.token) for file in row.save.files]
    with deleting(Path(state.run.scan.root), row, _confirmed_manifest(state, row)):
        lock.check()
        # The same files after a crash are the same event; copied back, they are other files.
        state.ledger.log(state.run.workspace.event("pruned", row, once_for=(identities, restores)))
        lock.check()


def _confirmed_manifest(state: RunState, row: Version) -> Manifest:
    ledger, options = state.ledger, state.run.workspace.transfer
    try:
        manifest = ledger.manifest(row.id, fresh=True)
    except DamagedObjectError as error:
        errors: list[CkptflowError] = [error]
    else:
        wrong = confirm(ledger.store, manifest.objects, options, lambda done: None, level="sure")
        if not (errors := [error for _, error in wrong]):
            return manifest
    ledger.mark_damaged(row.id, errors)
    raise CkptflowError(f"{row.name} was not pruned: {errors[0]}")
