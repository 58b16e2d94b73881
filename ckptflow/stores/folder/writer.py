"""An object in a folder is written under a hidden name and renamed when it is whole."""

import hashlib
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ckptflow.errors import DamagedObjectError
from ckptflow.model.access import OPEN, Access
from ckptflow.stores import disk, permissions
from ckptflow.stores.base import Part
from ckptflow.stores.folder import sharing
from ckptflow.stores.keys import checked_key

_UNFINISHED = re.compile(r"\.ckptflow-[0-9a-f]{16}-[0-9a-f]{16}\.tmp")


def is_unfinished(name: str) -> bool:
    return _UNFINISHED.fullmatch(name) is not None


def _unfinished_stem(name: str) -> str:
    """How the hidden names of a file start. Hashed, as its own may be as long as names get."""
    return f".ckptflow-{hashlib.blake2s(os.fsencode(name), digest_size=8).hexdigest()}"


class FolderWriter:
    etag: str | None = None

    def __init__(
        self, root: Path, path: Path, access: Access | None, guard: sharing.Guard, *, resume: bool
    ) -> None:
        self._root, self._path = root, path
        stem = _unfinished_stem(path.name)
        self._hidden = path.with_name(f"{stem}-{os.urandom(8).hex()}.tmp")
        self._size = 0
        self._ends: list[int] = []
        self._turn = disk.WriteLock()
        with disk.explained("write", path):
            if resume and (left := next(path.parent.glob(f"{stem}-*.tmp"), None)):
                with suppress(FileNotFoundError):  # another writer was quicker
                    left.rename(self._hidden)
                    self._size = self._hidden.stat().st_size
                    permissions.restrict(self._hidden, access or OPEN)
                    return
            sharing.create(root, self._hidden, access, guard)

    def write_chunks(self, chunks: Iterable[bytes]) -> None:
        with self._opened() as descriptor:
            offset = 0
            for chunk in chunks:
                disk.write_at(descriptor, chunk, offset)
                offset += len(chunk)

    def write(self, part: Part) -> None:
        with self._opened() as descriptor:
            offset = part.start
            for chunk in part.chunks():
                if offset >= self._size or os.pread(descriptor, len(chunk), offset) != chunk:
                    with self._turn:
                        disk.write_at(descriptor, chunk, offset)
                offset += len(chunk)
            if part.size > part.chunk_size:
                disk.release_cache(descriptor, part.start, part.size)
        self._ends.append(offset)

    def copy(self, part: Part, source: str) -> None:
        """Never a hard link: damage to one version would be damage to both."""
        with self._opened() as descriptor, open(self._root / checked_key(source), "rb", 0) as twin:
            offset, end = part.start, part.start + part.size
            # Where it works, this shares extents or copies on the file server.
            with suppress(AttributeError, OSError):
                while done := os.copy_file_range(
                    twin.fileno(), descriptor, end - offset, offset, offset
                ):
                    offset += done
            for chunk in disk.read_range(twin.fileno(), offset, end - offset, part.chunk_size):
                disk.write_at(descriptor, chunk, offset)
                offset += len(chunk)
        self._ends.append(end)

    def commit(self) -> bool:
        with self._opened() as descriptor:
            if self._size:  # what was left may be longer than the file is now
                os.ftruncate(descriptor, max(self._ends))
            disk.sync_file(descriptor)
            sharing.keep_owner(self._root, self._hidden, self._path)
            self._hidden.replace(self._path)
        return False

    def abort(self) -> None:
        with suppress(OSError):
            self._hidden.unlink()

    @contextmanager
    def _opened(self) -> Iterator[int]:
        with disk.explained("write", self._path):
            try:
                descriptor = os.open(self._hidden, os.O_RDWR)
                try:
                    disk.bypass_cache(descriptor)
                    yield descriptor
                finally:
                    os.close(descriptor)
            except FileNotFoundError:
                if self._hidden.exists():
                    raise
                # As S3 answers for an aborted upload, so that the file is sent again.
                message = f"Cannot write {self._path}: another process cleared it away. Run again."
                raise DamagedObjectError(message, "missing_file") from None
