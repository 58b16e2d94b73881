"""What the stages that delete have in common: their result, and short turns under the lock."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from ckptflow.archive.ledger import Ledger
from ckptflow.archive.manifest import Manifest
from ckptflow.archive.records import MANIFESTS
from ckptflow.errors import CkptflowError, Errors
from ckptflow.model.versions import Version
from ckptflow.rules.retention import Decision
from ckptflow.runs.state import RunState
from ckptflow.transfer.confirm import absent_keys

TURN_SECONDS = 1.5  # after which no further chunk is begun
_LONGEST_TURN = 15.0  # seconds
REST_SECONDS = 0.3  # between two turns: longer than a waiter sleeps
CHUNK = 32  # versions between two looks at the lease and the clock


def end_of_turn(began: float, now: float) -> float:
    """Its preparation grows with the run. Turns of one length would make the whole quadratic."""
    return now + min(max(TURN_SECONDS, now - began), _LONGEST_TURN)


@contextmanager
def take_back_if_swept(ledger: Ledger, manifests: Sequence[Manifest]) -> Iterator[None]:
    """If the body fails, its manifests may have landed after the lease was lost."""
    try:
        yield
    except CkptflowError:
        with suppress(CkptflowError):
            absent = absent_keys(ledger.store, [o for each in manifests for o in each.objects])
            swept = [each for each in manifests if any(o.key in absent for o in each.in_store)]
            ledger.remove(MANIFESTS, [each.version.id for each in swept])
        raise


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
