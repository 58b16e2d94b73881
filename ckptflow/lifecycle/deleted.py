"""The result that pruning and expiring share."""

from collections.abc import Sequence
from dataclasses import dataclass

from ckptflow.errors import Errors
from ckptflow.history.retention import Decision
from ckptflow.model.versions import Version
from ckptflow.runs.state import RunState


@dataclass(frozen=True, slots=True)
class Deleted:
    state: RunState
    decisions: Sequence[Decision]  # what really happened to each version
    errors: Errors = ()

    @property
    def versions(self) -> list[Version]:
        return [decision.version for decision in self.decisions if not decision.keep]
