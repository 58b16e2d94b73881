"""The catalog stage."""

from dataclasses import dataclass, replace

from ckptflow.archive.acks import remove_spent_acks
from ckptflow.archive.claims import CLAIMS
from ckptflow.catalog.last_pass import write_last_pass
from ckptflow.errors import CkptflowError, Errors, collecting
from ckptflow.lifecycle.tidying import tidy_after_cataloging
from ckptflow.log import log
from ckptflow.runs.loading import load, refreshed, scanned_again
from ckptflow.runs.privacy import keep_owner, keep_private
from ckptflow.runs.reporting import report_folder
from ckptflow.runs.skipping import note_of_pass
from ckptflow.runs.state import Run, RunState
from ckptflow.stores.base import Lock

_PATIENCE = 10.0  # seconds


@dataclass(frozen=True, slots=True)
class Cataloged:
    state: RunState
    errors: Errors = ()


def catalog_run(state: RunState, *, finished: bool = True) -> Cataloged:
    """Write the run's rows. Unless the stages before have `finished`, no pass will skip the run."""
    errors: list[CkptflowError] = []
    with collecting(errors, state.run.name), state.run.workspace.lock(state.run.name) as lock:
        state = refreshed(state)
        state = write_catalog(state, lock, finished=finished)
    return Cataloged(state, tuple(errors))


def catalog_if_possible(run: Run) -> RunState | None:
    """For work that is done and on record in the archive: the next pass can catalog it too."""
    try:
        with run.workspace.lock(run.name, _PATIENCE) as lock:
            return write_catalog(load(scanned_again(run)), lock)
    except CkptflowError as error:
        log.info(f"The catalog of {run.name} was not updated: {error}")
        return None


def write_catalog(
    state: RunState,
    lock: Lock,
    *,
    finished: bool = True,
    retained: str | None = None,
    due_at: float | None = None,
) -> RunState:
    """From `due_at` on, passes do not skip the run even if nothing has changed."""
    if state.catalog_damage:  # only `rebuild` may write over what someone might still recover
        raise state.catalog_damage
    # A claim can end without a change to the listing, and then there is something to sweep.
    finished = finished and not state.ledger.names(CLAIMS)
    access = keep_private(state)
    state = report_folder(state)
    remove_spent_acks(state.history, state.ledger)
    lock.check()
    state.run.tables.write(state.history, access)
    state = tidy_after_cataloging(state, lock)
    note = note_of_pass(state, finished=finished, retained=retained, due_at=due_at)
    note = replace(note, access=access)
    write_last_pass(state.run.workspace.catalog, state.run.name, note)
    keep_owner(state)
    return replace(state, last_pass=note)
