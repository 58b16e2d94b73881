"""Run folders on a mounted disk. A change token is a file's ctime and its inode."""

import errno
import glob
import os
import stat
from collections.abc import Callable, Iterator
from typing import BinaryIO

from ckptflow import pulse
from ckptflow.model.access import PRIVATE, Access
from ckptflow.model.checkpoints import ChangeToken, FolderId
from ckptflow.sources import kernel
from ckptflow.sources.base import FileSource, Kind, Listing, Locations, NotAFileError, Status
from ckptflow.stores import disk, permissions

_KINDS: dict[int, Kind] = {stat.S_IFREG: "file", stat.S_IFDIR: "folder", stat.S_IFLNK: "link"}
_READ_AT_ONCE = 1 << 20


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


def _read_and_close(descriptor: int, start: int, size: int) -> bytes:
    try:
        return b"".join(disk.read_range(descriptor, start, size, size))
    finally:
        os.close(descriptor)


class LocalSource(FileSource):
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
        """The file is never open while the caller has a chunk, which it may take long to send.

        If the trainer deleted it then, its space would stay taken, and NFS would leave a stand-in
        on which the deletion of its folder fails.
        """
        step, end = chunk_size * max(1, _READ_AT_ONCE // chunk_size), start + size
        for offset in range(start, end, step):
            wanted = min(step, end - offset)
            data = _read_and_close(self._descriptor(location), offset, wanted)
            pulse.beat()
            yield from (data[at : at + chunk_size] for at in range(0, len(data), chunk_size))
            if len(data) < wanted:
                return

    def _descriptor(self, location: str) -> int:
        return os.open(location, os.O_RDONLY | os.O_NONBLOCK)

    def resolve(self, location: str) -> str:
        return os.path.realpath(location)

    def match(self, pattern: str) -> Locations:
        return sorted(glob.glob(pattern, recursive=True))

    def identity(self, token: ChangeToken) -> int:
        return token[1]

    def access_reader(self, root: str) -> Callable[[str], Access]:
        return permissions.access_reader(root)

    def folder_id(self, location: str) -> FolderId | None:
        try:
            descriptor = os.open(location, os.O_RDONLY | os.O_DIRECTORY)
            try:
                return _folder_id(descriptor)
            finally:
                os.close(descriptor)
        except (OSError, ValueError):
            return None


def access_at(source: FileSource, root: str, gone: Access = PRIVATE) -> Callable[[str], Access]:
    """For one look at the run in this folder: tells who can read a location."""
    if not isinstance(source, LocalSource):  # nothing tells which users hold a bucket's keys
        return lambda location: PRIVATE
    read = source.access_reader(root)

    def access_of(location: str) -> Access:
        try:
            return read(location)
        except OSError:
            return gone

    return access_of
