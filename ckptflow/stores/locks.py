"""Locks among the threads of this process, and among those who share a folder."""

import errno
import fcntl
import json
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from ckptflow import pulse
from ckptflow.errors import LockError
from ckptflow.log import log
from ckptflow.model.access import OPEN
from ckptflow.stores import disk
from ckptflow.stores.holder import Holder, is_dead, this_process
from ckptflow.text import human_duration

_NO_LOCKING = (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP, errno.EOPNOTSUPP)
_QUIET_SECONDS = 1.0
_thread_locks: dict[str, threading.Lock] = {}
os.register_at_fork(after_in_child=_thread_locks.clear)


def uptime() -> float:
    """Unlike `time.monotonic`, this goes on while the machine is suspended."""
    return time.clock_gettime(getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC))


class BusyError(LockError):
    """Someone else held a lock for as long as the caller would wait."""


class Wait:
    """One wait for a lock. It has a limit, and says once what it waits for."""

    def __init__(self, uri: str, timeout: float) -> None:
        self._uri, self._timeout = uri, timeout
        self._began = time.monotonic()
        self._said = False

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._began

    @property
    def left(self) -> float:
        return max(0, self._timeout - self.elapsed)

    def until(self, take: Callable[[], bool], holder: Callable[[], object]) -> None:
        """The pauses are short at first, to get in between two turns of a busy holder."""
        if take():
            return
        import tenacity  # not needed for a lock that is free

        def rest(seconds: float) -> None:
            self.go_on(holder)
            pulse.beat(waiting=True)
            time.sleep(min(self.left, seconds if self.elapsed < 20 else 6 * seconds))

        rest(0.01)
        growing = tenacity.wait_random_exponential(0.04, max=0.15, min=0.01)
        tenacity.Retrying(rest, wait=growing, retry=tenacity.retry_if_not_result(bool))(take)

    def go_on(self, holder: Callable[[], object]) -> None:
        """Call it after each try that failed. Raises when the time is up."""
        if not self.left:
            raise BusyError(f"{self._uri} is held by {holder()}. Run again when it has finished.")
        if not self._said and self.elapsed >= _QUIET_SECONDS:
            self._said = True
            limit = human_duration(self._timeout)
            log.info(f"Waiting up to {limit} for the lock {self._uri}, which {holder()} holds.")


@contextmanager
def thread_lock(uri: str, timeout: float) -> Iterator[Wait]:
    """Holds whatever the store can do. Yields the wait, for the store's own lock to go on with."""
    wait = Wait(uri, timeout)
    lock = _thread_locks.setdefault(uri, threading.Lock())
    while not lock.acquire(timeout=min(wait.left, _QUIET_SECONDS)):
        wait.go_on(lambda: "another pass in this process")
    try:
        yield wait
    finally:
        lock.release()


@dataclass(slots=True)
class FileLock:
    path: Path
    status: os.stat_result
    exclusive: bool
    released: bool = False

    def check(self) -> None:
        # Whoever finds the file gone makes a new one, and locks that.
        with suppress(OSError):
            if not self.released and os.path.samestat(self.status, self.path.stat()):
                return
        raise LockError(f"The lock {self.path} was lost. Run again.")


@contextmanager
def file_lock(
    path: Path, timeout: float, make: Callable[[Path], None] = os.mkdir
) -> Iterator[FileLock]:
    """The kernel frees it when its holder dies. The file stays: removing it would be a race."""
    with thread_lock(str(path), timeout) as wait:
        with disk.explained("lock", path):
            descriptor = disk.create(path, 0, OPEN, make)
        try:
            with disk.explained("lock", path):
                lock = FileLock(path, os.fstat(descriptor), _flock(descriptor, wait))
            try:
                _sign(descriptor, json.dumps(this_process()).encode())
                yield lock
            finally:
                lock.released = True
                _sign(descriptor, b"")
                end_flock(descriptor)
        finally:
            os.close(descriptor)


def _sign(descriptor: int, holder: bytes) -> None:
    """Only tells those who wait whom they wait for, so a full disk may refuse it."""
    with suppress(OSError):
        os.ftruncate(descriptor, 0)
        disk.write_at(descriptor, holder, 0)


def _signer(descriptor: int) -> object:
    with suppress(OSError, ValueError, TypeError):
        holder = Holder(*json.loads(os.pread(descriptor, 4096, 0)))
        if not is_dead(holder):
            return holder
    return "another ckptflow process"


def try_flock(descriptor: int, *also_busy: type[OSError]) -> bool:
    with suppress(BlockingIOError, *also_busy):
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True
    return False


def end_flock(descriptor: int) -> None:
    with suppress(OSError):  # closing is not enough if a child was forked meanwhile
        fcntl.flock(descriptor, fcntl.LOCK_UN)


def _flock(descriptor: int, wait: Wait) -> bool:
    """False if the file system has no locks."""
    try:  # SMB says EACCES of a file that is locked
        wait.until(lambda: try_flock(descriptor, PermissionError), lambda: _signer(descriptor))
    except OSError as error:
        if error.errno not in _NO_LOCKING:
            raise
        return False
    return True
