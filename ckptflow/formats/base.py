"""What a format module provides, and what it is given to work with."""

from collections.abc import Callable, Mapping, Sequence
from enum import IntEnum
from typing import NamedTuple

from ckptflow.formats.common.draft import RunDraft
from ckptflow.formats.common.folders import Folder
from ckptflow.formats.common.reader import Reader
from ckptflow.formats.common.roles import role_of
from ckptflow.model.checkpoints import (
    Checkpoint,
    FileEntry,
    PointerFile,
    Problem,
    Role,
    StateFile,
    StepKind,
)

TimedSave = tuple[Checkpoint, float | None]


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


class PointerRule(NamedTuple):
    """The file beside a format's saves that tells its trainer where to resume."""

    name: str
    # Its content for a save, given the complete saves under the same pointer, with their times.
    render: Callable[[Checkpoint, Sequence[TimedSave]], bytes]
    # Whether archived content still works in another folder.
    is_portable: Callable[[bytes], bool] = lambda data: True
    # Files that must agree with it, given the state files archived while it named this save.
    companions: Callable[[Checkpoint, Mapping[str, StateFile]], list[PointerFile]] = (
        lambda save, _: []
    )


class Format(NamedTuple):
    """All that is particular to one format. Only `name` and `inspect` are required.

    Saves that are folders need `recognise` and `check_layout`; those that are files need `claim`.
    """

    name: str
    inspect: Callable[[Reader, Checkpoint], Checkpoint]
    recognise: Callable[[Folder], Evidence] | None = None
    check_layout: Callable[[Layout], Verdict] | None = None
    claim: Callable[[RunDraft], None] | None = None  # also takes the run's state and pointer files

    # Discovery
    is_scratch_folder: Callable[[Folder], bool] | None = None  # the trainer's own; never entered
    nests: bool = False  # may lie inside another format's folder, and is checked there too
    saves_per_rank: bool = True  # False: a `rank_N` folder of its saves is a run of its own

    # Names
    role_of: Callable[[str], Role] = role_of  # of a path within a folder checkpoint
    folder_pattern: str | None = None  # says what an empty or unreadable folder was to become
    folder_number: StepKind = "unknown"  # what a number without a label counts
    inner_folders: tuple[str, ...] = ()  # prefixes of folders that are numbered, yet part of a save
    any_prefix: bool = True  # False: `foo_3` is a run that was saved flat, and not a save
    final_suffixes: tuple[str, ...] = ()  # of what is exported when training ends

    # Inspection
    known_content: bool = True  # False: nothing says what its files should hold
    metrics_log: str | None = None  # `inspect` notes non-finite metrics from this file by itself
    # Corrects what an earlier release recorded of a save that is not inspected any more.
    look_again: Callable[[Reader, Checkpoint], Checkpoint] | None = None

    # Restoring and moving
    pointer: PointerRule | None = None
    needed_state_suffixes: tuple[str, ...] = ()  # state files, pointers aside, that it resumes with
    index_suffixes: tuple[str, ...] = ()  # of the file by which a trainer notices a save
    saved_in_parts: bool = False  # a save may span series, as generator_* and discriminator_* do
    one_index: bool = False  # it covers weights and optimizer, so no file can be left out
    # The files that hold the model, or None for the usual rule: all but the training state.
    weights_only: Callable[[Checkpoint], tuple[FileEntry, ...] | None] | None = None
