"""Checks stored objects against their manifests."""

from collections.abc import Sequence
from contextlib import closing
from typing import Literal

from ckptflow.errors import CkptflowError, ColdObjectError, DamagedObjectError
from ckptflow.stores.base import Store
from ckptflow.stores.parallel import in_parallel
from ckptflow.transfer.objects import Progress, StoredObject, TransferOptions
from ckptflow.transfer.pacing import Pace
from ckptflow.transfer.pool import Job, run_jobs
from ckptflow.transfer.reading import Reader

Level = Literal["quick", "sure", "deep"]


def absent_keys(store: Store, objects: Sequence[StoredObject]) -> set[str]:
    """Which objects are not there with their size. No byte is read, so it suits a short lock."""
    heads = in_parallel(store.head, [stored.key for stored in objects])
    return {
        stored.key
        for stored, head in zip(objects, heads, strict=True)
        if head is None or head.size != stored.size
    }


def confirm(
    store: Store,
    objects: Sequence[StoredObject],
    options: TransferOptions,
    progress: Progress,
    *,
    level: Level,
) -> list[tuple[StoredObject, CkptflowError]]:
    """The objects that are damaged, or too cold to tell, in order. Other failures are raised.

    quick: sizes, and stored checksums where the store keeps any.
    sure: a checksum that the store is known to verify, or else every byte.
    deep: every byte.
    """
    reader = Reader(store, Pace(options), progress, uncached=True)

    def check(stored: StoredObject) -> Job[None]:
        head = reader.head(stored)
        # Another checksum condemns nothing: a copy by another tool has parts of another size.
        agrees = head.checksum is not None and head.checksum == stored.checksum
        if level != "deep" and stored.checksum == f"etag:{head.etag}":
            settled = True  # an MD5 that was never sent: the store took it from the bytes
        elif level == "quick":
            settled = agrees or not store.keeps_checksums
        else:
            settled = level == "sure" and agrees and store.verifies_checksums()
        if settled:
            progress(stored.size)
        else:
            yield from reader.read_back(stored)

    wrong: dict[int, CkptflowError] = {}
    with closing(run_jobs(map(check, objects), reader.pace.jobs)) as outcomes:
        for index, error in outcomes:
            if isinstance(error, DamagedObjectError | ColdObjectError):
                wrong[index] = error
            elif error is not None:
                raise error
    return [(objects[index], wrong[index]) for index in sorted(wrong)]
