"""The archive stage: upload what is complete and new, data first and manifest last."""

import random
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial

from ckptflow.archive.claims import (
    Claim,
    OwnClaim,
    UploadRecord,
    claiming,
    files_stamp,
    obstacle,
    read_claims,
)
from ckptflow.archive.intents import intended_versions
from ckptflow.archive.layout import run_token
from ckptflow.archive.ledger import STATE_FILES
from ckptflow.archive.records import DAMAGED, SNAPSHOTS
from ckptflow.archive.sharing import recount_inherited
from ckptflow.archive.snapshots import archive_snapshot, is_archived
from ckptflow.errors import (
    CkptflowError,
    Errors,
    SourceChangedError,
    TransientStoreError,
    collecting,
    distinct_errors,
)
from ckptflow.lifecycle.backlog import (
    Relatives,
    backlog_of,
    held_files,
    in_rounds,
    object_key,
    reading_of,
    uploads_of,
)
from ckptflow.lifecycle.commit import Committer
from ckptflow.lifecycle.failures import with_outcome
from ckptflow.lifecycle.lending import able_to_lend, lenders_for, shelf_of
from ckptflow.lifecycle.run_files import archive_run_files
from ckptflow.lifecycle.sweep import sweep
from ckptflow.lifecycle.tidying import tidy_after_uploading
from ckptflow.log import log
from ckptflow.model.versions import Version
from ckptflow.runs.loading import after_writing, load, refreshed
from ckptflow.runs.reporting import report_folder
from ckptflow.runs.state import Run, RunState
from ckptflow.stores.base import Lock
from ckptflow.stores.locks import BusyError
from ckptflow.text import some
from ckptflow.transfer.objects import Shelf
from ckptflow.transfer.upload import upload
from ckptflow.values.reading import Reading

# The versions that an exit hook must see stored.
Urgent = Callable[[RunState], Collection[str]]
_TRIES = 3


@dataclass(frozen=True, slots=True)
class Archived:
    state: RunState
    versions: Sequence[Version] = ()  # those that this call stored
    errors: Errors = ()


def archive_run(
    state: RunState, urgent: Urgent | None = None, *, lane: Collection[str] | None = None
) -> Archived:
    """With `urgent` it waits for no other upload, and leaves that the saves which can wait.

    A watcher gives the versions of one `lane`. Only they are sent, each from files held open.
    """
    stage = _Stage(state, urgent, lane)
    with collecting(stage.errors, state.run.name):
        try:
            stage.carry_out()
        finally:
            if stage.state.ledger.digest != stage.state.ledger_digest or stage.stored:
                stage.state = after_writing(stage.state)
    return Archived(
        with_outcome(stage.state, stage.errors), stage.stored, distinct_errors(stage.errors)
    )


