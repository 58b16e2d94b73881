"""What a format module provides, and what it is given to work with."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from enum import IntEnum
from typing import NamedTuple

from ckptflow.formats.damage import DamageError, enumerate_names
from ckptflow.formats.folders import Folder
from ckptflow.formats.reader import Reader
from ckptflow.formats.roles import may_be_empty
from ckptflow.formats.text import LFS_CAUSE, base_name, decode, is_lfs_pointer
from ckptflow.model.saves import FileEntry, Pointer, Problem, Role, RunProblem, Save

MAX_POINTER_BYTES = 4096


class Evidence(IntEnum):
    """How strongly a folder's content says that it is one save of the folder above it."""

    NONE = 0
    WEIGHTS = 1  # only under a name such as `step-100` or `best`
    TRAINING_STATE = 2  # under any name with a number; without one it is a run of its own
    CERTAIN = 3  # under any name


class Layout(NamedTuple):
    """The names in a folder checkpoint. Saves of one run mostly share one, and its verdict."""

    series: str
    paths: tuple[str, ...]  # within the checkpoint, sorted
    listed: bool  # a listing names only some files, so only holes in a numbering count


class Verdict(NamedTuple):
    """What a layout proves without any file being opened."""

    problems: Sequence[Problem] = ()
    resumable: bool | None = None
    world_size: int | None = None
    written_last: str | None = None  # within the checkpoint


class Site:
    """A folder that is being read as a run. Each format takes its files from what is left."""

    def __init__(self, folder: Folder, wanted: str | None = None) -> None:
        self.folder = folder
        self.wanted = wanted  # the file that the user named: its name need not convince
        # macOS leaves a `._name` twin beside each file that it copies to another file system.
        self.free_files = {name for name in folder.files if not name.startswith("._")}
        self.free_folders = dict(folder.subfolders)
        self.links = list(folder.links)
        self.saves: list[Save] = []
        self.pointers: list[Pointer] = []
        self.state_files: list[FileEntry] = []
        self.problems: list[RunProblem] = []

    def add(self, save: Save, roles: Mapping[str, Role]) -> None:
        """Add a save that is made of these files of the folder, unless all have vanished."""
        self.free_files.difference_update(roles)
        entries = (self.folder.entry(name, role) for name, role in roles.items())
        files = [entry for entry in entries if entry]
        if files:
            self.saves.append(with_files(save, [*save.files, *files], self.folder.listed))

    def take_state_file(self, name: str) -> None:
        self.free_files.discard(name)
        if not self.folder.listed and (entry := self.folder.entry(name, "state")):
            self.state_files.append(entry)

    def refuse_state_file(self, name: str, cause: str) -> None:
        self.problems.append(RunProblem(name, "bad_state_file", f"{name}: {cause}"))

    def take_pointer_file(self, name: str) -> str | None:
        """The checkpoint's name or number in a one-line file, if there is one and it is sound."""
        if name not in self.free_files or self.folder.listed:
            return None
        self.take_state_file(name)
        try:
            return parse_pointer(self.folder.read(name, MAX_POINTER_BYTES))
        except DamageError as error:
            self.refuse_state_file(name, error.cause)
            return None


class Format(NamedTuple):
    """A format whose saves are folders has `recognise` and `judge`; one of files has `claim`."""

    name: str
    inspect: Callable[[Reader, Save], Save]
    recognise: Callable[[Folder], Evidence] | None = None
    judge: Callable[[Layout], Verdict] | None = None
    claim: Callable[[Site], None] | None = None  # also takes the run's state and pointer files
    nests: bool = False  # may lie inside another format's folder, and is checked there too


def parse_pointer(data: bytes) -> str:
    if is_lfs_pointer(data):
        raise DamageError("lfs_pointer", LFS_CAUSE)
    text = decode(data).strip()
    if not text:
        raise DamageError("truncated", "line 1: the file is empty; it should name a checkpoint")
    if not text.isprintable() or base_name(text) in ("", ".", ".."):
        raise DamageError("corrupt", f"line 1: {text[:40]!r} is not the name of a checkpoint")
    return base_name(text)


def with_files(save: Save, files: Iterable[FileEntry], listed: bool) -> Save:
    ordered = tuple(sorted(files))
    problems = (*save.problems, *size_problems(ordered))
    return save._replace(files=ordered, problems=problems, listed=listed)


def size_problems(files: Sequence[FileEntry]) -> list[Problem]:
    sizeless = [file for file in files if file.size == 0]
    if not sizeless:
        return []
    denied = [file.path for file in sizeless if not any(file.token) and not file.mtime_ns]
    empty = [
        file.path
        for file in sizeless
        if file.role != "other" and not may_be_empty(file.path) and file.path not in denied
    ]
    problems = []
    if denied:
        cause = "cannot be examined; grant access to the folder"
        problems.append(Problem("unreadable", f"{enumerate_names(denied)}: {cause}"))
    if empty:
        problems.append(Problem("truncated", f"{enumerate_names(empty)}: empty (0 bytes)"))
    return problems
