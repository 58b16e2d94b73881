"""Deletes a host's share from its disk, once the whole save can be restored."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ckptflow.archive.claims import live_claims
from ckptflow.archive.layout import data_prefix
from ckptflow.archive.manifest import Manifest
from ckptflow.archive.records import DAMAGED, MANIFESTS, PINS
from ckptflow.errors import CkptflowError, Errors, StoreError, UsageError, collecting
from ckptflow.hosts.member import Member
from ckptflow.hosts.shares import Share
from ckptflow.model.checkpoints import Checkpoint
from ckptflow.model.versions import Presence, Version
from ckptflow.pipeline.prune import Pruning, refuse_same_disk
from ckptflow.pipeline.values import ready_for_retention
from ckptflow.rules.retention import Decision, plan
from ckptflow.runs.loading import load
from ckptflow.runs.search import scan_options
from ckptflow.runs.state import RunState
from ckptflow.settings import Policy
from ckptflow.stores.parallel import in_parallel
from ckptflow.transfer.confirm import confirm
from ckptflow.workdir.locking import folder_lock
from ckptflow.workdir.pruning import deleting, put_back, reason_to_keep

# Beyond this, the other hosts' objects are checked by size, or requests would grow as a square.
_OBJECTS_CONFIRMED = 256


def prune_shares(member: Member, policy: Policy, *, apply: bool) -> tuple[list[Decision], Errors]:
    """A decision for each checkpoint on this host's disk. Sizes are those of its share."""
    if policy.has_budget or Pruning.of(policy).finished:
        raise UsageError("--node takes no --max-size, --min-free or --finished. Use --keep-last.")
    state, root = load(member.run), Path(member.folder.scan.root)
    state.require_sound()
    if policy.has_rules:
        state = ready_for_retention(state, policy, record=apply)
    by_share = _plan(member, state, policy)
    errors: list[CkptflowError] = []
    doomed = [(share, each) for share, each in by_share if not any(d.keep for d in each)]
    if apply and doomed:
        refuse_same_disk(replace(member.run, folder=member.folder), policy)
        with folder_lock(root, member.run.settings.lock_timeout):
            put_back(root)
            for share, decisions in doomed:
                planned = list(decisions)
                decisions[:] = [Decision(d.version, True, "could not be deleted") for d in planned]
                with collecting(errors, member.run.name):
                    _delete(member, state, share, [each.version for each in planned])
                    decisions[:] = planned
    return [decision for _, decisions in by_share for decision in decisions], tuple(errors)


def _plan(member: Member, state: RunState, policy: Policy) -> list[tuple[Share, list[Decision]]]:
    host, rows = member.host(), {row.id: row for row in state.history.versions}
    mine: dict[str, Version] = {}  # by name
    for share in member.shares:
        if (held := host.shares.get(share.unit)) and held.stamp == share.stamp:
            mine |= {rows[each].name: rows[each] for each in held.versions if each in rows}
    ids, here = {row.id for row in mine.values()}, (Presence(member.place, True),)
    versions = tuple(row._replace(presence=here) if row.id in ids else row for row in rows.values())
    history = replace(state.history, versions=versions)
    planned = {d.version.id: d for d in plan(history, policy, "disk", member.run.scanned_at, ids)}

    def decide(save: Checkpoint) -> Decision:
        if (row := mine.get(save.name)) is None:
            row = Version("", save, "writing", here)
            return Decision(row, True, "the whole save is not in the archive")
        _, keep, reason = planned[row.id]
        obstacle = (
            None
            if keep
            else reason_to_keep(
                Path(member.folder.scan.root), save, scan_options(member.run.settings)
            )
        )
        return Decision(row._replace(checkpoint=save), keep or bool(obstacle), obstacle or reason)

    def together(decisions: list[Decision]) -> list[Decision]:
        if not any(each.keep for each in decisions):
            return decisions
        return [d if d.keep else Decision(d.version, True, "a part of it stays") for d in decisions]

    return [(share, together(list(map(decide, share.checkpoints)))) for share in member.shares]


def _delete(member: Member, state: RunState, share: Share, rows: Sequence[Version]) -> None:
    ledger, root = state.ledger, Path(member.folder.scan.root)
    whole = {row.id: row for row in _whole_save(state, rows[0], member.node.total)}
    manifests = {
        each: ledger.manifest(each, fresh=True) for each in [*whole, *(r.id for r in rows)]
    }
    views = [_on_this_disk(manifests[row.id], row, member) for row in rows]
    _require_restorable(state, share, list(manifests.values()), views)
    if doubt := ledger.store.doubt():
        raise StoreError(doubt)
    for row, view in zip(rows, views, strict=True):
        with deleting(root, row, view, scan_options(member.run.settings)):
            ledger.list_again()
            is_going = any(
                each in c.record.deleting for c in live_claims(ledger) for each in manifests
            )
            if is_going or not all(ledger.has(MANIFESTS, each) for each in manifests):
                raise CkptflowError(f"{row.name} was not pruned: it is leaving the archive.")
            if any(ledger.has(PINS, each) or ledger.has(DAMAGED, each) for each in manifests):
                raise CkptflowError(f"{row.name} was not pruned: it is pinned, or damaged.")


def _whole_save(state: RunState, row: Version, nodes: int) -> list[Version]:
    """Per-rank files are a version each."""
    key = (row.arrival, row.step, row.writer)
    rows = [v for v in state.history.versions if (v.arrival, v.step, v.writer) == key]
    ranked = [version for version in rows if version.rank is not None]
    if row.rank is not None and (len(ranked) < nodes or not all(v.stored for v in ranked)):
        raise CkptflowError(f"{row.name} was not pruned: not every rank of its step is archived.")
    return ranked


def _on_this_disk(manifest: Manifest, row: Version, member: Member) -> Manifest:
    views = (manifest.as_seen_by(node) for node in (None, member.node.number))
    files = {file.path: (file, stored) for view in views for file, stored in view.files}
    return manifest.with_files([files[f.path] for f in row.checkpoint.files if f.path in files])


def _require_restorable(
    state: RunState, share: Share, manifests: Sequence[Manifest], views: Sequence[Manifest]
) -> None:
    store, options = state.ledger.store, state.run.workspace.transfer
    objects = [stored for manifest in manifests for stored in manifest.in_store]
    if len(objects) > _OBJECTS_CONFIRMED:
        prefixes = [data_prefix(m.run, m.version.name, m.version.id) for m in manifests]
        prefixes += {stored.key.rpartition("/")[0] + "/" for stored in objects if stored.planes}
        sizes = {
            key: size for each in in_parallel(store.list, prefixes) for key, size in each.items()
        }
        doubted = [stored for stored in objects if sizes.get(stored.key) != stored.size]
        objects = [*doubted, *(stored for view in views for stored in view.objects)]
    if wrong := confirm(store, objects, options, lambda done: None, level="sure"):
        stored, error = wrong[0]
        damaged = next(manifest for manifest in manifests if stored in manifest.in_store)
        state.ledger.mark_damaged(damaged.version.id, [error])
        raise CkptflowError(f"{share.unit} was not pruned: {error}")
