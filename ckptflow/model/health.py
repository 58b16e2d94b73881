"""A save's health, and what it rests on beside the values in its manifest."""

from typing import NamedTuple

from ckptflow.model.checkpoints import Checkpoint
from ckptflow.model.values import Health, Values

Stamp = tuple[int, int]


class Diagnosis(NamedTuple):
    health: Health | None = None
    reason: str | None = None
    kind: str | None = None  # of the finding that it calls for
    finding: str | None = None  # the message, on the first save of a stretch that is still open
    given_up: bool = False  # it is not good, and the run has gone on from an earlier save
    is_decided: bool = False  # by a person
    is_nonfinite: bool = False


class LateValues(NamedTuple):
    """Values that were read apart from the upload."""

    values: Values
    stamp: Stamp | None = None  # of the files that were read; None for an archived version's


class Ruling(NamedTuple):
    """A person's `reject` or `accept`."""

    accepted: bool
    saves: tuple[str, ...]  # by `save_key`, so that it holds for all their versions
    reason: str | None = None
    at: float = 0.0
    is_open_ended: bool = False  # it covers the later saves of the same start too
    until: float | None = None  # but only those that were written by then
    counts_anew: bool = False  # it accepts a save that seemed to have ignored its parent


def stamp_of(save: Checkpoint) -> Stamp:
    return sum(f.size or 0 for f in save.files), max((f.mtime_ns for f in save.files), default=0)
