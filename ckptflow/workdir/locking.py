"""Keeps those who change one run folder apart, on one host or on several."""

import errno
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from ckptflow.errors import LockError
from ckptflow.log import log
from ckptflow.sources import kernel
from ckptflow.stores.locks import Wait, end_flock, try_flock
from ckptflow.text import human_duration
from ckptflow.workdir.lock_file import LockFile, has_dead_holder
from ckptflow.workdir.names import LOCK_FILE

_CANNOT_WRITE = (errno.EROFS, errno.EACCES, errno.EPERM, errno.ENOSPC, errno.EDQUOT)


@dataclass(frozen=True, slots=True)
class FolderLock:
    root: Path
    file: LockFile | None

    def check(self) -> None:
        """Raises if another has taken the lock, because this process was paused for too long."""
        if self.file and not self.file.is_held():
            raise LockError(f"The lock on {self.root} was lost. Run again.")


@contextmanager
def folder_lock(root: Path, timeout: float = 1800.0) -> Iterator[FolderLock]:
    """Not reentrant. It writes to the folder only where flock cannot be relied on."""
    wait = _Wait(str(root), timeout)
    with ExitStack() as stack:
        descriptor = os.open(root, os.O_RDONLY)
        stack.callback(os.close, descriptor)
        stack.callback(end_flock, descriptor)
        is_enough = _flock(descriptor, wait) and kernel.is_local(descriptor) and _excludes(root)
        # A disk that is local here may be exported to a host that holds the file.
        is_needed = not is_enough or os.path.lexists(root / LOCK_FILE)
        if file := _take_file(root, wait) if is_needed else None:
            stack.callback(file.release)
        yield FolderLock(root, file)


def clear_dead_lock(root: Path) -> None:
    if has_dead_holder(root / LOCK_FILE):
        file = LockFile(root / LOCK_FILE)
        with suppress(OSError):
            if file.try_to_take():
                file.release()


class _Wait(Wait):
    def go_on(self, holder: Callable[[], object]) -> None:
        if not self.left:
            raise LockError(f"{self._uri} is locked by {holder()}. Run again when it has finished.")
        if not self._said:
            self._said, limit = True, human_duration(self._timeout)
            log.info(f"Waiting up to {limit} for {holder()}, which has locked {self._uri}.")


def _flock(descriptor: int, wait: _Wait) -> bool:
    def holder() -> str:
        pid = kernel.flock_holder(descriptor)
        return f"process {pid} on {os.uname().nodename}" if pid else "another ckptflow process"

    with suppress(OSError):
        wait.until(lambda: try_flock(descriptor), holder)
        return True
    return False


def _excludes(root: Path) -> bool:
    """Whether the flock that was granted keeps another out. Some sandboxes grant them all."""
    descriptor = os.open(root, os.O_RDONLY)
    try:
        return not try_flock(descriptor)
    except OSError:
        return False
    finally:
        os.close(descriptor)


def _take_file(root: Path, wait: _Wait) -> LockFile | None:
    file = LockFile(root / LOCK_FILE)
    try:
        wait.until(file.try_to_take, file.holder)
    except OSError as error:
        if error.errno not in _CANNOT_WRITE:
            raise
        return None  # such a folder must still be resumed from, and pruned
    return file
