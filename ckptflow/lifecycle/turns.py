"""Long work takes the run's lock in short turns."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from ckptflow.archive.ledger import Ledger
from ckptflow.archive.manifest import Manifest
from ckptflow.archive.records import MANIFESTS
from ckptflow.errors import CkptflowError
from ckptflow.transfer.confirm import absent_keys

TURN_SECONDS = 1.5  # after which no further chunk is begun
REST_SECONDS = 0.3  # between two turns: longer than a waiter sleeps
CHUNK = 32  # versions between two looks at the lease and the clock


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
