"""A lock on S3: an object that its holder keeps rewriting, and empties when it is done.

Every change is a write on the condition that the object is as just read. It is never deleted,
because stores ignore conditions on deletes: a repeated one would remove the next holder's lease.
"""

import json
import random
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from email.utils import parsedate_to_datetime
from functools import partial
from typing import NamedTuple, Protocol

from ckptflow.errors import CkptflowError, DamagedObjectError, LockError, StoreError
from ckptflow.stores import stopping
from ckptflow.stores.locks import Wait, thread_lock, uptime
from ckptflow.stores.s3.client import Reply
from ckptflow.stores.s3.errors import RefusedError
from ckptflow.stores.s3.holder import Holder, is_dead, this_process

LEASE_SECONDS = 60.0
_ROUNDING_SECONDS = 2  # the store's times are in whole seconds


class Objects(Protocol):
    honours_conditions: bool | None  # None until it has been tried

    def uri(self, key: str = "") -> str: ...
    def fetch(self, key: str) -> Reply | None: ...
    def write(self, key: str, data: bytes, conditions: dict[str, str]) -> Reply: ...


class _Claim(NamedTuple):
    token: str
    holder: Holder | None
    seconds: float


@contextmanager
def leased(objects: Objects, key: str, timeout: float) -> Iterator["Lease"]:
    with thread_lock(objects.uri(key), timeout) as wait:
        lease = Lease(objects, key)
        try:
            lease.acquire(wait)
            yield lease
        finally:
            lease.release()


class Lease:
    def __init__(self, objects: Objects, key: str) -> None:
        self._objects = objects
        self._key = key
        self._claim = _Claim(uuid.uuid4().hex, this_process(), LEASE_SECONDS)
        self._written_at: float | None = None  # when the last write known to have landed began
        self._tried = False
        self._mutex = threading.Lock()
        self._ended = threading.Event()
        self._renewer = threading.Thread(target=self._keep_renewing, name="lease", daemon=True)

    @property
    def exclusive(self) -> bool:
        return bool(self._objects.honours_conditions)

    def acquire(self, wait: Wait) -> None:
        watched, since, delay = "", 0.0, 0.02
        while True:
            current = self._objects.fetch(self._key)
            if current and self._is_mine(current):  # the reply to the write was lost
                break
            if current and current.etag != watched:
                watched, since = current.etag, time.monotonic()
            if current is None or self._is_free(current, time.monotonic() - since):
                if self._write(current, self._body()) and self.exclusive:
                    break
                if self._objects.honours_conditions is False:
                    time.sleep(0.1)  # lets a rival's write land, to be seen by the next read
                current = self._objects.fetch(self._key)
                if current and self._is_mine(current):
                    break
            wait.go_on(partial(_holder_of, current))
            time.sleep(min(wait.left, delay * random.uniform(0.5, 1)))
            # Often enough at first to get in between two turns of a busy holder.
            delay = min(2 * delay, 0.15 if wait.elapsed < 20 else 1)
        if self._objects.honours_conditions is None and current:
            self._objects.honours_conditions = self._probe(current)
        self._renewer.start()

    def check(self) -> None:
        """On return, at least three quarters of the lease's time are left."""
        uri = self._objects.uri(self._key)
        with self._mutex:
            try:
                for _ in range(3):
                    current = None if self._ended.is_set() else self._objects.fetch(self._key)
                    # Read first: MinIO lets a conditional write create a missing object.
                    if current is None or not self._is_mine(current):
                        break
                    if self._is_fresh() or (
                        self._write(current, self._body()) and self._is_fresh()
                    ):
                        return
            except StoreError as error:
                raise LockError(f"The lock {uri} could not be kept. {error}") from error
        raise LockError(f"The lock {uri} was lost, or could not be renewed in time. Run again.")

    def release(self) -> None:
        self._ended.set()
        if self._renewer.is_alive():
            self._renewer.join(1)
        with suppress(StoreError):  # then it runs out by itself
            for _ in range(3 if self._tried else 0):
                current = self._objects.fetch(self._key)
                if current is None or not self._is_mine(current) or self._write(current, b""):
                    return

    def _keep_renewing(self) -> None:
        stopping.stop_on(self._ended)
        while not self._ended.wait(self._claim.seconds / 8):
            with suppress(CkptflowError):  # the holder finds out at its own next check
                self.check()

    def _is_fresh(self) -> bool:
        return (
            self._written_at is not None and uptime() - self._written_at < self._claim.seconds / 4
        )

    def _is_mine(self, current: Reply) -> bool:
        return _claim_in(current).token == self._claim.token

    def _is_free(self, current: Reply, watched_for: float) -> bool:
        claim = _claim_in(current)
        # This process's threads queue up before they come here, so its own claim is a leftover.
        if claim.holder and claim.holder.pid_space and claim.holder == self._claim.holder:
            return True
        return (
            not current.body
            or (claim.holder is not None and is_dead(claim.holder))
            or max(watched_for, age_of(current) - _ROUNDING_SECONDS) > claim.seconds
        )

    def _body(self) -> bytes:
        # The nonce changes the ETag, by which others see that the holder lives.
        return json.dumps({**self._claim._asdict(), "nonce": uuid.uuid4().hex}).encode()

    def _write(self, current: Reply | None, body: bytes) -> bool:
        conditions = {"If-Match": current.etag} if current else {"If-None-Match": "*"}
        if self._objects.honours_conditions is False:
            conditions = {}
        began, self._tried = uptime(), True
        try:
            self._objects.write(self._key, body, conditions)
        except DamagedObjectError:  # how AWS answers If-Match on a missing object
            return False
        except RefusedError as error:
            if error.status == 412:
                return False
            if self._objects.honours_conditions is not None or error.status not in (400, 501):
                raise
            self._objects.write(self._key, body, {})
            self._objects.honours_conditions = False
        self._written_at = began
        return True

    def _probe(self, mine: Reply) -> bool:
        """Tried on the lease itself, with the bytes it has: that changes and leaves nothing."""

        def status(condition: str, value: str) -> int:
            try:
                self._objects.write(self._key, mine.body, {condition: value})
            except RefusedError as error:
                return error.status
            return 200

        return (
            status("If-None-Match", "*") == 412
            and status("If-Match", f'"{"0" * 32}"') == 412
            and status("If-Match", mine.etag) == 200
        )


def _claim_in(reply: Reply) -> _Claim:
    try:
        fields = json.loads(reply.body)
        host, pid, pid_space, started = fields["holder"]
        holder = Holder(host, int(pid), pid_space, started)
        return _Claim(fields["token"], holder, float(fields["seconds"]))
    except (ValueError, KeyError, TypeError):
        return _Claim("", None, LEASE_SECONDS)


def _holder_of(reply: Reply | None) -> object:
    return (reply and _claim_in(reply).holder) or "another process"


def age_of(reply: Reply) -> float:
    """By the store's clock alone."""
    try:
        now, written = (parsedate_to_datetime(reply.headers[h]) for h in ("date", "last-modified"))
        return (now - written).total_seconds()
    except (KeyError, ValueError, TypeError):
        return 0
