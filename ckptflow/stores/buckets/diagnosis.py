"""Tries a bucket as a store, with tiny objects that are removed again."""

import time
from collections.abc import Iterator
from functools import partial

from ckptflow.errors import StoreError
from ckptflow.stores.buckets.store import BucketStore
from ckptflow.stores.buckets.trial import TRIAL
from ckptflow.stores.diagnosis import Check, clock_check
from ckptflow.stores.keys import LOCKS, scratch_key
from ckptflow.stores.traits import Proof

_VERIFIED = {Proof.CRC32: "CRC-32", Proof.MD5: "MD5", Proof.ETAG: "a checksum of each part"}


def diagnose(store: BucketStore, storage_class: str | None) -> Iterator[Check]:
    key, traits = scratch_key(), store.traits
    store.reach()
    store.write(key, TRIAL)
    try:
        if not (fetched := store.fetch(key)) or fetched[1] != TRIAL:
            raise StoreError(f"{store.uri(key)} was written, but cannot be read back.")
        if (found := fetched[0]).age is not None:
            yield clock_check(time.time() - found.mtime_ns / 1e9 - found.age)
        is_listed = key in store.list(LOCKS)
    finally:
        store.retries(partial(store.bucket.delete, [key]))
    yield Check("permissions", "ok", "Objects can be listed, written, read and deleted.")
    yield _checksums(traits.proof())
    if traits.has_conditions():
        yield Check("locks", "ok", "Conditional writes keep passes apart.")
    else:
        traits.lists_late |= not is_listed
        doubt = traits.doubt()
        works = "There are no conditional writes, so tickets keep passes apart."
        yield Check("locks", "warning" if doubt else "ok", doubt or works)
    yield from store.bucket.diagnose(storage_class)


def _checksums(proof: Proof) -> Check:
    if kind := _VERIFIED.get(proof):
        return Check("checksums", "ok", f"The store verifies {kind}, so nothing is read back.")
    return Check(
        "checksums",
        "warning",
        "The store verifies neither CRC-32 nor MD5, so data is downloaded after each upload and "
        "before each `prune`. If a proxy drops those headers, go round it.",
    )
