"""The last stage: apply a run's policies for the disk and for the archive."""

from collections.abc import Sequence
from dataclasses import dataclass

from ckptflow.archive.layout import short_hash
from ckptflow.catalog.last_pass import LastPass
from ckptflow.errors import CkptflowError, Errors, collecting, distinct_errors
from ckptflow.history.retention import Decision
from ckptflow.lifecycle.catalog import write_catalog
from ckptflow.lifecycle.expire import expire
from ckptflow.lifecycle.prune import prune
from ckptflow.runs.loading import after_writing, load, refreshed, scanned_again
from ckptflow.runs.state import Run, RunState
from ckptflow.settings import Policy, Settings


@dataclass(frozen=True, slots=True)
class Retained:
    state: RunState | None  # None if the run could not be read
    pruned: Sequence[Decision] = ()
    expired: Sequence[Decision] = ()
    errors: Errors = ()


def _policies_digest(settings: Settings) -> str:
    return short_hash(settings.prune, settings.expire)


def needs_retention(run: Run, unchanged_since: LastPass | None) -> bool:
    """Not if the same policies already ran on this very state."""
    if not (run.settings.prune or run.settings.expire) or run.scan.only:
        return False
    return not (unchanged_since and unchanged_since.retained == _policies_digest(run.settings))


def retain_run(
    run: Run, state: RunState | None, on_disk: Policy | None, in_archive: Policy | None
) -> Retained:
    errors: list[CkptflowError] = []
    decided: dict[object, Sequence[Decision]] = {prune: (), expire: ()}
    with collecting(errors, run.name), run.workspace.lock(run.name) as lock:
        # The one scan that deleting needs: the pass's own may be older than a long upload.
        state = refreshed(state, scan_again=True) if state else load(scanned_again(run))
        state.require_sound()
        for delete, policy in ((prune, on_disk), (expire, in_archive)):
            with collecting(errors, run.name):
                if policy:
                    done = delete(state, policy, lock)
                    state, decided[delete] = done.state, done.decisions
                    errors += done.errors
        state = after_writing(state) if errors else state
        retained = _policies_digest(run.settings) if run.in_full_pass and not errors else None
        state = write_catalog(state, lock, finished=not errors, retained=retained)
    return Retained(state, decided[prune], decided[expire], distinct_errors(errors))