class _Stage:
    def __init__(
        self, state: RunState, urgent: Urgent | None, lane: Collection[str] | None
    ) -> None:
        self.state = state
        self.stored: list[Version] = []
        self.errors: list[CkptflowError] = []
        self._urgent, self._lane = urgent, lane
        self._settled: set[str] = set()  # stored, failed, or left to another process
        self._has_backlog_lock = False
        self._has_described_folder = False

    def carry_out(self) -> None:
        run = self.state.run
        self.state = report_folder(self.state)
        if run.in_place:
            self._sweep()
            return
        is_damaged = self.state.ledger.has(DAMAGED, STATE_FILES)
        if self._unsettled():
            with _backlog_lock(run, wait=not self._urgent) as self._has_backlog_lock:
                self.state = refreshed(self.state)
                if not self._urgent:  # first, since it may make room
                    self._sweep()
                self._send_backlog()
        # Nothing was uploaded.
        if not self._has_described_folder and _snapshot_is_due(self.state):
            with run.workspace.lock(run.name) as lock:
                self.state = self._describe_folder(self.state, lock)
        archive_run_files(self.state, anew=is_damaged)
        self._sweep()
        if not run.in_full_pass:
            tidy_after_uploading(self.state)

    def _sweep(self) -> None:
        resuming = {row.id for row in backlog_of(self.state)}
        with suppress(BusyError) if self._urgent else ExitStack():
            self.state = sweep(self.state, resuming=resuming, timeout=0 if self._urgent else None)

    def _describe_folder(self, state: RunState, lock: Lock) -> RunState:
        """Under the lock, before the first manifest."""
        self._has_described_folder = True
        try:
            state = refreshed(state)  # another process may have stored newer state files
        except SourceChangedError:  # the folder is gone, but what was sent is good
            state.ledger.list_again()
            return state
        # Pointers first: one that names a save not stored yet is passed over, an old one is not.
        if state.snapshot and _snapshot_is_due(state):
            lock.check()
            archive_snapshot(state.ledger, state.snapshot, anew=_snapshot_is_unreadable(state))
            state.ledger.remove(DAMAGED, [STATE_FILES])
        return report_folder(state)

    def _unsettled(self) -> list[Version]:
        rows = [row for row in backlog_of(self.state) if row.id not in self._settled]
        return rows if self._lane is None else [row for row in rows if row.id in self._lane]

    def _send_backlog(self) -> None:
        """Another try follows only if a rival got in the way."""
        for left in reversed(range(_TRIES)):
            claims = read_claims(self.state.ledger)
            if not (rows := self._choose(self._unsettled(), claims)):
                break
            if self._send(rows, claims):
                break
            time.sleep(random.uniform(0, 0.2))  # the rival may have backed off too
            self.state = load(self.state.run, None, self.state.verdicts)
            if not left and (names := some(v.name for v in rows if v.id not in self._settled)):
                message = f"{self.state.run.name}: other processes kept {names} from being stored."
                self.errors.append(TransientStoreError(f"{message} Run again."))
        self._say_what_is_blocked()

    def _choose(self, rows: list[Version], claims: list[Claim]) -> list[Version]:
        rows = [row for row in rows if not _obstacle(claims, row)]
        if self._has_backlog_lock or not self._urgent:
            return rows
        urgent = self._urgent(self.state)
        for claim in (each for each in claims if each.is_live and each.record.holder):
            theirs = claim.record.uploading.keys() - urgent - self._settled
            if left := [row for row in rows if row.id in theirs]:
                names = some(row.name for row in left)
                log.info(f"{self.state.run.name}: {claim.holder} is uploading {names}.")
                self._settled.update(row.id for row in left)
        return [row for row in rows if row.id not in self._settled]

    def _say_what_is_blocked(self) -> None:
        rows = self._unsettled()
        claims = read_claims(self.state.ledger) if rows else []
        urgent = self._urgent(self.state) if self._urgent and claims else ()
        for row in rows:
            if claim := _obstacle(claims, row):
                action = "deleting" if row.id in claim.record.losing_data else "uploading"
                message = (
                    f"{self.state.run.name}: {row.name} was not archived, since {claim.holder} is "
                    f"{action} a version with its id. Run again when that has finished."
                )
                if row.id in urgent:
                    self.errors.append(TransientStoreError(message))
                else:
                    log.warning(message)

    def _send(self, rows: list[Version], earlier: list[Claim]) -> bool:
        """Whether all of them are settled."""
        state = self.state
        assert state.disk
        uploading = {row.id: _upload_record(state.run, row) for row in rows}
        lenders = []
        if state.run.settings.compress:
            state.run.workspace.raise_format()
            lenders = lenders_for([row.save for row in rows], state.history.versions)
        with claiming(state.ledger, state.disk.place) as claim:
            if state.run.settings.compress:  # they also share pieces with each other
                claim.note(borrowing=(*lenders, *uploading))
            claim.write(uploading=uploading, has_backlog_lock=self._has_backlog_lock)
            rivals = claim.rivals()
            # After the claims, since an upload writes its manifest before it removes its claim.
            self.state = refreshed(replace(state, ledger_digest=state.ledger.digest))
            claim.ledger = self.state.ledger
            wanted = self._unsettled()
            rows = [
                row
                for row in self._choose(wanted, rivals)
                if row.id in uploading and uploading[row.id].files == files_stamp(row.save)
            ]
            if len(rows) < len(uploading):
                claim.write(uploading={row.id: uploading[row.id] for row in rows})
            going = {v for each in rivals for v in each.record.deleting}
            shelf, interrupted = None, self._interrupted(earlier, rivals)
            if claim.record.borrowing:
                lenders = able_to_lend(claim.ledger, [v for v in lenders if v not in going])
                shelf = shelf_of(claim.ledger, lenders, interrupted & {row.id for row in rows})
            self._upload(rows, claim, interrupted, shelf)
        return all(row.id in self._settled or _obstacle(earlier, row) for row in wanted)

    def _interrupted(self, earlier: list[Claim], rivals: list[Claim]) -> set[str]:
        """Versions whose parts may be taken over, since nobody seems to be at work on them."""
        begun = {v for claim in [*earlier, *rivals] for v in claim.record.uploading}
        return (begun | intended_versions(self.state.ledger)).difference(
            version_id
            for _, record, _ in rivals
            if record.holder and not (record.has_backlog_lock and self._has_backlog_lock)
            for version_id in record.uploading
        )

    def _upload(
        self, backlog: list[Version], claim: OwnClaim, interrupted: set[str], shelf: Shelf | None
    ) -> None:
        run, total = self.state.run, sum(row.size or 0 for row in backlog)
        store, options = run.workspace.archive, run.workspace.transfer
        committer = Committer(self.state, claim, self._describe_folder)
        rotating = [row for row in backlog if self._lane and row.id not in self.state.aside]
        held = {row.id: held_files(run, row) for row in rotating}
        try:
            with run.workspace.meter(f"archive {run.name}", total) as progress:
                for rows in in_rounds(backlog):
                    state, relatives = committer.state, Relatives(committer.state)
                    sources = [held.get(row.id) or self.state.source_of(row) for row in rows]
                    readings = list(map(partial(reading_of, run), rows, sources))
                    batches = [
                        uploads_of(
                            state, row, source, relatives, row.id in interrupted, reading, shelf
                        )
                        for row, source, reading in zip(rows, sources, readings, strict=True)
                    ]
                    with closing(upload(store, batches, options, progress, committer.tick)) as ends:
                        for index, result in ends:
                            if isinstance(result, CkptflowError):
                                self._fail(rows[index], result)
                            else:
                                committer.add(_with_values(rows[index], readings[index]), result)
                            readings[index], batches[index] = None, []
                            if files := held.get(rows[index].id):
                                files.close()
                    committer.finish()
            if any(row.expired_at is not None for row in committer.stored):
                recount_inherited(committer.state.ledger, claim.name)
        finally:
            for files in filter(None, held.values()):
                files.close()
            self.state = committer.state
            self.stored += committer.stored
            self._settled.update(row.id for row in committer.stored)

    def _fail(self, row: Version, error: CkptflowError) -> None:
        self._settled.add(row.id)
        if isinstance(error, SourceChangedError):
            log.warning(f"{self.state.run.name}: {row.name} was not archived: {error}")
        else:
            self.errors.append(error)


