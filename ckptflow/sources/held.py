"""Keeps a save's files open, so that its upload outlives the trainer's rotation."""

import os
import resource
import threading
from collections.abc import Iterator, Mapping
from contextlib import suppress

from ckptflow.model.saves import FileEntry
from ckptflow.sources import kernel
from ckptflow.sources.base import Status
from ckptflow.sources.local import LocalSource, read_open_range

_SPARE_DESCRIPTORS = 256  # for connections, locks and files that are not held


class HeldFiles(LocalSource):
    """They are opened together when the first is asked for, and their space is held until `close`.

    Not on a shared file system: NFS leaves a stand-in for an open file, on which the trainer's
    deletion of the folder would fail.
    """

    def __init__(self, files: Mapping[str, FileEntry]) -> None:
        self._files = files  # by location
        self._held: dict[str, int] | None = None
        self._mutex = threading.Lock()

    def close(self) -> None:
        with self._mutex:
            held, self._held = self._held or {}, {}
            for descriptor in held.values():
                os.close(descriptor)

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
        return Status("file", held.st_size, held.st_mtime_ns, self._files[location].token)

    def read_range(self, location: str, start: int, size: int, chunk_size: int) -> Iterator[bytes]:
        if (descriptor := self._borrow(location)) is None:
            yield from super().read_range(location, start, size, chunk_size)
        else:
            yield from read_open_range(descriptor, start, size, chunk_size)

    def _borrow(self, location: str) -> int | None:
        """A descriptor of its own, which `close` cannot pull from under a thread."""
        with self._mutex:
            if self._held is None:
                self._held = dict(self._open_all())
            return os.dup(self._held[location]) if location in self._held else None

    def _open_all(self) -> Iterator[tuple[str, int]]:
        highest = resource.getrlimit(resource.RLIMIT_NOFILE)[0] - _SPARE_DESCRIPTORS
        for location, seen in self._files.items():
            try:
                descriptor = os.open(location, os.O_RDONLY | os.O_NONBLOCK)
            except OSError:
                return
            found = os.fstat(descriptor)
            is_as_seen = (found.st_ctime_ns, found.st_ino) == seen.token
            if not (is_as_seen and descriptor < highest and kernel.is_local(descriptor)):
                os.close(descriptor)
                return
            yield location, descriptor
