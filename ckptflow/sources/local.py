"""Run folders on a mounted disk. A change token is a file's ctime and its inode."""

import errno
import glob
import os
import stat
from collections.abc import Iterator
from typing import BinaryIO

from ckptflow.model.saves import ChangeToken, FolderId
from ckptflow.sources import kernel
from ckptflow.sources.base import Kind, Listing, Locations, NotAFileError, Status

_KINDS: dict[int, Kind] = {stat.S_IFREG: "file", stat.S_IFDIR: "folder", stat.S_IFLNK: "link"}


def _kind_of(entry: os.DirEntry[str]) -> Kind:
    if entry.is_file(follow_symlinks=False):
        return "file"
    if entry.is_dir(follow_symlinks=False):
        return "folder"
    return "link" if entry.is_symlink() else "special"


def _open_at_once(path: str, flags: int) -> int:
    """A link or a pipe may have taken the file's place since it was examined."""
    return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK)


def _folder_id(descriptor: int) -> FolderId:
    # An inode is used again at once, and a birth time only ticks every few milliseconds.
    marks = kernel.birth_ns(descriptor), kernel.generation(descriptor)
    key = "-".join(f"{number or 0:x}" for number in (os.fstat(descriptor).st_ino, *marks))
    machine = (kernel.boot_id() or os.uname().nodename) if kernel.is_local(descriptor) else ""
    return FolderId(key, machine, any(marks), marks[0] / 1e9 if marks[0] else None)


def read_open_range(descriptor: int, start: int, size: int, chunk_size: int) -> Iterator[bytes]:
    """It closes the descriptor."""
    try:
        for offset in range(start, start + size, chunk_size):
            wanted, chunk = min(chunk_size, start + size - offset), b""
            while len(chunk) < wanted:
                if not (more := os.pread(descriptor, wanted - len(chunk), offset + len(chunk))):
                    yield from [chunk] if chunk else ()
                    return
                chunk += more
            yield chunk
    finally:
        os.close(descriptor)


class LocalSource:
    def list(self, location: str) -> Listing:
        with os.scandir(location) as entries:
            return [(entry.name, _kind_of(entry)) for entry in entries]

    def stat(self, location: str, *, follow: bool = False) -> Status:
        found = os.stat(location, follow_symlinks=follow)
        kind = _KINDS.get(stat.S_IFMT(found.st_mode), "special")
        return Status(kind, found.st_size, found.st_mtime_ns, (found.st_ctime_ns, found.st_ino))

    def open(self, location: str) -> BinaryIO:
        if not stat.S_ISREG(os.lstat(location).st_mode):
            raise NotAFileError(errno.EINVAL, "not a regular file", location)
        return open(location, "rb", opener=_open_at_once)

    def read_range(self, location: str, start: int, size: int, chunk_size: int) -> Iterator[bytes]:
        descriptor = os.open(location, os.O_RDONLY | os.O_NONBLOCK)
        yield from read_open_range(descriptor, start, size, chunk_size)

    def resolve(self, location: str) -> str:
        return os.path.realpath(location)

    def match(self, pattern: str) -> Locations:
        return sorted(glob.glob(pattern, recursive=True))

    def changed_before(self, one: ChangeToken, other: ChangeToken) -> bool:
        return one[0] < other[0]

    def identity(self, token: ChangeToken) -> int:
        return token[1]

    def changed_at(self, token: ChangeToken) -> float | None:
        return token[0] / 1e9 or None

    def folder_id(self, location: str) -> FolderId | None:
        try:
            descriptor = os.open(location, os.O_RDONLY | os.O_DIRECTORY)
            try:
                return _folder_id(descriptor)
            finally:
                os.close(descriptor)
        except (OSError, ValueError):
            return None
