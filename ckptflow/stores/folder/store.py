"""A store in a folder, local or mounted."""

import errno
import os
import stat
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from ckptflow.errors import DamagedObjectError
from ckptflow.model.access import Access
from ckptflow.stores import damage, disk
from ckptflow.stores.base import Head, Lock
from ckptflow.stores.folder import sharing
from ckptflow.stores.folder.permissions import FolderPermissions
from ckptflow.stores.folder.top import Top
from ckptflow.stores.folder.traits import FolderTraits
from ckptflow.stores.folder.writer import FolderWriter, is_unfinished
from ckptflow.stores.keys import checked_key, checked_prefix, lock_key
from ckptflow.stores.locks import file_lock
from ckptflow.stores.spilling import chunks_of


class FolderStore:
    def __init__(self, root: Path, trust_mount: bool = False, top: Top | None = None) -> None:
        """Without a `top` that has to be there, a write makes all the folders that it needs."""
        self._root, self.top = root, top
        self.traits = FolderTraits(root, trust_mount)
        self.permissions = FolderPermissions(root, self._require_top)
        self.before_write: Callable[[], None] = lambda: None

    def uri(self, key: str = "") -> str:
        return os.path.join(self._root, key).rstrip("/") or "/"

    def get(self, key: str) -> bytes | None:
        path = self._path(key)
        with disk.explained("read", path), suppress(FileNotFoundError, IsADirectoryError):
            return path.read_bytes()
        return None

    def put(self, key: str, data: bytes | BinaryIO, access: Access | None = None) -> None:
        writer = self.writer(key, 1, access=access)
        try:
            writer.write_chunks([data] if isinstance(data, bytes) else chunks_of(data))
            writer.commit()
        except BaseException:
            writer.abort()
            raise
        self.flush([key])

    def list(self, prefix: str, *, glance: bool = False) -> dict[str, int]:
        sizes = {}
        with disk.explained("list", self.uri(prefix)):
            for key, entry in self._walk(checked_prefix(prefix)):
                if not is_unfinished(entry.name):
                    with suppress(FileNotFoundError):
                        sizes[key] = entry.stat().st_size
        return dict(sorted(sizes.items()))

    def delete(self, keys: Iterable[str]) -> None:
        paths = [self._path(key) for key in keys]
        for path in paths:
            self.before_write()
            with disk.explained("delete", path):
                path.unlink(missing_ok=True)
        for folder in {path.parent for path in paths}:
            with suppress(OSError):  # rmdir refuses a folder that holds anything, however new
                while folder != self._root:
                    with suppress(FileNotFoundError):
                        folder.rmdir()
                    folder = folder.parent
            # A manifest must not come back after a power cut when its data has gone.
            self._sync(folder)

    def age(self, key: str) -> float:
        path = self._path(key)
        with disk.explained("read", path), suppress(FileNotFoundError):
            return disk.time_in(self._root) - path.stat().st_mtime
        return 0

    @contextmanager
    def lock(self, name: str, timeout: float) -> Iterator[Lock]:
        def make(folder: Path) -> None:
            self._require_top()
            os.mkdir(folder)
            sharing.set_owner(folder, sharing.owner_of(folder.parent))

        self._require_top()
        self.before_write()
        with file_lock(self._path(lock_key(name)), timeout, make) as lock:
            if self.top and self.top.path == self._root:
                self.top.is_in_use = True
            sharing.share(self._root, lock.path)
            sharing.set_owner(lock.path, sharing.owner_of(lock.path.parent))
            self.traits.lacks_locks |= not lock.exclusive
            lock.exclusive = self.traits.doubt() is None
            yield lock

    def abort_uploads(self, prefix: str, known: Iterable[str] = ()) -> None:
        with disk.explained("list", self.uri(prefix)):
            left = [key for key, e in self._walk(checked_prefix(prefix)) if is_unfinished(e.name)]
        self.delete(left)

    def reach(self) -> None:
        if self.top:
            self.top.is_there()
        with disk.explained("reach", self._root), suppress(FileNotFoundError):
            os.stat(f"{self._root}/.")

    def head(self, key: str) -> Head | None:
        path = self._path(key)
        with disk.explained("read", path), suppress(FileNotFoundError, NotADirectoryError):
            status = path.stat()
            if stat.S_ISREG(status.st_mode):
                return Head(status.st_size)
        return None

    def read(
        self, key: str, start: int, size: int, chunk_size: int, *, uncached: bool = False
    ) -> Generator[bytes]:
        path = self._path(key)
        with disk.explained("read", path):
            try:
                with open(path, "rb", 0) as file:
                    if uncached:
                        disk.bypass_cache(file.fileno())
                        disk.release_cache(file.fileno(), start, size)
                    for chunk in disk.read_range(file.fileno(), start, size, chunk_size):
                        size -= len(chunk)
                        yield chunk
            except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
                raise damage.missing(str(path)) from None
            except OSError as error:
                if error.errno != errno.EIO:
                    raise
                raise DamagedObjectError(f"The disk cannot read {path}. {damage.REMEDY}") from error
        if size:
            raise damage.truncated(str(path))

    def writer(
        self,
        key: str,
        parts: int,
        *,
        storage_class: str | None = None,
        resume: bool = False,
        access: Access | None = None,
    ) -> FolderWriter:
        self.before_write()
        return FolderWriter(
            self._root, self._path(key), access, self._require_top, resume=resume and parts > 1
        )

    def flush(self, keys: Iterable[str]) -> None:
        for folder in {self._path(key).parent for key in keys}:
            self._sync(folder)

    def thaw(self, key: str) -> int | None:
        return None

    def _path(self, key: str) -> Path:
        return self._root / checked_key(key)

    def _require_top(self) -> None:
        if self.top:
            self.top.require()

    def _sync(self, folder: Path) -> None:
        with disk.explained("write", folder), suppress(FileNotFoundError):
            disk.sync_folder(folder)

    def _walk(self, prefix: str) -> Iterator[tuple[str, os.DirEntry[str]]]:
        pending = [prefix]
        while pending:
            folder = pending.pop()
            with suppress(FileNotFoundError), os.scandir(f"{self._root}/{folder}") as entries:
                for entry in entries:
                    if entry.is_dir(follow_symlinks=False):
                        # Another user's run must not fail a listing of all runs.
                        if entry.name[0] != "_" or prefix != "runs/" or os.access(entry, os.R_OK):
                            pending.append(f"{folder}{entry.name}/")
                    elif entry.is_file():
                        yield folder + entry.name, entry
