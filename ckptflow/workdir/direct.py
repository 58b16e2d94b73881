"""Writes a large new file past the page cache, whose pages cost more than all else in a restore."""

import errno
import functools
import mmap
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ckptflow.stores import disk
from ckptflow.stores.mounts import mount_of

# Elsewhere each such write waits for a server, or is copied into a cache all the same.
_FILE_SYSTEMS = ("ext4", "xfs")
_SMALLEST_FILE = 8 << 20
_SMALLEST_WRITE = 256 << 10  # smaller ones are better gathered in the cache
_LARGEST_WRITE = 2 << 20
# Not the whole file, since a repeated restore reads all that a killed one has allocated.
_AHEAD = 256 << 20

_own = threading.local()


class DirectWriter:
    """For several threads. What does not suit a direct write goes through the cache."""

    def __init__(self, cached: int, direct: int, size: int) -> None:
        self._cached, self._direct, self._size = cached, direct, size
        self._allocated = 0
        self._is_refused = False
        self._turn = disk.WriteLock()
        self._ended = threading.Condition()
        self._under_way = 0

    def write(self, chunk: bytes, offset: int) -> None:
        rest = memoryview(chunk)
        while len(rest) >= _SMALLEST_WRITE and not (offset % mmap.PAGESIZE or self._is_refused):
            size = min(_LARGEST_WRITE, len(rest) - len(rest) % mmap.PAGESIZE)
            written = self._write_directly(rest[:size], offset)
            rest, offset = rest[written:], offset + written
        if rest:
            # Alone: the kernel keeps the two kinds of write in order only one after the other.
            with self._turn:
                with self._ended:
                    self._ended.wait_for(lambda: not self._under_way)
                disk.write_at(self._cached, rest, offset)

    def _write_directly(self, data: memoryview, offset: int) -> int:
        if not hasattr(_own, "buffer"):
            _own.buffer = _aligned_buffer()
        _own.buffer[: len(data)] = data
        with self._turn:
            self._allocate(offset + len(data))
            with self._ended:
                self._under_way += 1
        try:
            return os.pwrite(self._direct, _own.buffer[: len(data)], offset)
        except OSError as error:
            if error.errno != errno.EINVAL:  # a disk whose blocks are larger than a page
                raise
            self._is_refused = True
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


@contextmanager
def direct_writer(path: Path, descriptor: int, size: int) -> Iterator[DirectWriter | None]:
    """For the empty file that is open as `descriptor`. None where it would not pay or work."""
    direct = None
    if size >= _SMALLEST_FILE and hasattr(os, "O_DIRECT") and _suits(path.parent):
        with suppress(OSError):  # the very same file, whatever has become of its name
            direct = os.open(f"/proc/self/fd/{descriptor}", os.O_WRONLY | os.O_DIRECT)
    try:
        yield None if direct is None else DirectWriter(descriptor, direct, size)
    finally:
        if direct is not None:
            os.close(direct)


@functools.lru_cache(16)
def _suits(folder: Path) -> bool:
    mount = mount_of(folder)
    return mount is not None and mount.kind in _FILE_SYSTEMS
