"""The catalog stage."""

from contextlib import suppress
from dataclasses import replace
from functools import partial

from ckptflow.archive.acks import remove_spent_acks
from ckptflow.archive.claims import CLAIMS
from ckptflow.archive.tidying import clutter_in, remove_clutter
from ckptflow.catalog.last_pass import write_last_pass
from ckptflow.catalog.tensor_files import figures_of, write_tensors
from ckptflow.errors import CkptflowError, StoreError
from ckptflow.log import log
from ckptflow.pipeline.logs import read_logs, with_reading
from ckptflow.pipeline.results import RunResult
from ckptflow.runs.loading import load, refreshed, scanned_again
from ckptflow.runs.privacy import keep_owner, keep_private
from ckptflow.runs.reporting import report_folder
from ckptflow.runs.skipping import UPLOADED, note_of_pass
from ckptflow.runs.state import Run, RunState
from ckptflow.stores.base import Lock

_PATIENCE = 10.0  # seconds


def catalog_run(result: RunResult) -> RunResult:
    """Write the run's rows. After an error in an earlier stage, no pass will skip the run."""
    if result.state is None:
        return result
    reading = read_logs(result.state)
    with result.run.workspace.lock(result.name) as lock:
        state = with_reading(refreshed(result.state), reading)
        state = write_catalog(state, lock, finished=not result.errors)
    return replace(result, state=state)


def record_absence(result: RunResult) -> RunResult:
    """Writes only what is new, so that the passes which follow stay idle."""
    run, note = result.run, result.run.last_pass()
    assert run.absent
    if not note.totals.on_disk:
        return result
    if not any(f.kind == "source_absent" and f.name == run.absent.path for f in note.findings):
        state = load(run)
        if any(finding.kind == "source_absent" for finding in state.history.unacknowledged):
            with run.workspace.lock(run.name, _PATIENCE) as lock:
                note = write_catalog(refreshed(state), lock).last_pass
    return replace(result, unchanged_since=note)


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
    if state.run.node:  # one host's shares are no rows
        report_folder(state)
        state = load(replace(state.run, folder=None))
    if state.catalog_damage:  # only `rebuild` may write over what someone might still recover
        raise state.catalog_damage
    # A claim can end without a change to the listing, and then there is something to sweep.
    finished = finished and not state.ledger.names(CLAIMS)
    access = keep_private(state)
    state = report_folder(state)
    remove_spent_acks(state.history, state.ledger)
    lock.check()
    state.run.tables._replace(is_new=not state.last_pass.revision).write(state.history, access)
    fetch, written = partial(figures_of, state.ledger), state.last_pass.tensors
    tensors = write_tensors(state.run.tables, state.history.versions, fetch, written, access)
    state = _tidy(state, lock)
    note = note_of_pass(state, finished=finished, retained=retained, due_at=due_at)
    note = replace(note, access=access, tensors=tensors)
    write_last_pass(state.run.workspace.catalog, state.run.name, note)
    keep_owner(state)
    return replace(state, last_pass=note)


def _tidy(state: RunState, lock: Lock) -> RunState:
    """Removes the records that the catalog has made superfluous."""
    ledger, history = state.ledger, state.history
    was_current = state.ledger_digest == ledger.digest
    with suppress(StoreError):  # an archive may well forbid deleting
        ledger.remove(UPLOADED, ledger.names(UPLOADED))
        if lock.exclusive and (clutter := clutter_in(ledger, history.versions, history)):
            remove_clutter(ledger, clutter, lock)
    is_current = was_current and not ledger.overtaken
    return replace(state, ledger_digest=ledger.digest) if is_current else state
