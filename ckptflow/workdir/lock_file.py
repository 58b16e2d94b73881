"""A lock among hosts that share a folder and nothing else: a file that only one can create.

Its holder keeps rewriting it. No time stamp is compared with a clock: a waiter counts, by itself,
how long it has seen no change.
"""

import json
import os
import threading
import time
import uuid
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ckptflow.stores.holder import Holder, is_dead, this_process

HEARTBEAT_SECONDS = 2.0
SILENCE_SECONDS = 60.0

_MAX_BYTES = 4096


class _Sight(NamedTuple):
    inode: int
    mtime_ns: int
    data: bytes

    @property
    def holder(self) -> Holder | None:
        try:
            host, pid, pid_space, started = map(json.loads(self.data).get, Holder._fields)
        except (ValueError, AttributeError, RecursionError):
            return None
        is_sound = isinstance(host, str) and isinstance(pid, int) and pid < 2**31
        return Holder(host, pid, pid_space, started) if is_sound else None


def _look(path: Path) -> _Sight | None:
    """It opens the file, since only that makes NFS ask the server."""
    try:
        try:
            descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
            with open(descriptor, "rb", 0) as file:
                status, data = os.fstat(descriptor), file.read(_MAX_BYTES) or b""
        except OSError:  # another user's, whose mtime still shows the heartbeat
            status, data = path.lstat(), b""
    except OSError:
        return None
    return _Sight(status.st_ino, status.st_mtime_ns, data)


def has_dead_holder(path: Path) -> bool:
    """Only of a holder on this host can that be told without waiting."""
    sight = _look(path)
    return bool(sight and (holder := sight.holder) and is_dead(holder))


class LockFile:
    """One attempt to hold the lock. Methods raise `OSError` if the folder cannot be written."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._guard_path = path.with_name(f"{path.name}.break")
        self._guard: LockFile | None = None
        self._nonce = uuid.uuid4().hex
        self._released = threading.Event()
        self._heart: threading.Thread | None = None
        self._sight: _Sight | None = None
        self._seen_since = 0.0

    def holder(self) -> str:
        """Who had it at the last try."""
        return str((self._sight and self._sight.holder) or "another ckptflow process")

    def try_to_take(self) -> bool:
        if self._create():
            return True
        sight = _look(self._path)
        if sight != self._sight:
            self._sight, self._seen_since = sight, time.monotonic()
        if sight is not None:
            is_silent = time.monotonic() - self._seen_since >= SILENCE_SECONDS
            if not (is_silent or ((holder := sight.holder) and is_dead(holder))):
                return False
            self._break(sight)
        return self._create()

    def is_held(self) -> bool:
        sight = _look(self._path)
        return sight is not None and self._nonce.encode() in sight.data

    def release(self) -> None:
        self._released.set()
        if self._heart:
            self._heart.join()
        if self.is_held():
            with suppress(OSError):
                self._path.unlink()

    def _break(self, stale: _Sight) -> None:
        """One waiter at a time, or the second would remove the lock that the first has made."""
        self._guard = guard = self._guard or LockFile(self._guard_path)
        if guard.try_to_take():
            try:
                if _look(self._path) == stale and guard.is_held():
                    self._path.unlink(missing_ok=True)
            finally:
                guard.release()
                self._guard = None

    def _create(self) -> bool:
        try:
            descriptor = os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
        except FileExistsError:
            return False
        try:
            self._write(descriptor, 0)
        except OSError:
            with suppress(OSError):
                os.close(descriptor)
            self._path.unlink(missing_ok=True)
            raise
        with suppress(OSError):  # of a waiter that died after it had broken the last lock
            self._guard_path.unlink()
        self._heart = threading.Thread(target=self._beat, args=(descriptor,), daemon=True)
        self._heart.start()
        return True

    def _write(self, descriptor: int, beat: int) -> None:
        record = {**this_process()._asdict(), "nonce": self._nonce, "beat": f"{beat:012}"}
        os.pwrite(descriptor, json.dumps(record).encode(), 0)
        os.fsync(descriptor)

    def _beat(self, descriptor: int) -> None:
        """Through its own descriptor, so it cannot touch the file of a later holder."""
        beat = 0
        while not self._released.wait(HEARTBEAT_SECONDS):
            beat += 1
            with suppress(OSError):
                self._write(descriptor, beat)
        with suppress(OSError):
            os.close(descriptor)
