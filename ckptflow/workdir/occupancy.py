"""Whether another job on this host is at work in a run folder, though it is not saving just now."""

import fcntl
import os
import struct
import time
import zlib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from ckptflow.sources.processes import files_being_written, process

JOB_MARK = "CKPTFLOW_JOB"  # a variable that all processes under one `exec` have
_LOCK = struct.Struct("hhqqi4x")  # Linux's struct flock
_HAS_LOCKS = hasattr(fcntl, "F_OFD_SETLK")


def enclosing_job() -> str:
    """The mark of the `exec` that this process runs under, if any."""
    return os.environ.get(JOB_MARK, "").partition("-")[0]


def _own_byte() -> int:
    return 1 + zlib.crc32(enclosing_job().encode(errors="replace"))


class Occupancy:
    """A lock on one byte of the folder, which writes nothing and ends with its process."""

    def __init__(self) -> None:
        self._descriptor: int | None = None

    def hold(self, folder: str) -> None:
        """Call it again and again: the trainer may make the folder later, or anew."""
        with suppress(OSError):
            held = self._descriptor
            if _HAS_LOCKS and (
                held is None or not os.path.samestat(os.fstat(held), os.stat(folder))
            ):
                self.leave()
                self._descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
                _ask(self._descriptor, fcntl.F_OFD_SETLK, fcntl.F_RDLCK, _own_byte(), 1)

    def leave(self) -> None:
        if (descriptor := self._descriptor) is not None:
            self._descriptor = None
            with suppress(OSError):  # closing is not enough, since forked children have it too
                _ask(descriptor, fcntl.F_OFD_SETLK, fcntl.F_UNLCK, 0, 0)
            os.close(descriptor)


def other_job(folders: Iterable[Path], saved_at: float) -> str | None:
    """In words. `saved_at` is when the last save was written: a younger process is not its job."""
    own = process()
    # Unlike a log, which `tee` may hold, only a trainer writes these.
    events = [each for each in files_being_written() if "tfevents" in each.path]
    for folder in folders:
        if is_held_by_another(folder):
            return f"a job under `exec` is running in {folder}"
        for pid, path, _ in (each for each in events if each.path.startswith(f"{folder}/")):
            writer = process(pid) if own and pid != own.pid else None
            if writer and time.time() - writer.age() < saved_at:
                return f"process {pid} is writing {path}"
    return None


def is_held_by_another(folder: Path) -> bool:
    own = _own_byte()
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        try:
            return _HAS_LOCKS and any(
                _ask(descriptor, fcntl.F_OFD_GETLK, fcntl.F_WRLCK, *others) != fcntl.F_UNLCK
                for others in ((0, own), (own + 1, 0))
            )
        finally:
            os.close(descriptor)
    return False


def _ask(descriptor: int, command: int, kind: int, start: int, length: int) -> int:
    answer = fcntl.fcntl(descriptor, command, _LOCK.pack(kind, os.SEEK_SET, start, length, 0))
    return int(_LOCK.unpack(answer)[0])
