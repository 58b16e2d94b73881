"""What the numbers in a save's tensors tell. It has a limit, whatever the model's size."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

Health = Literal["good", "suspect", "bad"]
# parameter: trained, or named like one. frozen: a parameter for which the optimizer has no state,
# or one that masks with minus infinity. optimizer: a moment or the like. unsure: a parameter or a
# buffer, or a running statistic.
TensorKind = Literal["parameter", "frozen", "optimizer", "unsure"]
# As `Values.unread`: every file was read, and holds nothing that could be NaN.
NO_FLOATS = "no floating-point weights were found"
# Raise it when more kinds of file can be read, so that saves which could not be are tried again.
READERS = 1


@dataclass(frozen=True, slots=True)
class Flaw:
    """The non-finite values of tensors whose names differ only in their digits."""

    name: str  # of the first of them
    kind: TensorKind
    tensors: int = 1
    nan: int = 0
    inf: int = 0
    of: str = ""  # the parameter whose optimizer state it is, if its name does not say


@dataclass(frozen=True, slots=True)
class Shards:
    """Fingerprints of the first few hundred files that hold one kind of tensor."""

    marks: tuple[int, ...] = ()
    names: tuple[str, ...] = ()  # of the first few of those


@dataclass(frozen=True, slots=True, kw_only=True)
class Values:
    unread: str | None = None  # why not all values were read; the rest is then of those that were
    retry: bool = False  # the cause was not in the files, so another reading may succeed
    readers: int = 0  # with `unread`: the `READERS` that could not read them
    parameters: int | None = None
    norm: float | None = None  # L2; None also if a parameter has a flaw
    guessed: bool = False  # those two may be mostly of buffers, for all that is sure
    nan_parameters: int = 0  # how many of `parameters` are NaN
    flaws: tuple[Flaw, ...] = ()  # the first few of each kind, those with NaN first
    flawed: int = 0  # tensors with non-finite values, listed or not
    crc_errors: tuple[str, ...] = ()  # the first few files in which a zip's own checks fail
    holes: int = 0  # long runs of zeros in parameters
    hole_bytes: int = 0
    holes_mark: int = 0  # a fingerprint of where they lie
    weights_mark: int | None = None  # a fingerprint of all parameters
    optimizer_mark: int | None = None
    weight_shards: Shards = Shards()  # only with 32 bits or more, where updates do not round away
    optimizer_shards: Shards = Shards()  # only those whose moments are not all zero
    tensors: int = 0  # how many rows `figures` has
    # Packed. A history that comes from the catalog lacks them: they are in the table `tensors`.
    figures: str = field(default="", compare=False, repr=False)

    @property
    def is_provisional(self) -> bool:
        """Whether another reading could tell more."""
        return self.retry or (self.unread is not None and self.readers < READERS)


class Judgement(NamedTuple):
    health: Health | None  # None: the values were not read
    reason: str | None = None  # one sentence without its full stop; None if good
