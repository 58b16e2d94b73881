"""Claims the saves that are to be sent, and settles each with the run's other uploads."""

import random
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace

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
from ckptflow.archive.sharing import recount_inherited
from ckptflow.errors import CkptflowError, SourceChangedError, TransientStoreError
from ckptflow.log import log
from ckptflow.model.versions import Version
from ckptflow.pipeline.backlog import Backlog, backlog_of, urgent_saves
from ckptflow.pipeline.batches import transfer
from ckptflow.pipeline.commit import Committer
from ckptflow.pipeline.pieces import able_to_lend, lenders_for, shelf_of
from ckptflow.pipeline.run_files import describe_folder
from ckptflow.pipeline.sweep import sweep
from ckptflow.runs.loading import load, refreshed
from ckptflow.runs.privacy import say_withheld
from ckptflow.runs.state import Run, RunState
from ckptflow.stores.base import Lock
from ckptflow.stores.locks import BusyError
from ckptflow.text import some
from ckptflow.transfer.objects import Shelf

TRIES = 3


class InTurn:
    """Waits for other uploads. Nothing is urgent, and nothing is left to them."""

    @contextmanager
    def turn(self, state: RunState) -> Iterator[tuple[RunState, bool]]:
        """The run as it is by then, and whether this process has the backlog's lock."""
        with _backlog_lock(state.run, state.run.settings.lock_timeout):
            yield self.sweep(refreshed(state)), True  # first, since it may make room

    def sweep(self, state: RunState) -> RunState:
        return sweep(state, resuming={row.id for row in backlog_of(state)})

    def urgent(self, state: RunState) -> Collection[str]:
        return ()

    def may_leave(self, state: RunState, rows: list[Version]) -> list[Version]:
        return []


@dataclass(frozen=True)
class AtOnce:
    """Waits for no other upload, and leaves it what it has begun, but for the `urgent` saves."""

    urgent: Callable[[RunState], Collection[str]] = urgent_saves

    @contextmanager
    def turn(self, state: RunState) -> Iterator[tuple[RunState, bool]]:
        with ExitStack() as stack:
            has_lock = False
            with suppress(BusyError):
                stack.enter_context(_backlog_lock(state.run, 0))
                has_lock = True
            yield refreshed(state), has_lock

    def sweep(self, state: RunState) -> RunState:
        with suppress(BusyError):
            return sweep(state, resuming={row.id for row in backlog_of(state)}, timeout=0)
        return state

    def may_leave(self, state: RunState, rows: list[Version]) -> list[Version]:
        urgent = self.urgent(state)
        return [row for row in rows if row.id not in urgent]


def _backlog_lock(run: Run, timeout: float) -> AbstractContextManager[Lock]:
    """Only keeps two passes from sending the same bytes, so losing it does no harm."""
    return run.workspace.archive.lock(f"{run_token(run.name)}.uploads", timeout)


class Uploads:
    def __init__(self, state: RunState, saves: Backlog, manner: InTurn | AtOnce) -> None:
        self.state = self.at_first = state
        self.saves, self._manner = saves, manner
        self.stored: list[Version] = []
        self.errors: list[CkptflowError] = []
        self.lost: dict[str, tuple[Version, SourceChangedError]] = {}
        self.settled: set[str] = set()  # stored, failed, or left to another process
        self.has_described_folder = self._has_backlog_lock = False

    def send(self) -> None:
        if self._unsettled():
            with self._manner.turn(self.state) as (self.state, self._has_backlog_lock):
                self.send_now()
            self._has_backlog_lock = False

    def send_now(self) -> None:
        """Another try follows only if a rival got in the way."""
        for left in reversed(range(TRIES)):
            claims = read_claims(self.state.ledger)
            if not (rows := self._choose(self._unsettled(), claims)) or self._send(rows, claims):
                break
            time.sleep(random.uniform(0, 0.2))  # the rival may have backed off too
            self.state = load(self.state.run, None, self.state.verdicts)
            if not left and (names := some(v.name for v in rows if v.id not in self.settled)):
                message = f"{self.state.run.name}: other processes kept {names} from being stored."
                self.errors.append(TransientStoreError(f"{message} Run again."))
        self._say_what_is_blocked()

    def describe_folder(self, state: RunState, lock: Lock) -> RunState:
        self.has_described_folder = True
        return describe_folder(state, lock)

    def _unsettled(self) -> list[Version]:
        return self.saves.among(v for v in backlog_of(self.state) if v.id not in self.settled)

    def _choose(self, rows: list[Version], claims: list[Claim]) -> list[Version]:
        rows = [row for row in rows if not obstacle(claims, row)]
        spare = [] if self._has_backlog_lock else self._manner.may_leave(self.state, rows)
        for claim in (each for each in claims if each.is_live and each.record.holder):
            theirs = claim.record.uploading.keys() - self.settled
            if left := [row for row in spare if row.id in theirs]:
                names = some(row.name for row in left)
                log.info(f"{self.state.run.name}: {claim.holder} is uploading {names}.")
                self.settled.update(row.id for row in left)
        return [row for row in rows if row.id not in self.settled]

    def _say_what_is_blocked(self) -> None:
        rows = self._unsettled()
        claims = read_claims(self.state.ledger) if rows else []
        urgent = self._manner.urgent(self.state) if claims else ()
        for row in rows:
            if claim := obstacle(claims, row):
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
        uploading = {row.id: UploadRecord.of(state.ledger, row) for row in rows}
        lenders = []
        with claiming(state.ledger, state.disk.place) as claim:
            if state.run.settings.compress:
                lenders = lenders_for([row.checkpoint for row in rows], state.history.versions)
                claim.note(borrowing=(*lenders, *uploading))  # they also share with each other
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
            self._upload(rows, claim, interrupted, shelf)
        return all(row.id in self.settled or obstacle(earlier, row) for row in wanted)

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
        self, rows: Sequence[Version], claim: OwnClaim, interrupted: set[str], shelf: Shelf | None
    ) -> None:
        run, opened = self.state.run, self.saves.open(self.state, rows)
        for row in (row for row in rows if row.id not in opened):
            self._fail(row, SourceChangedError("it changed as its upload began."))
        committer = Committer(self.state, claim, self.describe_folder)
        try:
            saves = [opened[row.id] for row in rows if row.id in opened]
            transfer(saves, committer, self._fail, interrupted, shelf)
            if any(row.expired_at is not None for row in committer.stored):
                recount_inherited(committer.state.ledger, claim.name)
        finally:
            for save in opened.values():
                save.release()
            self.state = committer.state
            self.stored += committer.stored
            say_withheld(run.name, run.scan, {row.name for row in committer.stored})
            self.settled.update(row.id for row in committer.stored)

    def _fail(self, row: Version, error: CkptflowError) -> None:
        self.settled.add(row.id)
        if isinstance(error, SourceChangedError):
            self.lost[row.id] = row, error
        else:
            self.errors.append(error)
