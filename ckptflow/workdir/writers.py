"""Signs that a trainer is writing a save: its files change, or a process has one open to write."""

import os
import re
import stat
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from operator import attrgetter
from pathlib import Path

from ckptflow import pulse
from ckptflow.errors import CkptflowError, SourceChangedError
from ckptflow.log import log
from ckptflow.model.checkpoints import OWN_PREFIX
from ckptflow.sources.processes import files_being_written
from ckptflow.text import human_duration, some
from ckptflow.workdir.names import LOCK_FILE

_LATELY_SECONDS = 600
_LOOKS_PER_WATCH = 10
# A job keeps these open from its first line, and no resume reads them.
_LOG = re.compile(r".*\.(?:log|out|err)|.*tfevents.*")
Stamps = Mapping[str, os.stat_result]  # by location


def await_quiet(root: Path, paths: Sequence[str], watch: float, *, limit: float = 60.0) -> bool:
    """Whether these files or folders had a writer, which has stopped. Raises if it goes on."""
    seen = stamps_of(root, paths)
    if not (_changed_lately(root, seen) or open_for_writing(seen)):
        return False
    subject = f"{some(paths, 3)} in {root}"
    log.info(f"Watching {subject} for {human_duration(watch)}: it may be being written.")
    began = quiet_since = time.monotonic()
    had_writer = False
    while True:
        before, seen, now = seen, stamps_of(root, paths), time.monotonic()
        if sign := _sign_of_writing(before, seen):
            if now - began >= limit:
                raise CkptflowError(
                    f"{subject} is still being written after {human_duration(limit)}: {sign}. "
                    "Stop the job that saves there, or let it finish, and run again."
                )
            if not had_writer:
                log.info(f"Waiting up to {human_duration(limit)} for a writer to finish: {sign}.")
            had_writer, quiet_since = True, now
        elif now - quiet_since >= watch:
            return had_writer
        pulse.beat(waiting=True)
        time.sleep(watch / _LOOKS_PER_WATCH)


def require_untouched(root: Path, paths: Sequence[str], before: Stamps) -> None:
    if sign := _sign_of_writing(before, stamps_of(root, paths)):
        raise SourceChangedError(
            f"{some(paths, 3)} in {root} was left as it is, since {sign}. "
            "Stop the job that saves there, or let it finish, and run again."
        )


def stamps_of(root: Path, paths: Sequence[str]) -> Stamps:
    found = {}
    for location in (each for path in paths for each in _within(root, path)):
        with suppress(OSError):
            found[location] = _fresh_status(location)
    return found


def _within(root: Path, path: str) -> Iterator[str]:
    if root / path != root:  # whose own times move with the lock file
        yield str(root / path)
    for parent, folders, files in os.walk(root / path):
        folders[:] = [name for name in folders if not name.startswith(OWN_PREFIX)]
        files = [n for n in files if not (n.startswith(OWN_PREFIX) or _LOG.fullmatch(n))]
        yield from (f"{parent}/{name}" for name in folders + files)


def _fresh_status(location: str) -> os.stat_result:
    """NFS answers `stat` from a cache for up to a minute, unless the file is opened."""
    try:
        status = os.stat(location)
    except OSError:
        return os.lstat(location)
    if stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode):
        with suppress(OSError):
            descriptor = os.open(location, os.O_RDONLY | os.O_NONBLOCK)
            try:
                return os.fstat(descriptor)
            finally:
                os.close(descriptor)
    return status


def _changed_lately(root: Path, stamps: Stamps) -> bool:
    now = time.time()
    with suppress(OSError):  # a file server's clock may be behind ours, and the lock shows it
        now = min(now, (root / LOCK_FILE).stat().st_ctime)
    return any(now - stamp.st_ctime < _LATELY_SECONDS for stamp in stamps.values())


def _sign_of_writing(before: Stamps, after: Stamps) -> str | None:
    for location in sorted({*before, *after}):
        if not _is_same(before.get(location), after.get(location)):
            return f"{location} has changed"
    return open_for_writing(after)


def _is_same(old: os.stat_result | None, new: os.stat_result | None) -> bool:
    if old is None or new is None or stat.S_ISREG(old.st_mode) != stat.S_ISREG(new.st_mode):
        return False
    if not stat.S_ISREG(old.st_mode):  # what happens in a folder shows in its files
        return True
    # Moving another name of a hard link moves this one's ctime.
    others = () if old.st_nlink > 1 else ("st_ctime_ns", "st_dev", "st_nlink")
    marks = attrgetter("st_ino", "st_size", "st_mtime_ns", *others)
    return marks(old) == marks(new)


def open_for_writing(stamps: Stamps) -> str | None:
    """Only of processes that this one may see."""
    files = {(s.st_dev, s.st_ino): at for at, s in stamps.items() if stat.S_ISREG(s.st_mode)}
    names = {os.path.basename(os.path.realpath(location)) for location in files.values()}
    for pid, path, link in files_being_written() if files else ():
        # The name comes first: `stat` would hang on any file of a dead mount.
        if os.path.basename(path) in names:
            with suppress(OSError):
                status = os.stat(link)
                if location := files.get((status.st_dev, status.st_ino)):
                    return f"process {pid} has {location} open for writing"
    return None
