"""What a format module provides, and what it is given to work with."""

from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import NamedTuple

from ckptflow.formats.common.draft import RunDraft
from ckptflow.formats.common.folders import Folder
from ckptflow.formats.common.reader import Reader
from ckptflow.model.saves import Problem, Save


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


class Format(NamedTuple):
    """A format whose saves are folders has `recognise` and `check_layout`; one of files has `claim`."""

    name: str
    inspect: Callable[[Reader, Save], Save]
    recognise: Callable[[Folder], Evidence] | None = None
    check_layout: Callable[[Layout], Verdict] | None = None
    claim: Callable[[RunDraft], None] | None = None  # also takes the run's state and pointer files
    nests: bool = False  # may lie inside another format's folder, and is checked there too
