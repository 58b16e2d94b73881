"""The stored parts of a save as one folder, so that the formats' own checks can judge it."""

import errno
import posixpath
from collections.abc import Iterator, Mapping
from typing import BinaryIO

from ckptflow.model.checkpoints import ChangeToken, FileEntry
from ckptflow.sources.base import Kind, Listing, Locations, Status
from ckptflow.stores.base import Store
from ckptflow.transfer.decompressing import StoredFiles
from ckptflow.transfer.objects import StoredObject
from ckptflow.values.ranges import open_range

ROOT = "/parts"


class Union:
    """A `FileSource`. `files` has each file with its object, by its path within the run."""

    def __init__(self, store: Store, files: Mapping[str, tuple[FileEntry, StoredObject]]) -> None:
        self._files = {f"{ROOT}/{path}": each for path, each in files.items()}
        self._stored = StoredFiles(store, {at: stored for at, (_, stored) in self._files.items()})
        self._folders: dict[str, dict[str, Kind]] = {}
        for location in self._files:
            kind: Kind = "file"
            while location != "/":
                location, name = posixpath.split(location)
                self._folders.setdefault(location, {})[name], kind = kind, "folder"

    def list(self, location: str) -> Listing:
        if self.stat(location).kind != "folder":
            raise NotADirectoryError(errno.ENOTDIR, "Not a directory", location)
        return [*self._folders[location].items()]

    def stat(self, location: str, *, follow: bool = False) -> Status:
        if location in self._folders:
            return Status("folder", 0, 0, (0, 0))
        file = self._file(location)[0]
        return Status("file", file.size or 0, file.mtime_ns, file.token)

    def open(self, location: str) -> BinaryIO:
        return open_range(self, location, 0, self._file(location)[0].size or 0)

    def read_range(self, location: str, start: int, size: int, chunk_size: int) -> Iterator[bytes]:
        self._file(location)
        yield from self._stored.read_range(location, start, size, chunk_size)

    def _file(self, location: str) -> tuple[FileEntry, StoredObject]:
        if location not in self._files:
            raise FileNotFoundError(errno.ENOENT, "No such file or directory", location)
        return self._files[location]

    def resolve(self, location: str) -> str:
        return posixpath.normpath(location)

    def match(self, pattern: str) -> Locations:
        return []

    def changed_before(self, one: ChangeToken, other: ChangeToken) -> bool:
        return False  # they come from different disks

    def identity(self, token: ChangeToken) -> int:
        return token[1]

    def changed_at(self, token: ChangeToken) -> None:
        return None

    def folder_id(self, location: str) -> None:
        return None
