"""A lock on S3: an object that its holder keeps rewriting, and empties when it is done.

Every change is a write on the condition that the object is as just read. It is never deleted,
because stores ignore conditions on deletes: a repeated one would remove the next holder's lease.
Where writes take no conditions, a ticket keeps others out, and the lease only serves the releases
that know no tickets.
"""

import os
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial

from ckptflow.errors import CkptflowError, DamagedObjectError, LockError, StoreError
from ckptflow.stores import stopping
from ckptflow.stores.locks import Wait, thread_lock, uptime
from ckptflow.stores.s3.client import Reply
from ckptflow.stores.s3.conditions import Conditions
from ckptflow.stores.s3.errors import RefusedError
from ckptflow.stores.s3.holder import this_process
from ckptflow.stores.s3.tenure import Objects, Tenure, Watch, holder_of, tenure_in
from ckptflow.stores.s3.ticket import Ticket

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
    uri = objects.client.uri(key)
    with thread_lock(uri, timeout) as wait:
        lease = _taken_up(uri) or _acquired(objects, key, wait)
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


def _acquired(objects: Objects, key: str, wait: Wait) -> "Lease":
    lease = Lease(objects, key)
    try:
        lease.acquire(wait)
    except BaseException:
        lease.release()
        raise
    return lease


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
    def __init__(self, objects: Objects, key: str) -> None:
        self._objects = objects
        self._key = key
        self._tenure = Tenure(uuid.uuid4().hex, this_process(), LEASE_SECONDS)
        self._conditions = objects.conditions()
        is_lacking = self._conditions is Conditions.LACKING
        self._ticket = Ticket(objects, key, self._tenure) if is_lacking else None
        self._written_at: float | None = None  # when the last write known to have landed began
        self._tried = False
        self._mutex = threading.Lock()
        self._ended = threading.Event()
        self._renewer = threading.Thread(target=self._keep_renewing, name="lease", daemon=True)

    @property
    def exclusive(self) -> bool:
        return not (self._ticket and self._objects.lists_late)

    def next_write_in(self) -> float:
        return self._objects.client.pace.left(self._key)

    def acquire(self, wait: Wait) -> None:
        watch = Watch()
        while True:
            if self._ticket and not self._ticket.holds():
                self._ticket.release()
                self._ticket.acquire(wait)
            asked_at, current = time.monotonic(), self._objects.fetch(self._key)
            if current and self._is_mine(current):  # the reply to the write was lost
                break
            if current is None or watch.is_over(current, asked_at):
                if self._write(current, self._tenure.body()) and not self._ticket:
                    break
                if self._ticket:
                    time.sleep(0.1)  # lets a write without a ticket land, to be seen by the read
                current = self._objects.fetch(self._key)
                if current and self._is_mine(current):
                    break
            wait.go_on(partial(holder_of, current))
            wait.rest()
        self._renewer.start()

    def check(self) -> None:
        """On return, at least three quarters of the lease's time are left."""
        uri = self._objects.client.uri(self._key)
        with self._mutex:
            try:
                for _ in range(3):
                    if self._ended.is_set() or (self._ticket and not self._ticket.holds()):
                        break
                    current = self._objects.fetch(self._key)
                    # Read first: MinIO lets a conditional write create a missing object.
                    if current is None or not self._is_mine(current):
                        break
                    if self._is_fresh():
                        return
                    is_renewed = self._write(current, self._tenure.body()) and self._is_fresh()
                    if is_renewed and not self._ticket:  # which may have run out meanwhile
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
            for _ in range(3 if self._tried else 0):
                current = self._objects.fetch(self._key)
                if current is None or not self._is_mine(current) or self._write(current, b""):
                    break
        if self._ticket:
            with suppress(StoreError):
                self._ticket.release()

    def _keep_renewing(self) -> None:
        stopping.stop_on(self._ended)
        while not self._ended.wait(self._tenure.seconds / 8):
            with suppress(CkptflowError):  # the holder finds out at its own next check
                self.check()

    def _is_fresh(self) -> bool:
        written = self._written_at
        return written is not None and uptime() - written < self._tenure.seconds / 4

    def _is_mine(self, current: Reply) -> bool:
        return tenure_in(current).token == self._tenure.token

    def _write(self, current: Reply | None, body: bytes) -> bool:
        conditions = self._conditions.unchanged(current.etag if current else None)
        began, self._tried = uptime(), True
        try:
            self._objects.write(self._key, body, conditions)
        except DamagedObjectError:  # how AWS answers If-Match on a missing object
            return False
        except RefusedError as error:
            if error.status != 412:
                raise
            return False
        self._written_at = began
        return True
