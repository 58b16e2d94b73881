"""Takes the optimizer state out of archived versions: a new manifest first, then the data."""

from collections.abc import Sequence
from dataclasses import replace

from ckptflow.archive.claims import OwnClaim, read_claims
from ckptflow.archive.manifest import Manifest
from ckptflow.errors import CkptflowError
from ckptflow.model.checkpoints import FileEntry
from ckptflow.model.versions import Version
from ckptflow.pipeline.deleting import Deleted, doomed
from ckptflow.pipeline.expire import Expiry, would_free
from ckptflow.pipeline.in_doubt import unless_in_doubt
from ckptflow.pipeline.sweep import sweep
from ckptflow.pipeline.values import ready_for_retention
from ckptflow.rules.retention import Decision, plan
from ckptflow.rules.slimming import droppable, policy_for, strictly_resumable, to_slim
from ckptflow.runs.state import RunState
from ckptflow.settings import Policy, Slim
from ckptflow.stores.base import Lock
from ckptflow.stores.parallel import in_parallel
from ckptflow.transfer.decompressing import StoredFiles
from ckptflow.values.state_only import StateOnly


class _Droppable:
    """The files that each version can lose. Their headers are read from the archive, once."""

    def __init__(self, state: RunState) -> None:
        self._ledger = state.ledger
        self._found: dict[str, list[FileEntry]] = {}

    def __call__(self, row: Version) -> list[FileEntry]:
        if row.id not in self._found:
            self._found[row.id] = (
                self._read(row) if droppable(row.checkpoint, lambda _: True) else []
            )
        return self._found[row.id]

    def _read(self, row: Version) -> list[FileEntry]:
        manifest = self._ledger.try_manifest(row.id)
        if not isinstance(manifest, Manifest):
            return []
        files = StoredFiles(self._ledger.store, {f.path: stored for f, stored in manifest.files})
        return droppable(manifest.version.checkpoint, StateOnly(files, manifest.version.checkpoint))

    def slimmed(self, manifest: Manifest, at: float) -> Manifest:
        return manifest.without({file.path for file in self(manifest.version)}, at)

    @property
    def sizes(self) -> dict[str, int]:
        return {v: sum(file.size or 0 for file in files) for v, files in self._found.items()}


def plan_slimming(state: RunState, rule: Slim) -> Deleted:
    """What `slim` would do now. Nothing is written."""
    policy, files = policy_for(rule, state.run.settings.expire), _Droppable(state)
    state = ready_for_retention(state, policy, record=False)
    decisions = _decide(state, policy, files)
    freed = would_free(state, doomed(decisions), lambda manifest: [files.slimmed(manifest, 0)])
    return Deleted(state, decisions, freed=freed, dropped=files.sizes)


def slim(state: RunState, rule: Slim) -> Deleted:
    """Carry out the plan. The state is of a recent scan."""
    state, policy = sweep(state, resuming=None), policy_for(rule, state.run.settings.expire)
    files = _Droppable(state)
    if doomed(_decide(state, policy, files)):
        state = ready_for_retention(state, policy, record=True)
    return replace(_Slimming(state, policy, files).carry_out(), dropped=files.sizes)


def _decide(state: RunState, policy: Policy, files: _Droppable) -> list[Decision]:
    by_policy = plan(
        strictly_resumable(state.history), policy, "archive", state.run.workspace.now()
    )
    return to_slim(unless_in_doubt(state, by_policy), files)


class _Slimming(Expiry):
    def __init__(self, state: RunState, policy: Policy, files: _Droppable) -> None:
        super().__init__(state, policy)
        self._files = files

    def _decisions(self) -> list[Decision]:
        return _decide(self._state, self._policy, self._files)

    def _grace(self, decisions: Sequence[Decision]) -> None:
        return None

    def _unmark(self, decisions: Sequence[Decision]) -> None:
        """The marks are those of `expire`."""

    def _claim(self, claim: OwnClaim, rows: Sequence[Version]) -> None:
        keys = {row.id: claim.ledger.data_keys(row, self._files(row)) for row in rows}
        claim.write(deleting=keys, is_slimming=True)
        # A sweep would undo this slimming, taking it for the one that a dead claim had begun.
        for other in read_claims(claim.ledger, but=claim.name):
            for version_id in self._open & other.record.deleting.keys():
                self._spare(version_id, f"{other.holder} has not finished with it")

    def _take_away(self, rows: list[Version], lock: Lock) -> dict[str, list[str]]:
        ledger, now = self._state.ledger, self._state.run.workspace.now()

        def replace_manifest(row: Version) -> list[str]:
            full = ledger.try_manifest(row.id)
            if not isinstance(full, Manifest):
                self._errors.append(CkptflowError(f"{row.name} was not slimmed: {full}"))
                return []
            rest = self._files.slimmed(full, now)
            if keys := sorted({*full.keys} - {*rest.keys}):
                ledger.slim(rest)
            return keys

        dropped = zip(rows, in_parallel(replace_manifest, rows), strict=True)
        return {row.id: keys for row, keys in dropped if keys}
