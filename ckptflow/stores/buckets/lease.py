"""A lock in a bucket: an object that its holder keeps rewriting, and empties when it is done.

Every change is a write on the condition that the object is as just read. It is never deleted,
because stores ignore conditions on deletes: a repeated one would remove the next holder's lease.
Where writes take no conditions, a ticket takes its place.
"""

import os
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from ckptflow.errors import CkptflowError, LockError, StoreError
from ckptflow.stores import stopping
from ckptflow.stores.buckets.base import ABSENT
from ckptflow.stores.buckets.errors import ConditionError
from ckptflow.stores.buckets.tenure import Fetched, Objects, Tenure, Watch, holder_of, tenure_in
from ckptflow.stores.buckets.ticket import Ticket
from ckptflow.stores.holder import this_process
from ckptflow.stores.locks import Wait, thread_lock, uptime

LEASE_SECONDS = 60.0
# Where a key takes one write a second, a lease that is no longer needed waits here for its release,
# and serves the next turn of this process meanwhile. The thread lock of its URI guards each entry.
_lingering: dict[str, "Lease"] = {}
os.register_at_fork(after_in_child=_lingering.clear)


@dataclass(slots=True)
class Turn:
    exclusive: bool
    uri: str
    check_lease: Callable[[], None] | None

    def check(self) -> None:
        if self.check_lease is None:
            raise LockError(f"The lock {self.uri} was given up. Run again.")
        self.check_lease()


@contextmanager
def leased(objects: Objects, key: str, timeout: float) -> Iterator[Turn]:
    uri = objects.uri(key)
    with thread_lock(uri, timeout) as wait:
        if (lease := _taken_up(uri)) is None:
            lease = Lease(objects, key)
            lease.acquire(wait)
        turn = Turn(lease.exclusive, uri, lease.check)
        try:
            yield turn
        finally:
            turn.check_lease = None
            if left := lease.next_write_in():
                _lingering[uri] = lease
                timer = threading.Timer(left, _release_lingering, [uri])
                timer.daemon = False  # the exit waits for it
                timer.start()
            else:
                lease.release()


def _taken_up(uri: str) -> "Lease | None":
    if lease := _lingering.pop(uri, None):
        try:
            lease.check()
        except BaseException as error:
            lease.release()
            if not isinstance(error, LockError):
                raise
            return None
    return lease


def _release_lingering(uri: str) -> None:
    while uri in _lingering:
        with suppress(LockError), thread_lock(uri, 0.1):
            if lease := _lingering.pop(uri, None):
                lease.release()


class Lease:
    """Keeps the lock's object, or else a ticket, from running out."""

    def __init__(self, objects: Objects, key: str) -> None:
        self._objects, self._key = objects, key
        self._tenure = Tenure(uuid.uuid4().hex, this_process(), LEASE_SECONDS)
        kind = _LockObject if objects.bucket.traits.has_conditions() else Ticket
        self._held: Ticket | _LockObject = kind(objects, key, self._tenure)
        self._mutex = threading.Lock()
        self._ended = threading.Event()
        self._renewer = threading.Thread(target=self._keep_renewing, name="lease", daemon=True)

    @property
    def exclusive(self) -> bool:
        return not self._objects.bucket.traits.lists_late

    def next_write_in(self) -> float:
        return self._objects.bucket.retries.pace.left(self._key)

    def acquire(self, wait: Wait) -> None:
        try:
            self._held.acquire(wait)
            self._renewer.start()
        except BaseException:
            self.release()
            raise

    def check(self) -> None:
        """On return, at least three quarters of the lease's time are left."""
        uri = self._objects.uri(self._key)
        with self._mutex:
            try:
                if not self._ended.is_set() and self._held.holds():
                    return
            except StoreError as error:
                raise LockError(f"The lock {uri} could not be kept. {error}") from error
        raise LockError(f"The lock {uri} was lost, or could not be renewed in time. Run again.")

    def release(self) -> None:
        """What cannot be released runs out by itself."""
        self._ended.set()
        if self._renewer.is_alive():
            self._renewer.join(1)
        with suppress(StoreError):
            self._held.release()

    def _keep_renewing(self) -> None:
        stopping.stop_on(self._ended)
        while not self._ended.wait(self._tenure.seconds / 8):
            with suppress(CkptflowError):  # the holder finds out at its own next check
                self.check()


class _LockObject:
    def __init__(self, objects: Objects, key: str, tenure: Tenure) -> None:
        self._objects, self._key, self._tenure = objects, key, tenure
        self._written_at: float | None = None  # when the last write known to have landed began
        self._tried = False

    def acquire(self, wait: Wait) -> None:
        watch = Watch()
        current: Fetched | None = None

        def take() -> bool:
            nonlocal current
            asked_at, current = time.monotonic(), self._objects.fetch(self._key)
            if current and self._is_mine(current):  # the reply to the write was lost
                return True
            if current and not watch.is_over(current, asked_at):
                return False
            if self._write(current, self._tenure.body()):
                return True
            current = self._objects.fetch(self._key)
            return current is not None and self._is_mine(current)

        wait.until(take, lambda: holder_of(current))

    def holds(self) -> bool:
        for _ in range(3):
            current = self._objects.fetch(self._key)
            # Read first: MinIO lets a conditional write create a missing object.
            if current is None or not self._is_mine(current):
                break
            if self._is_fresh() or (self._write(current, self._tenure.body()) and self._is_fresh()):
                return True
        return False

    def release(self) -> None:
        for _ in range(3 if self._tried else 0):
            current = self._objects.fetch(self._key)
            if current is None or not self._is_mine(current) or self._write(current, b""):
                break

    def _is_fresh(self) -> bool:
        written = self._written_at
        return written is not None and uptime() - written < self._tenure.seconds / 4

    def _is_mine(self, current: Fetched) -> bool:
        return tenure_in(current).token == self._tenure.token

    def _write(self, current: Fetched | None, body: bytes) -> bool:
        began, self._tried = uptime(), True
        try:
            self._objects.write(self._key, body, current[0].etag if current else ABSENT)
        except ConditionError:
            return False
        self._written_at = began
        return True
