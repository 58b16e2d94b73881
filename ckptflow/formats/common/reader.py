"""Access to one save's files in which every failure becomes a problem instead of an exception."""

import io
import posixpath
from collections.abc import Callable, Sequence
from typing import Any, BinaryIO, TypeVar

from ckptflow.formats.common.damage import (
    MAX_JSON_BYTES,
    DamageError,
    LimitError,
    corrupt,
    truncated,
)
from ckptflow.formats.common.decoding import LFS_CAUSE, escape_non_utf8, is_lfs_pointer, parse_json
from ckptflow.formats.common.folders import describe_os_error
from ckptflow.formats.common.names import group_by
from ckptflow.formats.common.roles import may_be_empty
from ckptflow.model.checkpoints import FINAL_MODEL, Checkpoint, Problem
from ckptflow.sources.base import FileSource, NotAFileError, status_at
from ckptflow.text import some

T = TypeVar("T")
_MAX_LFS_POINTER_BYTES = 1024
_OF_ANY_TRAINER = ("torch", "generic", "guessed", "custom")


class Reader:
    """Paths are within the checkpoint if it is a folder, and otherwise within the run."""

    def __init__(
        self,
        source: FileSource,
        root: str,
        save: Checkpoint,
        siblings: Sequence[Checkpoint],
        *,
        deep: bool,
    ) -> None:
        prefix = f"{save.name}/" if save.is_folder and save.name != FINAL_MODEL else ""
        self.deep = deep
        self.files = {file.path.removeprefix(prefix): file for file in save.files}
        self.opened: set[str] = set()
        self.filled: set[str] = set()  # files that were seen to be no empty model
        self.unchecked: set[str] = set()  # files whose format cannot show that they are whole
        self.foreign: set[str] = set()  # those among them whose suffix promised a known kind
        # A trainer's own folder holds what that trainer writes.
        self.has_known_files = save.is_folder and save.format not in _OF_ANY_TRAINER
        self.notes: list[Problem] = []
        self._base = posixpath.join(root, prefix)
        self._source = source
        self._siblings = siblings
        self._save = save
        self.reported: list[Problem] = []
        self._damaged: dict[str, tuple[str, str]] = {}  # a finding's kind, and the cause

    def read(
        self, path: str, check: Callable[[BinaryIO, int], T], *, is_data: bool = True
    ) -> T | None:
        """Run `check` on an open file and its size. None means that the file is of no use."""
        entry = self.files.get(path)
        if entry is None or path in self._damaged:
            return None
        self.opened.add(path)
        if entry.size == 0 and not may_be_empty(path):
            return None  # discovery has said so
        try:
            with self._open(path) as file:
                size = file.seek(0, io.SEEK_END)
                file.seek(0)
                if is_data and size < _MAX_LFS_POINTER_BYTES and is_lfs_pointer(file.read(size)):
                    raise DamageError("lfs_pointer", LFS_CAUSE)
                file.seek(0)
                return check(file, size)
        except DamageError as error:
            self._damaged[path] = error.kind, error.cause  # its frames may hold the file
        except MemoryError:
            self._damaged[path] = "unreadable", "there is too little memory to read it"
        except (FileNotFoundError, NotADirectoryError):
            self._damaged[path] = "missing_file", "vanished during the scan"
        except OSError as error:
            self._damaged[path] = "unreadable", describe_os_error(error)
        return None

    def _open(self, path: str) -> BinaryIO:
        try:
            return self._source.open(self._base + path)
        except NotAFileError:
            # A link is followed only to the very file that discovery took for it.
            target = self._source.resolve(self._base + path)
            status, identity = status_at(self._source, target), self._source.identity
            if status is None or identity(status.token) != identity(self.files[path].token):
                raise
            return self._source.open(target)

    def check_access(self, path: str) -> None:
        self.read(path, lambda file, size: None, is_data=False)

    def json_object(self, path: str) -> dict[str, Any] | None:
        def check(file: BinaryIO, size: int) -> dict[str, Any]:
            content = read_json(file, size)
            if not isinstance(content, dict):
                raise corrupt("the JSON is not an object")
            return content

        return self.read(path, check)

    def previous_step(self) -> int | None:
        """The step of the save before this one in its series, among those on disk."""
        series, step = self._save.series, self._save.step or 0
        steps = (save.step for save in self._siblings if save.series == series)
        return max((other for other in steps if other is not None and other < step), default=None)

    def is_reported(self, path: str) -> bool:
        """Whether discovery has named this file in a problem already."""
        return any(path in problem.message for problem in self._save.problems)

    def report(self, *problems: Problem) -> None:
        self.reported += problems

    def problems(self) -> list[Problem]:
        """All that was found, with files that failed for one cause named together."""
        by_cause = group_by(sorted(self._damaged), lambda path: self._damaged[path])
        damaged = [Problem(kind, f"{some(them)}: {why}") for (kind, why), them in by_cause.items()]
        return [Problem(kind, escape_non_utf8(text)) for kind, text in damaged + self.reported]


def read_json(file: BinaryIO, size: int) -> Any:
    if size > MAX_JSON_BYTES:
        raise LimitError("the JSON", MAX_JSON_BYTES)
    return parse_json(file.read(size))


def read_at(file: BinaryIO, offset: int, count: int, size: int) -> bytes:
    """Exactly `count` bytes. Both numbers come from the file, so they are checked first."""
    if offset >= 0 and count >= 0 and offset + count <= size:
        file.seek(offset)
        data = file.read(count)
        if len(data) == count:
            return data
    raise truncated(f"has {size:,} bytes, but its content runs to byte {offset + count:,}")
