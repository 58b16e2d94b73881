"""Writes the manifests of finished uploads, in short turns under the run's lock."""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from ckptflow.archive.claims import OwnClaim
from ckptflow.archive.ledger import Ledger
from ckptflow.archive.manifest import Manifest
from ckptflow.archive.records import DAMAGED, EXPIRED, MANIFESTS, SLIMMED, VALUES
from ckptflow.archive.starts import write_starts
from ckptflow.errors import DamagedObjectError, LockError, TransientStoreError
from ckptflow.model.versions import Version
from ckptflow.pipeline.deleting import (
    CHUNK,
    REST_SECONDS,
    TURN_SECONDS,
    end_of_turn,
    take_back_if_swept,
)
from ckptflow.runs.state import RunState
from ckptflow.stores.base import Lock
from ckptflow.stores.locks import BusyError, uptime
from ckptflow.stores.parallel import in_parallel
from ckptflow.transfer.confirm import absent_keys
from ckptflow.transfer.objects import StoredObject, in_store

_LINGER = 0.2  # seconds that an upload waits for others to share a turn with
_UNWATCHED = 3.0  # seconds between two turns, in which others can come and go without a trace
_LEASES = 3


@dataclass(slots=True, eq=False)
class _Upload:
    row: Version
    objects: Sequence[StoredObject]
    written: Manifest | None = None


class Committer:
    """`prepare` is called under the lock before the first manifest, and may load the run anew."""

    def __init__(
        self, state: RunState, claim: OwnClaim, prepare: Callable[[RunState, Lock], RunState]
    ) -> None:
        self.state = state
        self.stored: list[Version] = []
        self._claim = claim
        self._prepare: Callable[[RunState, Lock], RunState] | None = prepare
        self._repairs = set(state.ledger.names(MANIFESTS))
        self._starts = state.history.starts  # of the saves as they were when they were sent
        self._ready: list[_Upload] = []
        self._due = -math.inf
        self._seen_at = uptime()
        self._is_alone = True

    def add(self, row: Version, objects: Sequence[StoredObject]) -> None:
        if not self._ready:
            self._due = max(self._due, time.monotonic() + _LINGER)
        self._ready.append(_Upload(row, objects))

    def tick(self) -> None:
        self._claim.keep_alive()
        if self._ready and time.monotonic() >= self._due:
            self._take_turn()

    def finish(self) -> None:
        while self._ready:
            self._take_turn()
            time.sleep(REST_SECONDS if self._ready else 0)

    def _take_turn(self) -> None:
        run, unsure = self.state.run, list[Manifest]()
        with take_back_if_swept(self.state.ledger, unsure):
            for left in reversed(range(_LEASES)):
                try:
                    with run.workspace.lock(run.name) as lock:
                        began = time.monotonic()
                        self._commit_some(lock)
                    break
                except LockError as error:
                    # What was written meanwhile is looked at again, under a new lease.
                    self._is_alone = False
                    unsure[:] = [each.written for each in self._ready if each.written]
                    if isinstance(error, BusyError) or not left:
                        raise
        self._seen_at, now = uptime(), time.monotonic()
        self._due = now + min(max(REST_SECONDS, 2 * (now - began)), TURN_SECONDS)

    def _commit_some(self, lock: Lock) -> None:
        self._is_alone &= uptime() - self._seen_at < _UNWATCHED
        self._claim.keep_alive()
        began = time.monotonic()
        if self._prepare:
            self.state, self._prepare = self._prepare(self.state, lock), None
            self._is_alone &= self.state.ledger is self._claim.ledger
            self._claim.ledger = self.state.ledger
        else:
            self.state.ledger.list_again()
        self._is_alone &= not self.state.ledger.overtaken
        write_starts(self.state.ledger, self._starts)
        # Looking at every object would double the requests for thousands of tiny saves.
        look = not self._is_alone or len(self._ready) < CHUNK // 2
        deadline = end_of_turn(began, time.monotonic())
        while self._ready and time.monotonic() < deadline:
            self._commit(self._ready[:CHUNK], lock, look)
            del self._ready[:CHUNK]

    def _commit(self, uploads: list[_Upload], lock: Lock, look: bool) -> None:
        ledger, workspace = self.state.ledger, self.state.run.workspace
        # While this process was without the lock, another may have swept them.
        objects = [stored for each in uploads for stored in each.objects]
        absent = absent_keys(ledger.store, objects) if look else set()
        lock.check()
        try:
            sound = in_parallel(partial(self._write_manifest, absent), uploads)
        except TransientStoreError:
            self._claim.note(holder=None)  # a request may yet land, even after this process ends
            raise
        lock.check()
        rows = [each.row for each, is_sound in zip(uploads, sound, strict=True) if is_sound]
        for row in rows:
            if row.id in self._repairs:
                ledger.log(workspace.event("repaired", row))
        ids = {row.id for row in rows}
        ledger.remove(DAMAGED, ids)
        ledger.remove(EXPIRED, ids)
        ledger.remove(
            VALUES, (row.id for row in rows if not row.is_unread and row.id not in self._repairs)
        )
        self.stored += rows
        uploading = self._claim.record.uploading
        self._claim.note(uploading={v: sent for v, sent in uploading.items() if v not in ids})

    def _write_manifest(self, absent: set[str], upload: _Upload) -> bool:
        """Whether the version is stored now."""
        run, ledger, row = self.state.run, self.state.ledger, upload.row
        is_whole = absent.isdisjoint(stored.key for stored in in_store(upload.objects))
        if upload.written and not is_whole:
            ledger.remove(MANIFESTS, [row.id])
        elif theirs := manifest_to_repair(ledger, row):
            if is_whole and _contents(theirs.objects) == _contents(upload.objects):
                return True
            message = f"{ledger.data_uri(row)} was changed by two processes at once"
            ledger.mark_damaged(row.id, [DamagedObjectError(message)])
            return False
        elif is_whole:
            upload.written = Manifest(
                run=run.home,
                version=row,
                objects=tuple(upload.objects),
                archived_at=run.workspace.now(),
                flow_run_id=run.workspace.flow_run_id,
            )
            ledger.remove(SLIMMED, [row.id])  # of an earlier life, or damaged
            ledger.commit(upload.written)
        return is_whole


def _contents(objects: Sequence[StoredObject]) -> list[object]:
    return [(stored.key, stored.content) for stored in objects]


def manifest_to_repair(ledger: Ledger, row: Version) -> Manifest | None:
    with suppress(DamagedObjectError):
        return ledger.manifest(row.id, fresh=True) if ledger.has(MANIFESTS, row.id) else None
    return None
