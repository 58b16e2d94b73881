"""The archive stage: upload what is complete and new, data first and manifest last."""

from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import replace

from ckptflow.archive.ledger import STATE_FILES
from ckptflow.archive.records import DAMAGED
from ckptflow.archive.tidying import clutter_in, remove_clutter
from ckptflow.errors import StoreError, collecting
from ckptflow.pipeline.backlog import Backlog, Lane
from ckptflow.pipeline.catching import follow_newest, say_what_was_lost
from ckptflow.pipeline.expire import drop_old_states
from ckptflow.pipeline.failures import with_outcome
from ckptflow.pipeline.results import RunResult
from ckptflow.pipeline.run_files import archive_run_files, snapshot_is_due
from ckptflow.pipeline.uploads import AtOnce, InTurn, Uploads
from ckptflow.runs.loading import after_writing
from ckptflow.runs.privacy import is_a_private_visit, keep_private
from ckptflow.runs.reporting import report_folder


def archive_run(result: RunResult) -> RunResult:
    """For a pass: all that is whole, once other uploads have had their turn."""
    return _carry_out(result, Backlog(), InTurn(), Uploads.send, follow_newest)


def archive_at_exit(result: RunResult) -> RunResult:
    """It waits for no other upload, and leaves that the saves which can wait."""
    return _carry_out(result, Backlog(), AtOnce(), Uploads.send, follow_newest)


def archive_newest(result: RunResult, ids: Collection[str]) -> RunResult:
    """A watcher's first lane: these versions, without a wait."""
    return _carry_out(result, Lane(ids), AtOnce(), Uploads.send, follow_newest)


def archive_backlog(result: RunResult, ids: Collection[str]) -> RunResult:
    """A watcher's second lane."""
    return _carry_out(result, Lane(ids), InTurn(), Uploads.send)


def archive_aside(result: RunResult, ids: Collection[str]) -> RunResult:
    """Saves that were set aside, and have to go before the next save."""
    return _carry_out(result, Lane(ids), AtOnce(lambda _: ids), Uploads.send)


def archive_folder(result: RunResult) -> RunResult:
    """No save, but what every upload ends with: the pointers and the run's other files."""
    return _carry_out(result, Lane(()), AtOnce())


def _carry_out(
    result: RunResult, saves: Backlog, manner: InTurn | AtOnce, *steps: Callable[[Uploads], None]
) -> RunResult:
    if result.state is None:
        return result
    uploads = Uploads(result.state, saves, manner)
    was_damaged = result.state.ledger.has(DAMAGED, STATE_FILES)
    with collecting(uploads.errors, result.name):
        try:
            keep_private(uploads.state)
            uploads.state = report_folder(uploads.state)
            if not result.run.in_place:
                for step in steps:
                    step(uploads)
                say_what_was_lost(uploads)
                _store_the_rest(uploads, anew=was_damaged)
            uploads.state = manner.sweep(uploads.state)
        finally:
            if uploads.state.ledger.digest != uploads.state.ledger_digest or uploads.stored:
                uploads.state = after_writing(uploads.state)
        if any(row.is_unknown for row in uploads.stored):
            uploads.state = drop_old_states(uploads.state)
    result = replace(result, uploaded=[*result.uploaded, *uploads.stored])
    state = with_outcome(uploads.state, uploads.errors)
    return replace(result, state=state).with_errors(uploads.errors)


def _store_the_rest(uploads: Uploads, *, anew: bool) -> None:
    if is_a_private_visit(state := uploads.state):
        return
    if not uploads.has_described_folder and snapshot_is_due(state):  # nothing was uploaded
        with state.run.workspace.lock(state.run.name) as lock:
            uploads.state = uploads.describe_folder(state, lock)
    archive_run_files(uploads.state, anew=anew)


def tidy(result: RunResult) -> RunResult:
    """Removes superfluous records where no pass may follow. It never fails or waits."""
    if (state := result.state) and clutter_in(state.ledger, state.history.versions):
        with suppress(StoreError), state.run.workspace.lock(state.run.name, 0) as lock:
            state.ledger.list_again()
            if lock.exclusive and (clutter := clutter_in(state.ledger, state.history.versions)):
                remove_clutter(state.ledger, clutter, lock)
    return result
