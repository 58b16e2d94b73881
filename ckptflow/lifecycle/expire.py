"""Deletes versions from the archive: the manifest first, then the data."""

from ckptflow.archive.intents import declare, read_intents, sweep
from ckptflow.archive.manifest import Manifest
from ckptflow.archive.records import EXPIRED, MANIFESTS
from ckptflow.errors import CkptflowError, Errors
from ckptflow.history.retention import Decision, plan
from ckptflow.lifecycle.deleted import Deleted
from ckptflow.lifecycle.verify import find_damage
from ckptflow.runs.loading import after_writing
from ckptflow.runs.state import RunState
from ckptflow.runs.workspace import require_exclusive
from ckptflow.settings import Policy
from ckptflow.stores.base import Lock


def plan_expiry(state: RunState, policy: Policy) -> list[Decision]:
    return plan(state.history, policy, "archive", state.run.workspace.now())


def expire(state: RunState, policy: Policy, lock: Lock) -> Deleted:
    """Carry out the plan. The state is current, and of a scan made under the lock."""
    planned = _plan_on_sound_copies(state, policy)
    state, decisions, errors = planned.state, list(planned.decisions), list(planned.errors)
    ledger, workspace = state.ledger, state.run.workspace
    unfinished = read_intents(ledger)
    if not planned.versions and not unfinished:
        return planned
    require_exclusive(lock, workspace)
    # Uploads that were cut short stay for the next pass to resume.
    uploads = {name: keys for name, keys in unfinished.items() if not ledger.has(EXPIRED, name)}
    manifests = []
    for index, (row, keep, _) in enumerate(decisions):
        manifest = None if keep else ledger.try_manifest(row.id)
        if isinstance(manifest, Manifest):
            manifests.append(manifest)
        elif manifest is not None:
            errors.append(CkptflowError(f"{row.name} was not expired: {manifest}"))
            decisions[index] = Decision(row, True, "could not be deleted")
    keys = {m.version.id: [stored.key for stored in m.objects] for m in manifests}
    declare(ledger, keys)
    for manifest in manifests:
        row = manifest.version
        ledger.retire(manifest, workspace.event("expired", row, once_for=manifest.archived_at))
        lock.check()
        ledger.remove(MANIFESTS, [row.id])
    lock.check()
    uploads = {name: each for name, each in uploads.items() if name not in keys}
    sweep(ledger, unfinished | keys, resuming=uploads, current=declare(ledger, uploads))
    return Deleted(after_writing(state), decisions, tuple(errors))


def _plan_on_sound_copies(state: RunState, policy: Policy) -> Deleted:
    """Older versions go only if the newest ones that are kept in their place are really there."""
    checked: set[str] = set()
    errors: Errors = ()
    while True:
        decisions = plan_expiry(state, policy)
        kept: dict[str, list[str]] = {}
        for row, keep, _ in decisions if not all(each.keep for each in decisions) else ():
            if keep and row.restorable and row.can_resume:
                kept.setdefault(row.save.series, []).append(row.id)
        newest = {each for ids in kept.values() for each in ids[-policy.min_keep :]} - checked
        if not newest:
            return Deleted(state, decisions, errors)
        checked |= newest
        found = find_damage(state.run, state.ledger, sorted(newest), deep=False)
        errors += found.errors
        for version_id, damage in found.damaged.items():
            state.ledger.mark_damaged(version_id, damage)
        state = after_writing(state) if found.damaged else state
