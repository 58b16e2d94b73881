"""A fork: a run that began from a save of another run."""

from dataclasses import dataclass
from hashlib import blake2b

from ckptflow.model.checkpoints import Checkpoint


def mark_of_a_copy(save: Checkpoint) -> str:
    """A restore keeps names and mtimes, as far as the disk can."""
    seconds = max((file.mtime_ns for file in save.files), default=0) // 10**9
    text = f"{save.name}\0{seconds}".encode(errors="surrogateescape")
    return blake2b(text, digest_size=4).hexdigest()


@dataclass(frozen=True, slots=True, kw_only=True)
class Origin:
    """The parent of a fork."""

    home: str  # of its run
    run: str  # that run's name
    name: str
    step: int | None
    versions: tuple[str, ...]  # of all its ranks and parts
    weights_only: bool = False
    given: str = ""  # to `exec --from`. Without it, the parent is only known from a copy.
    below: str = ""  # where its run's saves lay in the folder that the job was given
    copies: frozenset[str] = frozenset()  # the marks of those that lie among the fork's own saves

    def __post_init__(self) -> None:
        if not self.versions or not -(2**63) <= (self.step or 0) < 2**63:
            raise ValueError("it names no save")

    def __str__(self) -> str:
        return f"{self.name} of {self.run}"

    def is_copied_as(self, save: Checkpoint) -> bool:
        return bool(self.copies) and mark_of_a_copy(save) in self.copies
