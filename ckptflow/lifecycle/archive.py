"""The archive stage: upload what is complete and new, data first and manifest last."""

import math
import time
from collections.abc import Collection, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass

from ckptflow.archive.intents import declare, read_intents, sweep
from ckptflow.archive.ledger import STATE_FILES
from ckptflow.archive.manifest import Manifest
from ckptflow.archive.records import DAMAGED, EXPIRED, INTENTS, MANIFESTS, SNAPSHOTS
from ckptflow.archive.snapshots import archive_snapshot, is_archived
from ckptflow.errors import CkptflowError, Errors, SourceChangedError, collecting, distinct_errors
from ckptflow.lifecycle.backlog import (
    Relatives,
    backlog_of,
    in_rounds,
    manifest_to_repair,
    object_key,
    uploads_of,
)
from ckptflow.log import log
from ckptflow.model.versions import Version
from ckptflow.runs.loading import after_writing, refreshed
from ckptflow.runs.reporting import report_folder
from ckptflow.runs.state import RunState
from ckptflow.stores.base import Lock
from ckptflow.transfer.objects import StoredObject
from ckptflow.transfer.upload import upload

_CHECK_EVERY = 1.0  # seconds


@dataclass(frozen=True, slots=True)
class Archived:
    state: RunState
    versions: Sequence[Version] = ()  # those that this call stored
    errors: Errors = ()


def archive_run(state: RunState) -> Archived:
    state = report_folder(state)
    if not (backlog_of(state) or _snapshot_is_due(state) or state.ledger.names(INTENTS)):
        return Archived(state)
    run, stored = state.run, []
    errors: list[CkptflowError] = []
    with collecting(errors, run.name), run.workspace.lock(run.name) as lock:
        state = refreshed(state)
        try:
            for row, error in _archive(state, lock):
                if error is None:
                    stored.append(row)
                elif isinstance(error, SourceChangedError):
                    log.warning(f"{run.name}: {row.name} was not archived: {error}")
                else:
                    errors.append(error)
        finally:
            state = after_writing(state)
    return Archived(state, stored, distinct_errors(errors))


def _snapshot_is_due(state: RunState) -> bool:
    if state.snapshot is None or state.run.scan.only:
        return False
    is_damaged = state.ledger.has(DAMAGED, STATE_FILES) or _snapshot_is_unreadable(state)
    return is_damaged or not is_archived(state.ledger, state.snapshot)


def _snapshot_is_unreadable(state: RunState) -> bool:
    return SNAPSHOTS.folder in state.archive.unreadable


def _archive(state: RunState, lock: Lock) -> Iterator[tuple[Version, CkptflowError | None]]:
    run, ledger, backlog = state.run, state.ledger, backlog_of(state)
    # Pointers first: one that names a save which is not stored yet is passed over, an old one not.
    if state.snapshot and _snapshot_is_due(state):
        archive_snapshot(ledger, state.snapshot, anew=_snapshot_is_unreadable(state))
        ledger.remove(DAMAGED, [STATE_FILES])
    interrupted = read_intents(ledger)
    if not backlog and not ledger.names(INTENTS):
        return
    keys = {row.id: [object_key(run, row, file) for file in row.save.files] for row in backlog}
    lock.check()
    # A version whose manifest was lost is left out: a sweep must never take its data.
    new = {row.id: keys[row.id] for row in backlog if row.archived_at is None or row.expired_at}
    intent = declare(ledger, new)
    if lock.exclusive:  # otherwise what looks abandoned may be another pass's
        sweep(ledger, interrupted, resuming=keys, current=intent)
    failed, checked_at = False, -math.inf
    with closing(_upload(state, backlog, interrupted)) as results:
        for row, result in results:
            if isinstance(result, CkptflowError):
                failed = True
                yield row, result
                continue
            # A lease outlasts a check by far more, and each check costs a request.
            if time.monotonic() - checked_at > _CHECK_EVERY:
                lock.check()
                checked_at = time.monotonic()
            _commit(state, row, result)
            yield row, None
    if intent and not failed:
        ledger.remove(INTENTS, [intent])


def _upload(
    state: RunState, backlog: list[Version], interrupted: Collection[str]
) -> Generator[tuple[Version, list[StoredObject] | CkptflowError]]:
    workspace, total = state.run.workspace, sum(row.size or 0 for row in backlog)
    with workspace.meter(f"archive {state.run.name}", total) as progress:
        for rows in in_rounds(backlog):
            relatives = Relatives(state)
            batches = [uploads_of(state, row, relatives, row.id in interrupted) for row in rows]
            with closing(upload(workspace.archive, batches, workspace.transfer, progress)) as ends:
                yield from ((rows[index], result) for index, result in ends)


def _commit(state: RunState, row: Version, objects: list[StoredObject]) -> None:
    ledger, workspace = state.ledger, state.run.workspace
    is_repair = ledger.has(MANIFESTS, row.id)
    if manifest_to_repair(ledger, row) is None:
        manifest = Manifest(
            run=state.run.name,
            version=row,
            objects=tuple(objects),
            archived_at=workspace.now(),
            flow_run_id=workspace.flow_run_id,
        )
        ledger.commit(manifest)
    if is_repair:
        ledger.log(workspace.event("repaired", row))
    ledger.remove(DAMAGED, [row.id])
    ledger.remove(EXPIRED, [row.id])
