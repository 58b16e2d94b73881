"""The archive stage: upload what is complete and new, data first and manifest last."""

import random
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Self

from ckptflow.archive.claims import (
    Claim,
    OwnClaim,
    UploadRecord,
    claiming,
    files_stamp,
    obstacle,
    read_claims,
)
from ckptflow.archive.layout import run_token
from ckptflow.archive.ledger import STATE_FILES, Ledger
from ckptflow.archive.records import DAMAGED, MANIFESTS, SNAPSHOTS
from ckptflow.archive.sharing import recount_inherited
from ckptflow.archive.snapshots import archive_snapshot, is_archived
from ckptflow.archive.tidying import clutter_in, remove_clutter
from ckptflow.errors import (
    CkptflowError,
    SourceChangedError,
    StoreError,
    TransientStoreError,
    collecting,
)
from ckptflow.log import log
from ckptflow.model.checkpoints import Checkpoint, FileEntry
from ckptflow.model.versions import Version
from ckptflow.pipeline.backlog import (
    Relatives,
    backlog_of,
    held_files,
    in_rounds,
    object_key,
    reading_of,
    uploads_of,
    urgent_saves,
)
from ckptflow.pipeline.catching import Caught, catching, say_lost, starved
from ckptflow.pipeline.commit import Committer
from ckptflow.pipeline.failures import with_outcome
from ckptflow.pipeline.pieces import able_to_lend, lenders_for, shelf_of
from ckptflow.pipeline.results import RunResult
from ckptflow.pipeline.run_files import archive_run_files
from ckptflow.pipeline.sweep import sweep
from ckptflow.rules.unsafe import unsafe_saves
from ckptflow.runs.loading import after_writing, load, refreshed
from ckptflow.runs.privacy import is_a_private_visit, keep_private, say_withheld
from ckptflow.runs.reporting import report_folder
from ckptflow.runs.resting import Lookout, unsteady_among
from ckptflow.runs.search import rescan
from ckptflow.runs.state import Run, RunState
from ckptflow.scan.result import RunScan
from ckptflow.sources.held import CopiedFiles, reserve_for
from ckptflow.sources.locations import LOCAL
from ckptflow.stores.base import Lock
from ckptflow.stores.locks import BusyError
from ckptflow.text import some
from ckptflow.transfer.objects import Shelf
from ckptflow.transfer.upload import upload
from ckptflow.values.reading import Reading

# The versions that must not be left to another process.
Urgent = Callable[[RunState], Collection[str]]
_TRIES = 3


def archive_run(result: RunResult) -> RunResult:
    """For a pass: all that is whole, once other uploads have had their turn."""
    return _carry_out(result, _Uploads.send_in_turn, _Uploads.follow_newest)


def archive_at_exit(result: RunResult) -> RunResult:
    """It waits for no other upload, and leaves that the saves which can wait."""
    return _carry_out(result, _Uploads.send_at_once, _Uploads.follow_newest)


def archive_newest(result: RunResult, ids: Collection[str]) -> RunResult:
    """A watcher's first lane: these versions, without a wait."""
    return _carry_out(result, lambda up: up.only(ids).send_at_once(), _Uploads.follow_newest)


def archive_backlog(result: RunResult, ids: Collection[str]) -> RunResult:
    """A watcher's second lane."""
    return _carry_out(result, lambda up: up.only(ids).send_in_turn())


def archive_aside(result: RunResult, ids: Collection[str]) -> RunResult:
    """Saves that were set aside, and have to go before the next save."""
    return _carry_out(result, lambda up: up.only(ids).send_at_once(lambda _: ids))


def archive_folder(result: RunResult) -> RunResult:
    """No save, but what every upload ends with: the pointers and the run's other files."""
    return _carry_out(result)


def tidy(result: RunResult) -> RunResult:
    """Removes superfluous records where no pass may follow. It never fails or waits."""
    if state := result.state:
        ledger, versions = state.ledger, state.history.versions
        if clutter_in(ledger, versions):
            with suppress(StoreError), state.run.workspace.lock(state.run.name, 0) as lock:
                ledger.list_again()
                if lock.exclusive:
                    remove_clutter(ledger, clutter_in(ledger, versions), lock)
    return result


def _carry_out(result: RunResult, *steps: Callable[["_Uploads"], None]) -> RunResult:
    if result.state is None:
        return result
    uploads = _Uploads(result.state)
    with collecting(uploads.errors, result.name):
        try:
            keep_private(uploads.state)
            uploads.state = report_folder(uploads.state)
            for step in () if result.run.in_place else (*steps, _Uploads.store_the_rest):
                step(uploads)
            uploads.sweep()
        finally:
            if uploads.state.ledger.digest != uploads.state.ledger_digest or uploads.stored:
                uploads.state = after_writing(uploads.state)
    result = replace(result, uploaded=[*result.uploaded, *uploads.stored])
    state = with_outcome(uploads.state, uploads.errors)
    return replace(result, state=state).with_errors(uploads.errors)


