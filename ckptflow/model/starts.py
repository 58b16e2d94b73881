"""A start: one launch of a job, from one parent save. Together they make a run's history a tree."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from ckptflow.model.versions import Place, Version

# What made it. A rollback is a start that no folder has joined, and `undo` takes those back.
Maker = Literal["exec", "resume", "restore", "rollback", "undo", "inference"]
EndedBy = Literal["finished", "exit_status", "signal", "nan", "hang", "resume_ignored", "vanished"]
LEASE = 60.0  # seconds for which a job may have lived after its last sign of life


class Parent(NamedTuple):
    """The save that a start goes on from. Its row may be unknown, if it was never archived."""

    version: str
    start: str
    name: str
    step: int | None

    @classmethod
    def of(cls, row: Version) -> "Parent":
        return cls(row.id, row.start, row.name, row.step)


def _require_storable(*times: float | None) -> None:
    if not all(at is None or 0 <= at <= 1e11 for at in times):
        raise ValueError("a time is out of range")


@dataclass(frozen=True, slots=True)
class End:
    at: float
    by: EndedBy
    exit_status: int | None = None  # the command's, as a shell gives it
    is_presumed: bool = False  # from a lease that has run out; the next `exec` makes it a record

    def __post_init__(self) -> None:
        _require_storable(self.at)

    def is_before(self, at: float) -> bool:
        return self.at + (LEASE if self.by == "vanished" else 0) < at


@dataclass(frozen=True, slots=True, kw_only=True)
class Start:
    id: str
    by: Maker
    # The run's newest arrival when it began. Only what arrives later can be its own.
    seen: int
    # The arrival that it comes after, and its number in the archive. One that goes right behind
    # an earlier start has that start's two numbers, and then its own.
    order: tuple[int, ...]
    place: Place  # the folder that the job was given
    writer: str = ""  # the folder that it saves into; none for a rollback
    parent: Parent | None = None
    started_at: float | None = None  # for an inferred one, the time of its first save
    ready_at: float | None = None  # when its parent was on the disk, and the job could run
    user: str | None = None
    command: str | None = None  # a hash, since the text may hold secrets
    lease: str | None = None  # of the `exec` that runs its job
    goes_back: bool = False  # a person chose its parent, so it counts before it has saved
    end: End | None = None  # a record of its own
    within: str | None = None  # the launch during which the job began again
    # Of an inferred start:
    is_tied: bool = False  # its saves may as well have come before those that it seems to follow
    is_apart: bool = False  # its parent lies in another folder
    is_stranger: bool = False  # its folder shared no save with the run

    def __post_init__(self) -> None:
        _require_storable(self.started_at, self.ready_at)

    @property
    def is_launch(self) -> bool:
        """Whether a job was told to go on from its parent."""
        return self.by in ("exec", "resume")

    @property
    def is_inferred(self) -> bool:
        return self.by == "inference"


class Launch(NamedTuple):
    """What the command that records a start knows of it."""

    by: Maker
    started_at: float
    command: str | None = None
    lease: str | None = None
