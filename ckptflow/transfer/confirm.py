"""Checks stored objects against their manifests."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from functools import partial
from typing import Literal

from ckptflow.errors import CkptflowError, ColdObjectError, DamagedObjectError
from ckptflow.stores.base import Store
from ckptflow.stores.parallel import in_parallel
from ckptflow.transfer.objects import Progress, StoredObject, TransferOptions
from ckptflow.transfer.pacing import Pace
from ckptflow.transfer.pool import Job, run_jobs
from ckptflow.transfer.reading import Reader
from ckptflow.transfer.sampling import Blocks

Level = Literal["quick", "sure", "deep"]
Faults = list[tuple[StoredObject, CkptflowError]]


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
    read_as: dict[str, str] | None = None,
) -> Faults:
    """The objects that are damaged, or too cold to tell, in order. Other failures are raised.

    quick: sizes, and stored checksums where the store keeps any.
    sure: a checksum that the store is known to verify, or else every byte.
    deep: every byte.

    `read_as` has the ETags under which objects without a fitting checksum were read and found
    right. A quick check takes its word, and what is read now is added to it.
    """
    reader = Reader(store, Pace(options), progress, uncached=True)

    def check(stored: StoredObject) -> Job[None]:
        head = reader.head(stored)
        # Another checksum condemns nothing: a copy by another tool has parts of another size.
        agrees = head.has_checksum(stored.checksum)
        # Such an ETag is recorded only of bytes that the store verified, or that were read back.
        has_etag = stored.checksum == f"etag:{head.etag}"
        if level == "quick":
            is_as_read = head.etag is not None and noted.get(stored.key) == head.etag
            settled = agrees or has_etag or is_as_read or not store.keeps_checksums
        else:
            settled = level == "sure" and (has_etag or (agrees and store.verifies_checksums()))
        if settled:
            progress(stored.size)
            return
        noted.pop(stored.key, None)
        yield from reader.read_back(stored)
        if head.etag and not (agrees or has_etag):
            noted[stored.key] = head.etag

    noted = {} if read_as is None else read_as
    return _faults(objects, map(check, objects), reader)


def confirm_blocks(
    store: Store, blocks: Blocks, options: TransferOptions, progress: Progress
) -> Faults:
    """Like a deep `confirm` of these blocks alone."""
    reader = Reader(store, Pace(options), progress, uncached=True)
    objects = {stored.key: stored for stored, _ in blocks}
    reads: dict[str, list[Callable[[], None]]] = {key: [] for key in objects}
    for stored, span in blocks:
        reads[stored.key].append(partial(reader.read_block, stored, span))

    def check(key: str) -> Job[None]:
        yield reads[key]

    return _faults([*objects.values()], map(check, objects), reader)


def _faults(objects: Sequence[StoredObject], jobs: Iterable[Job[None]], reader: Reader) -> Faults:
    wrong: dict[int, CkptflowError] = {}
    with closing(run_jobs(jobs, reader.pace.jobs)) as outcomes:
        for index, error in outcomes:
            if isinstance(error, DamagedObjectError | ColdObjectError):
                wrong[index] = error
            elif error is not None:
                raise error
    return [(objects[index], wrong[index]) for index in sorted(wrong)]