class _Uploads:
    def __init__(self, state: RunState) -> None:
        self.state = self._at_first = state
        self.stored: list[Version] = []
        self.errors: list[CkptflowError] = []
        self._lane: Collection[str] | None = None  # the versions to send, if not all
        self._urgent: Urgent = lambda _: ()
        self._settled: set[str] = set()  # stored, failed, or left to another process
        self._lost: dict[str, tuple[Version, SourceChangedError]] = {}
        self._copy: CopiedFiles | None = None
        self._caught: dict[tuple[FileEntry, ...], Checkpoint] = {}  # the saves in the copy
        self._may_wait = self._has_backlog_lock = self._has_described_folder = False
        self._was_damaged = state.ledger.has(DAMAGED, STATE_FILES)

    def only(self, ids: Collection[str]) -> Self:
        """A trainer is running beside them, so each is sent from files that are held open."""
        self._lane = ids
        return self

    def send_in_turn(self) -> None:
        self._may_wait = True
        self._send_under_lock()

    def send_at_once(self, urgent: Urgent = urgent_saves) -> None:
        self._urgent = urgent
        self._send_under_lock()

    def _send_under_lock(self) -> None:
        if self._unsettled():
            with _backlog_lock(self.state.run, wait=self._may_wait) as self._has_backlog_lock:
                self.state = refreshed(self.state)
                if self._may_wait:  # first, since it may make room
                    self.sweep()
                self._send_backlog()
            self._has_backlog_lock = False

    def follow_newest(self) -> None:
        """A newest save that was replaced during its upload is followed by the next."""
        state, lane = self._at_first, self._lane
        if state.run.folder and state.run.scan.source is LOCAL:
            rows = unsafe_saves(state.history.versions, state.in_sight)
            with collecting(self.errors, state.run.name):
                self._follow([row for row in rows if lane is None or row.id in lane])

    def store_the_rest(self) -> None:
        run = self._at_first.run
        # A save in a bucket is not followed by the next, so its loss stays a warning.
        now = rescan(run.folder) if self._lost and run.folder and run.scan.source is LOCAL else None
        for row, error in self._lost.values():
            say_lost(run.name, row.name, [row.checkpoint], error, now)
        if is_a_private_visit(self.state):
            return
        if not self._has_described_folder and _snapshot_is_due(self.state):  # nothing was uploaded
            with run.workspace.lock(run.name) as lock:
                self.state = self._describe_folder(self.state, lock)
        archive_run_files(self.state, anew=self._was_damaged)

    def sweep(self) -> None:
        resuming = {row.id for row in backlog_of(self.state)}
        with ExitStack() if self._may_wait else suppress(BusyError):
            self.state = sweep(self.state, resuming=resuming, timeout=None if self._may_wait else 0)

    def _follow(self, rows: list[Version]) -> None:
        """While the newest saves are replaced before they are stored, it sends the next ones."""
        run, lacks_room = self.state.run, False
        for left in reversed(range(_TRIES + 1)):
            ledger, here = self.state.ledger, self.state.here
            rows = [row for row in rows if not ledger.has(MANIFESTS, row.id)]
            lost = [row.checkpoint for row in rows if row.id in self._lost or row.id not in here]
            if lost and lacks_room:
                raise starved(run.name)
            # One that is written again and again may never be whole when a watcher looks.
            is_idle = self._lane is not None and not self.stored
            saves = lost or [row.checkpoint for row in rows if row.status == "writing" and is_idle]
            if self.errors or not (saves and left and run.folder):
                return
            lookout = Lookout(partial(rescan, run.folder), saves, run.settings.timers.quiet)
            with_copy = bool(lost or self.state.failure)
            # Before the look, so that a newer save which another process stores is noticed.
            ledger = run.open_ledger()
            with catching(run, lookout, with_copy=with_copy) as caught:
                if caught is None:
                    return
                rows, lacks_room = self._adopt(caught, ledger), with_copy and not caught.copy
                self._send_backlog()

    def _adopt(self, caught: Caught, ledger: Ledger) -> list[Version]:
        """Loads the run as it was caught. Returns the rows of those saves."""
        run = replace(self.state.run, scanned_at=self.state.run.workspace.now())
        state = load(_with_scan(run, caught.scan), ledger, self.state.verdicts)
        self.state = replace(
            state, run=_with_scan(state.run, replace(state.run.scan, source=LOCAL))
        )
        files, here = {save.files for save in caught.saves}, state.here
        rows = [
            row
            for row in state.history.versions
            if row.id in here and row.checkpoint.files in files
        ]
        for row in rows:  # a version that was never stored keeps its id when it is overwritten
            self._settled.discard(row.id)
            self._lost.pop(row.id, None)
        self._copy = caught.copy
        self._caught = {row.checkpoint.files: row.checkpoint for row in rows if caught.copy}
        self._lane = None if self._lane is None else {row.id for row in rows}
        return rows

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
        if self._has_backlog_lock or self._may_wait:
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
        urgent = self._urgent(self.state) if claims else ()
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
            lenders = lenders_for([row.checkpoint for row in rows], state.history.versions)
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
                if row.id in uploading and uploading[row.id].files == files_stamp(row.checkpoint)
            ]
            if len(rows) < len(uploading):
                claim.write(uploading={row.id: uploading[row.id] for row in rows})
            going = {v for each in rivals for v in each.record.deleting}
            shelf, interrupted = None, self._interrupted(earlier, rivals)
            if claim.record.borrowing:
                lenders = able_to_lend(claim.ledger, [v for v in lenders if v not in going])
                shelf = shelf_of(claim.ledger, lenders, interrupted & {row.id for row in rows})
            self._upload(self._vouched_for(rows), claim, interrupted, shelf)
        return all(row.id in self._settled or _obstacle(earlier, row) for row in wanted)

    def _vouched_for(self, rows: list[Version]) -> list[Version]:
        """A watcher also comes for saves that were never steady, and may see a part of one."""
        run, caught, aside = self.state.run, self._caught, self.state.aside
        others = [
            v.checkpoint for v in rows if v.checkpoint.files not in caught and v.id not in aside
        ]
        unsteady = []
        if self._lane and run.folder and run.scan.source is LOCAL:
            unsteady = unsteady_among(run.folder, others, run.scanned_at)
        for row in (row for row in rows if row.checkpoint in unsteady):
            self._fail(row, SourceChangedError("it changed as its upload began."))
        # A copy was inspected itself. A later load may have looked into the next save instead.
        return [
            row._replace(checkpoint=caught.get(row.checkpoint.files, row.checkpoint))
            for row in rows
            if row.checkpoint not in unsteady
        ]

    def _interrupted(self, earlier: list[Claim], rivals: list[Claim]) -> set[str]:
        """Versions whose parts may be taken over, since nobody seems to be at work on them."""
        begun = {v for claim in [*earlier, *rivals] for v in claim.record.uploading}
        return begun.difference(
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
        copied = {row.id: self._copy for row in backlog if row.checkpoint.files in self._caught}
        fixed, reserve = {*copied, *self.state.aside}, reserve_for(run.scan.saves)
        rotating = [row for row in backlog if self._lane and row.id not in fixed]
        held = {row.id: held_files(run, row, reserve) for row in rotating}
        kept = {**copied, **held}
        try:
            with run.workspace.meter(f"archive {run.name}", total) as progress:
                for rows in in_rounds(backlog):
                    state, relatives = committer.state, Relatives(committer.state)
                    sources = [kept.get(row.id) or self.state.source_of(row) for row in rows]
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
            say_withheld(run.name, run.scan, {row.name for row in committer.stored})
            self._settled.update(row.id for row in committer.stored)

    def _fail(self, row: Version, error: CkptflowError) -> None:
        self._settled.add(row.id)
        if isinstance(error, SourceChangedError):
            self._lost[row.id] = row, error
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


def _with_scan(run: Run, scan: RunScan) -> Run:
    assert run.folder
    return replace(run, folder=replace(run.folder, scan=scan))


def _with_values(row: Version, reading: Reading | None) -> Version:
    return row._replace(values=reading.result()) if reading else row


def _obstacle(claims: list[Claim], row: Version) -> Claim | None:
    return obstacle(claims, row.id, files_stamp(row.checkpoint)) if claims else None


def _upload_record(run: Run, row: Version) -> UploadRecord:
    keys = [object_key(run, row, file) for file in row.checkpoint.files]
    is_new = row.archived_at is None or row.expired_at is not None
    return UploadRecord(keys, files_stamp(row.checkpoint), is_new)


def _snapshot_is_due(state: RunState) -> bool:
    if state.snapshot is None or state.run.scan.only:
        return False
    is_damaged = state.ledger.has(DAMAGED, STATE_FILES) or _snapshot_is_unreadable(state)
    return is_damaged or not is_archived(state.ledger, state.snapshot)


def _snapshot_is_unreadable(state: RunState) -> bool:
    return SNAPSHOTS.folder in state.archive.unreadable
