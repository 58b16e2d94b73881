"""The result that pruning and expiring share."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from ckptflow.errors import Errors
from ckptflow.history.retention import Decision
from ckptflow.model.versions import Version
from ckptflow.runs.state import RunState


def doomed(decisions: Iterable[Decision]) -> list[Version]:
    return [decision.version for decision in decisions if not decision.keep]


@dataclass(frozen=True, slots=True)
class Deleted:
    state: RunState
    decisions: Sequence[Decision]  # what really happened to each version
    errors: Errors = ()
    due: Mapping[str, float] = field(default_factory=dict)  # when each marked version may go
    is_final: bool = True  # False if something stayed only because another process was in the way
    freed: int | None = None  # bytes, where the versions' sizes do not tell
    dropped: Mapping[str, int] = field(default_factory=dict)  # by `slim`: bytes of each version

    @property
    def versions(self) -> list[Version]:
        return doomed(self.decisions)
