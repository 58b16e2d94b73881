"""The last stage: apply a run's policies for the disk and for the archive."""

from collections.abc import Callable
from typing import Literal

from ckptflow.archive.layout import short_hash
from ckptflow.history.retention import Decision
from ckptflow.lifecycle.expiring import expire
from ckptflow.lifecycle.pruning import prune
from ckptflow.lifecycle.run_work import RunWork
from ckptflow.settings import Policy
from ckptflow.stores.base import Lock

_ACTIONS: dict[str, Callable[[RunWork, Policy, Lock], list[Decision]]] = {
    "prune": prune,
    "expire": expire,
}


def _policies_digest(run: RunWork) -> str:
    return short_hash(run.settings.prune, run.settings.expire)


def needs_retention(run: RunWork) -> bool:
    """Not after an error in this pass, nor if the same policies already ran on this very state."""
    if not (run.settings.prune or run.settings.expire) or run.errors or run.scan.only:
        return False
    return not (run.skipped and run.note.retained == _policies_digest(run))


def retain_run(run: RunWork) -> None:
    if not needs_retention(run):
        return
    with run.guarded(), run.locked(fresh=True) as lock:
        run.files.require_sound()
        for action, policy in ((prune, run.settings.prune), (expire, run.settings.expire)):
            if policy:
                with run.guarded():
                    action(run, policy, lock)
        run.absorb_archive()
        run.write_catalog(lock, retained=None if run.errors else _policies_digest(run))


def apply_policy(
    run: RunWork, action: Literal["prune", "expire"], policy: Policy
) -> list[Decision]:
    """One policy, for the commands of the same names."""
    with run.locked(fresh=True) as lock:
        run.files.require_sound()
        decisions = _ACTIONS[action](run, policy, lock)
        run.write_catalog(lock)
        return decisions
