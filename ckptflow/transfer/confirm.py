"""Checks stored objects against their manifests."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Literal

from ckptflow.errors import CkptflowError, ColdObjectError, DamagedObjectError
from ckptflow.stores.base import Head, Store
from ckptflow.stores.parallel import in_parallel
from ckptflow.stores.traits import Proof
from ckptflow.transfer.objects import Progress, StoredObject, TransferOptions, in_store
from ckptflow.transfer.pacing import Pace
from ckptflow.transfer.pool import Job, run_jobs
from ckptflow.transfer.reading import Reader
from ckptflow.transfer.sampling import Blocks

_WORTH_A_LISTING = 50  # objects of one folder
Level = Literal["quick", "sure", "deep"]
Faults = list[tuple[StoredObject, CkptflowError]]


def absent_keys(store: Store, objects: Sequence[StoredObject]) -> set[str]:
    """Which objects are not there with their size. No byte is read, so it suits a short lock."""
    objects = in_store(objects)
    if store.traits.keeps_checksums and not store.traits.lists_late:  # each look is a request
        folders = Counter(stored.key.rpartition("/")[0] for stored in objects)
        full = [f"{name}/" for name, count in folders.items() if name and count >= _WORTH_A_LISTING]
        listed = {key: size for at in full for key, size in store.list(at, glance=True).items()}
        objects = [stored for stored in objects if listed.get(stored.key) != stored.size]
    heads = in_parallel(store.head, [stored.key for stored in objects])
    return {
        stored.key
        for stored, head in zip(objects, heads, strict=True)
        if head is None or (head.size != stored.size and not stored.planes)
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
    objects = in_store(objects)
    return _faults(objects, (confirm_one(reader, each, level, read_as) for each in objects), reader)


def confirm_one(
    reader: Reader, stored: StoredObject, level: Level, read_as: dict[str, str] | None = None
) -> Job[Head]:
    store, head, noted = reader.store, reader.head(stored), {} if read_as is None else read_as
    # Another checksum condemns nothing: a copy by another tool has parts of another size.
    agrees = head.has_checksum(stored.checksum) and head.size == stored.size
    # Such an ETag is recorded only of bytes that the store verified, or that were read back.
    has_etag = stored.checksum == f"etag:{head.etag}" and head.size == stored.size
    if level == "quick":
        is_as_read = head.etag is not None and noted.get(stored.key) == head.etag
        is_all_that_shows = not store.traits.keeps_checksums and head.size == stored.size
        settled = agrees or has_etag or is_as_read or is_all_that_shows
    else:
        settled = level == "sure" and (has_etag or (agrees and store.traits.proof() is Proof.CRC32))
    if settled:
        reader.progress(stored.size)
        return head
    noted.pop(stored.key, None)
    yield from reader.read_back(replace(stored, packed_size=head.size))
    if head.etag and not (agrees or has_etag):
        noted[stored.key] = head.etag
    return head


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


def _faults(objects: Sequence[StoredObject], jobs: Iterable[Job[object]], reader: Reader) -> Faults:
    wrong: dict[int, CkptflowError] = {}
    with closing(run_jobs(jobs, reader.pace.jobs)) as outcomes:
        for index, error in outcomes:
            if isinstance(error, DamagedObjectError | ColdObjectError):
                wrong[index] = error
            elif isinstance(error, CkptflowError):
                raise error
    return [(objects[index], wrong[index]) for index in sorted(wrong)]
