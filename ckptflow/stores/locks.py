"""Locks among the threads of this process, and among those who share a folder."""

import errno
import fcntl
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from ckptflow.errors import LockError
from ckptflow.stores import disk

_NO_LOCKING = (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP, errno.EOPNOTSUPP)
_thread_locks: dict[str, threading.Lock] = {}
os.register_at_fork(after_in_child=_thread_locks.clear)


def busy(uri: str, holder: str) -> LockError:
    return LockError(f"{uri} is held by {holder}. Run again when it has finished.")


@contextmanager
def thread_lock(uri: str, timeout: float) -> Iterator[float]:
    """Holds whatever the store can do. Yields the monotonic time at which `timeout` is up."""
    deadline = time.monotonic() + timeout
    lock = _thread_locks.setdefault(uri, threading.Lock())
    if not lock.acquire(timeout=min(max(timeout, 0), threading.TIMEOUT_MAX)):
        raise busy(uri, "another pass in this process")
    try:
        yield deadline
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
def file_lock(path: Path, timeout: float) -> Iterator[FileLock]:
    """The kernel frees it when its holder dies. The file stays: removing it would be a race."""
    with thread_lock(str(path), timeout) as deadline:
        with disk.explained("lock", path):
            descriptor = disk.create(path)
        try:
            with disk.explained("lock", path):
                lock = FileLock(path, os.fstat(descriptor), _flock(descriptor, path, deadline))
            try:
                yield lock
            finally:
                lock.released = True
                with suppress(OSError):  # closing is not enough if a child was forked meanwhile
                    fcntl.flock(descriptor, fcntl.LOCK_UN)
        finally:
            os.close(descriptor)


def _flock(descriptor: int, path: Path, deadline: float) -> bool:
    while True:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):  # SMB says EACCES
            if time.monotonic() >= deadline:
                raise busy(str(path), "another ckptflow process") from None
            time.sleep(0.02)
        except OSError as error:
            if error.errno not in _NO_LOCKING:
                raise
            return False
        else:
            return True
