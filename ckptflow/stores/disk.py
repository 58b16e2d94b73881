"""Writing files so that they survive a power cut, and saying why it failed."""

import errno
import fcntl
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ckptflow.errors import AccessDeniedError, StoreError, TransientStoreError
from ckptflow.model.access import Access
from ckptflow.stores import permissions

_PASSING = (errno.ESTALE, errno.ETIMEDOUT, errno.ENOTCONN, errno.EHOSTDOWN)

# The kernel takes one write to a file at a time, and lets the other writers spin. Here they sleep.
WriteLock = threading.Lock


class DiskFullError(StoreError):
    """No space or no quota is left."""


@contextmanager
def explained(action: str, path: str | Path) -> Iterator[None]:
    """Turn an `OSError` into a `StoreError` that gives the remedy."""
    try:
        yield
    except OSError as error:
        failure = f"Cannot {action} {path}: {error.strerror or error}."
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise DiskFullError(f"{failure} The disk is full: free space and run again.") from error
        if error.errno in (errno.EACCES, errno.EPERM, errno.EROFS):
            raise AccessDeniedError(f"{failure} Check the permissions and the mount.") from error
        if error.errno in (errno.ENOTDIR, errno.EEXIST):
            raise StoreError(f"{failure} A file is where a folder must be: move it.") from error
        kind = TransientStoreError if error.errno in _PASSING else StoreError
        raise kind(f"{failure} Check the path and its file system.") from error


def create(path: Path, flags: int, access: Access, make: Callable[[Path], None] = os.mkdir) -> int:
    """Open a file to read and write, making it and its folders if need be."""
    flags |= os.O_RDWR | os.O_NOFOLLOW
    for _ in range(50):
        # A deletion that empties a folder removes it, and can do so at any point in between.
        with suppress(FileNotFoundError):
            return permissions.create(path, flags, access)
        with suppress(FileNotFoundError, FileExistsError):
            make_folder(path.parent, make)
    return permissions.create(path, flags, access)


def make_folder(folder: Path, make: Callable[[Path], None]) -> None:
    if not os.path.lexists(folder.parent):
        make_folder(folder.parent, make)
    make(folder)
    with suppress(PermissionError):  # a parent that can be written but not read
        sync_folder(folder.parent)


def write_at(descriptor: int, data: bytes | memoryview, offset: int) -> None:
    rest = memoryview(data)
    while rest:
        written = os.pwrite(descriptor, rest, offset)
        rest, offset = rest[written:], offset + written


def read_range(descriptor: int, start: int, size: int, chunk_size: int) -> Iterator[bytes]:
    """Ends early if the file does."""
    end = start + size
    while start < end and (chunk := os.pread(descriptor, min(chunk_size, end - start), start)):
        start += len(chunk)
        yield chunk


def release_cache(descriptor: int, start: int, size: int) -> None:
    """Drop a range's clean pages and start writing its dirty ones, so fsync finds little to do."""
    if hasattr(os, "posix_fadvise"):
        with suppress(OSError):
            os.posix_fadvise(descriptor, start, size, os.POSIX_FADV_DONTNEED)


def bypass_cache(descriptor: int) -> None:
    """macOS cannot drop a file's pages, so they must stay out of its cache from the first write."""
    if command := getattr(fcntl, "F_NOCACHE", None):
        with suppress(OSError):
            fcntl.fcntl(descriptor, command, 1)


def sync_file(descriptor: int) -> None:
    """On macOS, fsync leaves the bytes in the drive's own cache."""
    if command := getattr(fcntl, "F_FULLFSYNC", None):
        try:
            fcntl.fcntl(descriptor, command)
            return
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOTTY):  # as on SMB
                raise
    os.fsync(descriptor)


def time_in(folder: Path) -> float:
    """The time by the clock that stamps a folder's files, which may be a file server's."""
    import tempfile

    with suppress(OSError), tempfile.TemporaryFile(dir=folder) as probe:
        return os.fstat(probe.fileno()).st_mtime
    return time.time()


def sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        sync_file(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some network file systems cannot
            raise
    finally:
        os.close(descriptor)
