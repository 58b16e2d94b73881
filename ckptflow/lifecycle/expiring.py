"""Deletes versions from the archive: the manifest first, then the data."""

from ckptflow.archive.intents import declare, read_intents, sweep
from ckptflow.archive.manifest import Manifest
from ckptflow.errors import CkptflowError
from ckptflow.history.retention import Decision, plan
from ckptflow.lifecycle.run_work import RunWork
from ckptflow.lifecycle.verifying import check_versions
from ckptflow.lifecycle.workspace import require_exclusive
from ckptflow.settings import Policy
from ckptflow.stores.base import Lock


def plan_expiry(run: RunWork, policy: Policy) -> list[Decision]:
    return plan(run.history, policy, "archive", run.workspace.now())


def expire(run: RunWork, policy: Policy, lock: Lock) -> list[Decision]:
    """Carry out the plan for a freshly loaded run. Returns what really happened to each."""
    decisions = _plan_on_sound_copies(run, policy)
    ledger = run.ledger
    unfinished = read_intents(ledger)
    if all(decision.keep for decision in decisions) and not unfinished:
        return decisions
    require_exclusive(lock, run.workspace)
    # Uploads that were cut short stay for the next pass to resume.
    uploads = {name: keys for name, keys in unfinished.items() if not ledger.has("expired", name)}
    manifests = []
    for index, (row, keep, _) in enumerate(decisions):
        manifest = None if keep else ledger.try_manifest(row.id)
        if isinstance(manifest, Manifest):
            manifests.append(manifest)
        elif manifest is not None:
            run.errors.append(CkptflowError(f"{row.name} was not expired: {manifest}"))
            decisions[index] = Decision(row, True, "could not be deleted")
    keys = {m.version.id: [stored.key for _, stored in m.objects] for m in manifests}
    declare(ledger, keys)
    for manifest in manifests:
        row = manifest.version
        event = run.workspace.event("expired", row, once_for=manifest.archived_at)
        ledger.write("expired", row.id, manifest.encode(expiry=event._asdict()))
        lock.check()
        ledger.remove("manifests", [row.id])
        run.expired.append(row.name)
    lock.check()
    uploads = {name: each for name, each in uploads.items() if name not in keys}
    sweep(ledger, unfinished | keys, resuming=uploads, current=declare(ledger, uploads))
    run.absorb_archive()
    return decisions


def _plan_on_sound_copies(run: RunWork, policy: Policy) -> list[Decision]:
    """Older versions go only if the newest ones that are kept in their place are really there."""
    checked: set[str] = set()
    while True:
        decisions = plan_expiry(run, policy)
        if all(decision.keep for decision in decisions):
            return decisions
        kept: dict[str, list[str]] = {}
        for row, keep, _ in decisions:
            if keep and row.restorable and row.can_resume:
                kept.setdefault(row.save.series, []).append(row.id)
        newest = {each for ids in kept.values() for each in ids[-policy.min_keep :]} - checked
        checked |= newest
        if not newest or not check_versions(run, sorted(newest), deep=False).damaged:
            return decisions
        run.absorb_archive()
