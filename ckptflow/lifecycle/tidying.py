"""When superfluous records are removed. It never makes a command fail or wait."""

from contextlib import suppress
from dataclasses import replace

from ckptflow.archive.tidying import clutter_in, remove_clutter
from ckptflow.errors import LockError, StoreError
from ckptflow.runs.skipping import UPLOADED
from ckptflow.runs.state import RunState
from ckptflow.stores.base import Lock


def tidy_after_cataloging(state: RunState, lock: Lock) -> RunState:
    ledger, history = state.ledger, state.history
    was_current = state.ledger_digest == ledger.digest
    with suppress(StoreError):  # an archive may well forbid deleting
        ledger.remove(UPLOADED, ledger.names(UPLOADED))  # the catalog knows more by now
        if lock.exclusive and (clutter := clutter_in(ledger, history.versions, history)):
            remove_clutter(ledger, clutter, lock)
    is_current = was_current and not ledger.overtaken
    return replace(state, ledger_digest=ledger.digest) if is_current else state


def tidy_after_uploading(state: RunState) -> None:
    """For runs that no pass ever catalogs."""
    run, ledger, versions = state.run, state.ledger, state.history.versions
    if clutter_in(ledger, versions):
        with suppress(StoreError, LockError), run.workspace.lock(run.name, 0) as lock:
            ledger.list_again()
            if lock.exclusive:
                remove_clutter(ledger, clutter_in(ledger, versions), lock)
