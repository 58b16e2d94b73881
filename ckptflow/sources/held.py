"""Keeps a save's files open, or copies of them, so that its upload outlives the trainer's next."""

import errno
import os
import resource
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import BinaryIO

from ckptflow.model.checkpoints import Checkpoint, FileEntry
from ckptflow.sources import kernel
from ckptflow.sources.base import FileSource, Status, status_at
from ckptflow.sources.local import LocalSource
from ckptflow.stores.disk import write_at

_SPARE_DESCRIPTORS = 256  # for connections, locks and files that are not held
_GUARD_SECONDS = 0.02
_CHUNK_SIZE = 1 << 20
_MARGIN = 1.25  # saves grow, and logs share their disk
_FASTEST_WRITING = 1e9  # bytes a second
_SHORTEST_PAUSE = 0.1  # seconds
_SHARE_OF_MEMORY = 0.25


def reserve_for(saves: Iterable[Checkpoint]) -> int:
    """The bytes that the next save may need: ranks and names such as last.ckpt each take theirs."""
    largest: dict[str, int] = {}
    for save in saves:
        size = sum(file.size or 0 for file in save.files)
        largest[save.series] = max(largest.get(save.series, 0), size)
    return int(_MARGIN * sum(largest.values()))


def _free_on(descriptor: int) -> int:
    found = os.fstatvfs(descriptor)
    return found.f_bavail * found.f_frsize


class _Gauge:
    """Follows one disk's free space.

    A save that began with the reserve free will fit, and the rotation after it brings the reserve
    back. So a `patient` gauge lets the space dip for as long as a save seems to be under way.
    """

    def __init__(self, reserve: int, *, patient: bool) -> None:
        self._reserve = reserve
        self._patience = _SHORTEST_PAUSE + reserve / _FASTEST_WRITING if patient else 0
        self._lowest, self._until = 0, 0.0

    def is_short(self, free: int) -> bool:
        now = time.monotonic()
        if free >= self._reserve or free < self._lowest - self._reserve / 100:
            self._lowest, self._until = free, now + self._patience
        return free < self._reserve and (now >= self._until or free < self._reserve / 10)


class _Kept(LocalSource):
    """The space is held until `close`, or until its disk has less than `reserve` bytes free.

    From then on the files are read by their names, as are those that could not be kept.
    """

    def __init__(self, files: Mapping[str, FileEntry], reserve: int, *, patient: bool) -> None:
        self.files = files  # by location
        self._reserve, self._patient = reserve, patient
        self._kept: dict[str, int] = {}
        self._disks: dict[int, tuple[int, _Gauge]] = {}  # by device, with a descriptor on it
        self._mutex = threading.RLock()
        self._closed = threading.Event()

    def close(self) -> None:
        with self._mutex:
            self._closed.set()
            self._disks.clear()
            while self._kept:
                os.close(self._kept.popitem()[1])

    def _keep(self, location: str, descriptor: int) -> bool:
        """It takes the descriptor over, also if it refuses it."""
        highest = resource.getrlimit(resource.RLIMIT_NOFILE)[0] - _SPARE_DESCRIPTORS
        with self._mutex:
            if self._closed.is_set() or descriptor >= highest:
                os.close(descriptor)
                return False
            if not self._kept:  # a thread of its own, since the transfer may be stuck
                threading.Thread(target=self._guard, daemon=True).start()
            self._kept[location] = descriptor
            if (device := os.fstat(descriptor).st_dev) not in self._disks:
                self._disks[device] = descriptor, _Gauge(self._reserve, patient=self._patient)
                self._close_if_short()
            return not self._closed.is_set()

    def _guard(self) -> None:
        while not self._closed.wait(_GUARD_SECONDS):
            self._close_if_short()

    def _close_if_short(self) -> None:
        with self._mutex:
            if any(gauge.is_short(_free_on(each)) for each, gauge in self._disks.values()):
                self.close()

    def _borrow(self, location: str) -> int | None:
        """A descriptor of its own, which `close` cannot pull from under a thread."""
        with self._mutex:
            return os.dup(self._kept[location]) if location in self._kept else None

    def read_range(self, location: str, start: int, size: int, chunk_size: int) -> Iterator[bytes]:
        """A slow upload learns at once that it is in vain, not at the end of its block."""
        for chunk in super().read_range(location, start, size, chunk_size):
            seen = self.files.get(location)
            if seen and not _is_as_seen(self.stat(location, follow=True), seen):
                raise OSError(errno.ESTALE, "it has changed", location)
            yield chunk

    def _descriptor(self, location: str) -> int:
        descriptor = self._borrow(location)
        return super()._descriptor(location) if descriptor is None else descriptor


