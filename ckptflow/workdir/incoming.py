"""A file on a mounted disk as the target of a download."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from ckptflow.model.access import OPEN, PRIVATE, Access
from ckptflow.stores import disk, permissions
from ckptflow.transfer.objects import OpenTarget
from ckptflow.workdir.direct import DirectWriter, direct_writer
from ckptflow.workdir.names import RESTORING


@dataclass(frozen=True, slots=True)
class IncomingFile:
    path: Path
    access: Access = PRIVATE

    @property
    def folder(self) -> Path:
        return self.path.parent

    @contextmanager
    def open(self, size: int) -> Iterator[OpenTarget]:
        with disk.explained("write", self.path):
            descriptor = disk.create(self.path, 0, self.access, self._make_folder)
            try:
                file = _OpenFile(descriptor)
                if file.found_size > size:
                    os.ftruncate(descriptor, size)
                # A file that holds something is read too, which goes through the cache.
                new_size = 0 if file.found_size else size
                with direct_writer(self.path, descriptor, new_size) as file.direct:
                    yield file
            finally:
                os.close(descriptor)

    def _make_folder(self, folder: Path) -> None:
        is_everyones = folder.name == RESTORING
        permissions.make_folder(folder, OPEN if is_everyones else self.access.of_folders)

    def sync(self) -> None:
        with disk.explained("write", self.path), open(self.path, "r+b", 0) as file:
            disk.sync_file(file.fileno())

    def sync_folder(self) -> None:
        with disk.explained("write", self.folder):
            disk.sync_folder(self.folder)


class _OpenFile:
    def __init__(self, descriptor: int) -> None:
        self._descriptor, self._writing = descriptor, disk.WriteLock()
        self.found_size = os.fstat(descriptor).st_size
        self.direct: DirectWriter | None = None

    def read_range(self, start: int, size: int, chunk_size: int) -> Iterator[bytes]:
        return disk.read_range(self._descriptor, start, size, chunk_size)

    def write(self, chunk: bytes, offset: int) -> None:
        if self.direct:
            self.direct.write(chunk, offset)
            return
        with self._writing:
            disk.write_at(self._descriptor, chunk, offset)

    def release(self, start: int, size: int) -> None:
        disk.release_cache(self._descriptor, start, size)