@contextmanager
def _backlog_lock(run: Run, *, wait: bool) -> Iterator[bool]:
    """Only keeps two passes from sending the same bytes, so losing it does no harm."""
    name, timeout = f"{run_token(run.name)}.uploads", run.settings.lock_timeout if wait else 0
    with ExitStack() as stack:
        try:
            stack.enter_context(run.workspace.archive.lock(name, timeout))
        except BusyError:
            if wait:
                raise
            is_held = False
        else:
            is_held = True
        yield is_held


def _with_values(row: Version, reading: Reading | None) -> Version:
    return row._replace(values=reading.result()) if reading else row


def _obstacle(claims: list[Claim], row: Version) -> Claim | None:
    return obstacle(claims, row.id, files_stamp(row.save)) if claims else None


def _upload_record(run: Run, row: Version) -> UploadRecord:
    keys = [object_key(run, row, file) for file in row.save.files]
    is_new = row.archived_at is None or row.expired_at is not None
    return UploadRecord(keys, files_stamp(row.save), is_new)


def _snapshot_is_due(state: RunState) -> bool:
    if state.snapshot is None or state.run.scan.only:
        return False
    is_damaged = state.ledger.has(DAMAGED, STATE_FILES) or _snapshot_is_unreadable(state)
    return is_damaged or not is_archived(state.ledger, state.snapshot)


def _snapshot_is_unreadable(state: RunState) -> bool:
    return SNAPSHOTS.folder in state.archive.unreadable
