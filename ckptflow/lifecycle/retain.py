"""The last stage: apply a run's policies for the disk and for the archive."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from ckptflow.archive.layout import short_hash
from ckptflow.catalog.last_pass import LastPass
from ckptflow.errors import CkptflowError, Errors, collecting, distinct_errors
from ckptflow.history.retention import Decision
from ckptflow.lifecycle.catalog import write_catalog
from ckptflow.lifecycle.deleted import Deleted
from ckptflow.lifecycle.expire import expire
from ckptflow.lifecycle.later_starts import digest_of_other_starts
from ckptflow.lifecycle.pending import clear_hopeless
from ckptflow.lifecycle.prune import prune
from ckptflow.lifecycle.slim import slim
from ckptflow.log import log
from ckptflow.runs.loading import load, refreshed
from ckptflow.runs.skipping import Glances
from ckptflow.runs.state import Run, RunState
from ckptflow.settings import Policy, Slim
from ckptflow.stores.disk import DiskFullError


@dataclass(frozen=True, slots=True)
class Retained:
    state: RunState | None  # None if the run could not be read
    pruned: Sequence[Decision] = ()
    expired: Sequence[Decision] = ()
    errors: Errors = ()
    due: Mapping[str, float] = field(default_factory=dict)  # when each marked version may go
    slimmed: Sequence[Decision] = ()
    freed: Mapping[str, int | None] = field(default_factory=dict)  # see `Deleted`; by policy
    dropped: Mapping[str, int] = field(default_factory=dict)  # see `Deleted`


def _policies_digest(run: Run) -> str:
    settings = run.settings
    return short_hash(settings.prune, settings.expire, settings.slim, run.other_starts)


def needs_retention(run: Run, unchanged_since: LastPass | None) -> bool:
    """Not if the same policies already ran on this very state."""
    on_disk = run.settings.prune
    policies = (None if on_disk and on_disk.has_budget else on_disk, run.settings.expire)
    if run.folder is None or run.scan.only:
        return False
    if not (run.settings.slim or any(policy and policy.has_rules for policy in policies)):
        return False
    return not (unchanged_since and unchanged_since.retained == _policies_digest(run))


def retain_run(
    run: Run,
    state: RunState | None,
    on_disk: Policy | None,
    in_archive: Policy | None,
    slimming: Slim | None = None,
) -> Retained:
    errors: list[CkptflowError] = []
    pruned = expired = slimmed = None
    with collecting(errors, run.name):
        if run.path_below:  # before the plans, since a later start may save meanwhile
            ledgers = Glances(run.workspace).ledger
            digest = digest_of_other_starts(run, run.workspace.registry(), ledgers)
            run = replace(run, other_starts=digest)
        state = state or load(run)
        state.require_sound()
        # Deleting needs one scan of its own: the pass's may be older than a long upload.
        with collecting(errors, run.name):
            if on_disk:
                pruned = prune(state, on_disk)
                state, errors[:] = pruned.state, pruned.errors
        with collecting(errors, run.name):
            if in_archive:
                state = state if pruned else refreshed(state, scan_again=True)
                state.require_sound()
                expired = expire(state, in_archive)
                parts = clear_hopeless(expired.state, in_archive, apply=True)
                expired = replace(expired, decisions=[*expired.decisions, *parts])
                state = expired.state
                errors += expired.errors
        with collecting(errors, run.name):
            if slimming:
                state = state if pruned or expired else refreshed(state, scan_again=True)
                state.require_sound()
                slimmed = slim(state, slimming)
                state = slimmed.state
                errors += slimmed.errors
        state = _record(
            state, pruned, [expired, slimmed], _policies_digest(run), finished=not errors
        )
    return Retained(
        state,
        pruned.decisions if pruned else (),
        expired.decisions if expired else (),
        distinct_errors(errors),
        expired.due if expired else {},
        slimmed.decisions if slimmed else (),
        {name: done.freed for name, done in (("expire", expired), ("slim", slimmed)) if done},
        slimmed.dropped if slimmed else {},
    )


def _record(
    state: RunState,
    pruned: Deleted | None,
    in_archive: list[Deleted | None],
    policies: str,
    *,
    finished: bool,
) -> RunState:
    run, done = state.run, [each for each in (pruned, *in_archive) if each]
    try:
        with run.workspace.lock(run.name) as lock:
            current = refreshed(state)
            # If others wrote meanwhile, the policies have yet to see that.
            is_final = finished and current is state
            is_final = is_final and all(each.is_final for each in done)
            return write_catalog(
                current,
                lock,
                finished=finished,
                retained=policies if run.in_full_pass and is_final else None,
                due_at=min((at for each in done for at in each.due.values()), default=None),
            )
    except DiskFullError as error:
        if not (pruned and pruned.versions):
            raise
        log.warning(f"The next pass will catalog what was pruned. {error}")
        return state
