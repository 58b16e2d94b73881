"""A file on a mounted disk as the target of a download.

A large new one is written past the page cache, whose pages cost more than all else in a restore.
"""

import errno
import mmap
import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path

from ckptflow.model.access import OPEN, PRIVATE, Access
from ckptflow.sources.locations import LOCAL
from ckptflow.stores import disk, permissions
from ckptflow.stores.mounts import mount_of
from ckptflow.transfer.objects import Buffer, Extents, OpenTarget
from ckptflow.workdir.names import RESTORING

# Elsewhere each such write waits for a server, or is copied into a cache all the same.
_FILE_SYSTEMS = ("ext4", "xfs")
_SMALLEST_FILE = 8 << 20
_SMALLEST_WRITE = 256 << 10  # smaller ones are better gathered in the cache
_LARGEST_WRITE = 2 << 20
# Not the whole file, since a repeated restore reads all that a killed one has allocated.
_AHEAD = 256 << 20

_own = threading.local()


@dataclass(frozen=True, slots=True)
class IncomingFile:
    path: Path
    access: Access = PRIVATE
    moves_to: Path | None = None  # once it is whole

    @property
    def folder(self) -> Path:
        return self.path.parent

    @contextmanager
    def open(self, size: int) -> Iterator[OpenTarget]:
        with disk.explained("write", self.path), ExitStack() as stack:
            descriptor = disk.create(self.path, 0, self.access, self._make_folder)
            stack.callback(os.close, descriptor)
            file = _OpenFile(descriptor, size)
            if file.found_size > size:
                os.ftruncate(descriptor, size)
            # A file that holds something is read too, which goes through the cache.
            if size >= _SMALLEST_FILE and not file.found_size and _suits(self.folder):
                with suppress(OSError):  # the very same file, whatever has become of its name
                    file.direct = os.open(f"/proc/self/fd/{descriptor}", os.O_WRONLY | os.O_DIRECT)
                    stack.callback(os.close, file.direct)
            yield file

    def _make_folder(self, folder: Path) -> None:
        is_everyones = folder.name == RESTORING
        permissions.make_folder(folder, OPEN if is_everyones else self.access.of_folders)

    def read_back(self, extents: Extents) -> bytes:
        for path in filter(None, (self.path, self.moves_to)):
            with suppress(OSError):
                read = partial(LOCAL.read_range, str(path))
                return b"".join(part for at, size in extents for part in read(at, size, size))
        return b""

    def sync(self) -> None:
        with disk.explained("write", self.path), open(self.path, "r+b", 0) as file:
            disk.sync_file(file.fileno())

    def sync_folder(self) -> None:
        with disk.explained("write", self.folder):
            disk.sync_folder(self.folder)


class _OpenFile:
    """For several threads. What does not suit a direct write goes through the cache."""

    def __init__(self, cached: int, size: int) -> None:
        self._cached, self._size = cached, size
        self.found_size = os.fstat(cached).st_size
        self.direct: int | None = None  # a second descriptor
        self._allocated = self._under_way = 0
        self._turn, self._ended = disk.WriteLock(), threading.Condition()

    def read_range(self, start: int, size: int, chunk_size: int) -> Iterator[bytes]:
        return disk.read_range(self._cached, start, size, chunk_size)

    def release(self, start: int, size: int) -> None:
        disk.release_cache(self._cached, start, size)

    def write(self, chunk: Buffer, offset: int) -> None:
        rest, direct = memoryview(chunk), self.direct
        while direct is not None and len(rest) >= _SMALLEST_WRITE and not offset % mmap.PAGESIZE:
            size = min(_LARGEST_WRITE, len(rest) - len(rest) % mmap.PAGESIZE)
            written = self._write_directly(direct, rest[:size], offset)
            rest, offset, direct = rest[written:], offset + written, self.direct
        if rest:
            # Alone: the kernel keeps the two kinds of write in order only one after the other.
            with self._turn:
                with self._ended:
                    self._ended.wait_for(lambda: not self._under_way)
                disk.write_at(self._cached, rest, offset)

    def _write_directly(self, direct: int, data: memoryview, offset: int) -> int:
        from ckptflow.transfer.buffers import copy  # it needs numpy

        if not hasattr(_own, "buffer"):
            _own.buffer = _aligned_buffer()
        copy(data, _own.buffer)
        with self._turn:
            self._allocate(offset + len(data))
            with self._ended:
                self._under_way += 1
        try:
            return os.pwrite(direct, _own.buffer[: len(data)], offset)
        except OSError as error:
            if error.errno != errno.EINVAL:  # a disk whose blocks are larger than a page
                raise
            self.direct = None
            return 0
        finally:
            with self._ended:
                self._under_way -= 1
                self._ended.notify_all()

    def _allocate(self, end: int) -> None:
        """Writes into allocated space run side by side, and leave the file in one piece."""
        if end > self._allocated and self._allocated < self._size:
            start, self._allocated = self._allocated, min(self._size, end + _AHEAD)
            with suppress(OSError):  # if the disk is full, a write will say so
                os.posix_fallocate(self._cached, start, self._allocated - start)


def _aligned_buffer() -> memoryview:
    memory = mmap.mmap(-1, _LARGEST_WRITE, mmap.MAP_PRIVATE)
    with suppress(OSError, AttributeError):  # each write then pins one page, not hundreds
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(memory)


@lru_cache(16)
def _suits(folder: Path) -> bool:
    mount = mount_of(folder) if hasattr(os, "O_DIRECT") else None
    return mount is not None and mount.kind in _FILE_SYSTEMS