class HeldFiles(_Kept):
    """The files themselves, opened together when the first is asked for.

    Not on a shared file system: NFS leaves a stand-in for an open file, on which the trainer's
    deletion of the folder would fail.
    """

    _has_opened = False

    def stat(self, location: str, *, follow: bool = False) -> Status:
        """Leaving its folder changes a file's ctime, but is no change to the file."""
        if (descriptor := self._borrow(location)) is None:
            return super().stat(location, follow=follow)
        try:
            held = os.fstat(descriptor)
        finally:
            os.close(descriptor)
        with suppress(OSError):
            if os.path.samestat(held, os.stat(location)):
                return Status(
                    "file", held.st_size, held.st_mtime_ns, (held.st_ctime_ns, held.st_ino)
                )
        return Status("file", held.st_size, held.st_mtime_ns, self.files[location].token)

    def _borrow(self, location: str) -> int | None:
        with self._mutex:
            if not self._has_opened:
                self._has_opened = True
                with suppress(OSError):
                    self._open_all()
            return super()._borrow(location)

    def _open_all(self) -> None:
        for location, seen in self.files.items():
            descriptor = os.open(location, os.O_RDONLY | os.O_NONBLOCK)
            found = os.fstat(descriptor)
            if (found.st_ctime_ns, found.st_ino) != seen.token or not kernel.is_local(descriptor):
                os.close(descriptor)
                return
            if not self._keep(location, descriptor):
                return


class CopiedFiles(_Kept):
    """Copies that have no name, so that no trainer sees them and they end with this process."""

    def fill(self, root: str, progress: Callable[[int], None]) -> bool:
        """Whether there was room: on the disk of the folder `root`, or in TMPDIR."""
        places = _nameless_in(root), _temporary
        room, create = max(((_room_of(each), each) for each in places), key=lambda pair: pair[0])
        if room - sum(file.size or 0 for file in self.files.values()) < self._reserve:
            return False
        try:
            for location, seen in self.files.items():
                if not self._keep(location, create()):
                    return False
                offset = 0
                for chunk in _chunks_of(location, seen):
                    if (descriptor := self._borrow(location)) is None:
                        return False
                    try:
                        write_at(descriptor, chunk, offset)
                    finally:
                        os.close(descriptor)
                    offset += len(chunk)
                    progress(len(chunk))
        except OSError:
            return False
        return True

    def is_true(self) -> bool:
        """After `fill`: whether the files stayed as seen, so that no copy is torn."""
        return all(_is_still(location, seen) for location, seen in self.files.items())

    def stat(self, location: str, *, follow: bool = False) -> Status:
        if location not in self._kept:
            return super().stat(location, follow=follow)
        seen = self.files[location]
        return Status("file", seen.size or 0, seen.mtime_ns, seen.token)

    def open(self, location: str) -> BinaryIO:
        """One at a time for each file, since they would share a position."""
        if (descriptor := self._borrow(location)) is None:
            return super().open(location)
        os.lseek(descriptor, 0, os.SEEK_SET)
        return os.fdopen(descriptor, "rb")


def is_copied(source: FileSource | None, files: Iterable[FileEntry]) -> bool:
    return isinstance(source, CopiedFiles) and set(files) <= set(source.files.values())


def _is_as_seen(status: Status | None, seen: FileEntry) -> bool:
    return status == ("file", seen.size, seen.mtime_ns, seen.token)


def _is_still(location: str, seen: FileEntry) -> bool:
    source = LocalSource()
    with suppress(OSError):  # NFS answers `stat` from its cache, unless the file was just opened
        list(source.read_range(location, 0, 1, 1))
    return _is_as_seen(status_at(source, location, follow=True), seen)


def _chunks_of(location: str, seen: FileEntry) -> Iterator[bytes]:
    """They end early if it changes or goes."""
    source = LocalSource()
    with suppress(FileNotFoundError, NotADirectoryError):
        for chunk in source.read_range(location, 0, seen.size or 0, _CHUNK_SIZE):
            if not _is_as_seen(status_at(source, location, follow=True), seen):
                return
            yield chunk


def _nameless_in(folder: str) -> Callable[[], int]:
    """It never has a name, which would change the folder's mtime. Elsewhere than Linux it fails."""
    return lambda: os.open(folder, os.O_RDWR | os.O_EXCL | getattr(os, "O_TMPFILE", 0), 0o600)


def _temporary() -> int:
    with tempfile.TemporaryFile(dir=os.environ.get("TMPDIR") or "/tmp") as file:
        return os.dup(file.fileno())


def _room_of(create: Callable[[], int]) -> int:
    """A disk in memory offers more than it can have without the job being killed."""
    with suppress(OSError), os.fdopen(create(), "rb", 0) as probe:
        free = _free_on(descriptor := probe.fileno())
        if kernel.is_in_memory(descriptor):
            return min(free, int(_SHARE_OF_MEMORY * (kernel.spare_memory() or 0)))
        return free if kernel.is_local(descriptor) else 0
    return 0
