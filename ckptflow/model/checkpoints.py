"""What a scan finds on disk. Every format yields these same records.

Paths and names are POSIX paths within the run. Times are seconds since the epoch.
"""

from typing import Literal, NamedTuple

StepKind = Literal["step", "epoch", "unknown"]
Mode = Literal["min", "max"]  # which end of a metric is the good one
# kept: a whole save. named: one that the run's pointer file had named. cut: one that is not whole.
AsideKind = Literal["kept", "named", "cut"]
Role = Literal["weights", "optimizer", "scheduler", "rng", "config", "tokenizer", "state", "other"]

# It differs after any change to a file. Only the source that made it knows what its numbers mean.
ChangeToken = tuple[int, int]
NO_TOKEN: ChangeToken = (0, 0)

FINAL_MODEL = "."
# The name of the one checkpoint that holds whatever may be training state and is in no save.
UNKNOWN_FILES = "unknown files"
# Whatever ckptflow itself keeps in a run folder starts with this, and no scan looks inside.
OWN_PREFIX = ".ckptflow-"
# Says that a folder's sub-folders are saves, once too few are left for their likeness to show it.
SAVES_MARKER = f"{OWN_PREFIX}saves"
# Starts the name of a secret that lay in a save which was pruned.
SECRET_PREFIX = f"{OWN_PREFIX}secret-"


class FolderId(NamedTuple):
    """Which directory a folder is, whatever its name."""

    key: str  # survives a rename and a reboot, and is the same from every host
    machine: str  # "" on a shared file system, else the boot id: clones of a disk have equal keys
    is_sure: bool  # False: a directory that is made anew may get the same key
    born_at: float | None = None


class FileEntry(NamedTuple):
    """A file as it was seen. It counts as unchanged while the whole entry is equal."""

    path: str
    role: Role
    size: int | None = None  # None: only named by a listing
    mtime_ns: int = 0
    token: ChangeToken = NO_TOKEN


class Problem(NamedTuple):
    """A finding kind and its message, which names the files concerned."""

    kind: str
    message: str


class Checkpoint(NamedTuple):
    """The files of one checkpoint, and what their names and headers tell."""

    name: str
    format: str
    series: str  # the name pattern, metrics and -vN aside; differs from rank to rank
    step: int | None = None  # the number that orders it: the epoch where there is no step
    step_kind: StepKind = "unknown"
    recorded_at: float | None = None  # a time that the trainer wrote down, never an mtime
    position: int | None = None  # its place in a state file's list
    rank: int | None = None  # only where each rank saves a checkpoint of its own
    listed: bool = False  # named by a state file or a listing, with no file on disk
    files: tuple[FileEntry, ...] = ()  # sorted by path
    problems: tuple[Problem, ...] = ()  # why it is not whole
    epoch: float | None = None
    revision: int = 0  # the N of -vN
    family: str | None = None  # with a rank: the series, its rank aside
    is_folder: bool = False  # `name` is a folder that holds exactly `files`
    staging: bool = False  # under a temporary name that the trainer will rename
    changed_at: float | None = None  # last activity that `files` do not show: folder, marker
    checkable: bool = True  # False: the format cannot show whether it is whole
    resumable: bool | None = None
    world_size: int | None = None
    metrics: tuple[tuple[str, float], ...] = ()
    best: str | None = None  # the checkpoint that the trainer calls its best, as of this save
    final_step: int | None = None  # the step at which the trainer plans to stop
    written_last: str | None = None  # the file that the format writes after the weights
    notes: tuple[Problem, ...] = ()  # findings that leave it whole, such as nonfinite_metric
    source_changed_at: float | None = None  # its files' last change, by the file system's clock
    modes: tuple[tuple[str, Mode], ...] = ()  # of the metrics by which the trainer ranks saves

    @property
    def is_unknown(self) -> bool:
        return self.name == UNKNOWN_FILES

    @property
    def looks_like_state(self) -> bool:
        """Unknown files may be mere text, whose names say nothing."""
        return not self.is_unknown or any(file.role == "state" for file in self.files)

    @property
    def outer_files(self) -> tuple[FileEntry, ...] | None:
        """Of a save that is a folder and some files beside it, those files."""
        if self.is_folder or self.is_unknown:
            return None
        outer = tuple(file for file in self.files if not file.path.startswith(f"{self.name}/"))
        return outer if len(outer) < len(self.files) else None


class Aside(NamedTuple):
    """A save that `resume` has moved to where no trainer looks."""

    version: str
    places: tuple[tuple[str, str], ...]  # each file or folder: the path that it had, and has now
    kind: AsideKind

    def holds(self, path: str) -> bool:
        return any(f"{path}/".startswith(f"{unit}/") for unit, _ in self.places)


class Pointer(NamedTuple):
    """A file that tells the trainer where to resume."""

    path: str
    target: str  # a checkpoint's name; it may not exist


class StateFile(NamedTuple):
    """A state or pointer file with its content."""

    data: bytes
    mtime_ns: int


class PointerFile(NamedTuple):
    """A file to write so that a trainer resumes from a given save.

    Without `data`, a file that is at `path` is displaced, and only then is a copy of `copy_of`
    put in its place, if the run has that file.
    """

    path: str
    data: bytes | None
    mtime_ns: int | None = None
    copy_of: str | None = None


class RunProblem(NamedTuple):
    """A finding about a file that belongs to no checkpoint, such as a bad state file."""

    path: str
    kind: str
    message: str
