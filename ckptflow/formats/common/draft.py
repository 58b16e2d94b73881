"""A run in the making: the formats claim a folder's files for it, one format after another."""

from collections.abc import Mapping, Sequence

from ckptflow.formats.common.damage import DamageError
from ckptflow.formats.common.decoding import LFS_CAUSE, base_name, is_lfs_pointer
from ckptflow.formats.common.folders import Folder
from ckptflow.formats.common.roles import may_be_empty
from ckptflow.model.checkpoints import (
    NO_TOKEN,
    Checkpoint,
    FileEntry,
    Pointer,
    Problem,
    Role,
    RunProblem,
)
from ckptflow.text import decode_text, some

MAX_POINTER_BYTES = 4096


class RunDraft:
    """A folder that is being read as a run. Each format takes its files from what is left."""

    def __init__(self, folder: Folder, named_file: str | None = None) -> None:
        self.folder = folder
        self.named_file = named_file  # the file that the user named: its name need not convince
        # macOS leaves a `._name` twin beside each file that it copies to another file system.
        self.unclaimed_files = {name for name in folder.files if not name.startswith("._")}
        self.unclaimed_folders = dict(folder.subfolders)
        self.copies: dict[str, Folder] = {}  # named like somebody's copy of a save; no runs
        self.links = list(folder.links)
        self.followed = dict(folder.followed)  # links that may be saves -> target
        self.checkpoints: list[Checkpoint] = []
        self.pointers: list[Pointer] = []
        self.state_files: list[FileEntry] = []
        self.problems: list[RunProblem] = []
        self.notes: list[str] = []  # on readings of its sub-folders that could have gone otherwise

    def add(self, save: Checkpoint, roles: Mapping[str, Role]) -> None:
        """Add a save that is made of these files of the folder, unless all have vanished."""
        self.unclaimed_files.difference_update(roles)
        found = [file for name, role in roles.items() if (file := self.folder.entry(name, role))]
        if found:
            files = tuple(sorted([*save.files, *found]))
            save = save._replace(files=files, problems=(*save.problems, *size_problems(files)))
            self.checkpoints.append(save._replace(listed=self.folder.listed))

    def take_state_file(self, name: str) -> None:
        self.unclaimed_files.discard(name)
        if not self.folder.listed and (entry := self.folder.entry(name, "state")):
            self.state_files.append(entry)

    def refuse_state_file(self, name: str, cause: str) -> None:
        self.problems.append(RunProblem(name, "bad_state_file", f"{name}: {cause}"))

    def take_pointer_file(self, name: str) -> str | None:
        """The checkpoint's name or number in a one-line file, if there is one and it is sound."""
        if name not in self.unclaimed_files or self.folder.listed:
            return None
        self.take_state_file(name)
        try:
            return parse_pointer(self.folder.read(name, MAX_POINTER_BYTES))
        except DamageError as error:
            self.refuse_state_file(name, error.cause)
            return None


def parse_pointer(data: bytes) -> str:
    if is_lfs_pointer(data):
        raise DamageError("lfs_pointer", LFS_CAUSE)
    try:
        text = decode_text(data, "surrogateescape").strip()  # a name's bytes stay as they are
    except UnicodeError:
        raise DamageError("corrupt", "line 1: not text; it should name a checkpoint") from None
    if not text:
        raise DamageError("truncated", "line 1: the file is empty; it should name a checkpoint")
    if not set(text).isdisjoint("\0\t\n") or base_name(text) in ("", ".", ".."):
        raise no_name()
    return base_name(text)


def no_name() -> DamageError:
    """Without the text, since a finding may have more readers than the file."""
    return DamageError("corrupt", "its text is not the name of a checkpoint")


def size_problems(files: Sequence[FileEntry]) -> list[Problem]:
    sizeless = [file for file in files if file.size == 0]
    if not sizeless:
        return []
    denied = [file.path for file in sizeless if file.token == NO_TOKEN and not file.mtime_ns]
    empty = [
        file.path
        for file in sizeless
        if file.role != "other" and not may_be_empty(file.path) and file.path not in denied
    ]
    problems = []
    if denied:
        cause = "cannot be examined; grant access to the folder"
        problems.append(Problem("unreadable", f"{some(denied)}: {cause}"))
    if empty:
        problems.append(Problem("truncated", f"{some(empty)}: empty (0 bytes)"))
    return problems
