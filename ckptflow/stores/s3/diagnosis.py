"""Tries a bucket as a store, with tiny objects that are removed again."""

import time
import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from functools import partial

from ckptflow.errors import AccessDeniedError, StoreError
from ckptflow.stores.checksums import md5
from ckptflow.stores.diagnosis import Check, clock_check
from ckptflow.stores.s3 import uploads as s3_uploads
from ckptflow.stores.s3.bucket_rules import rule_checks
from ckptflow.stores.s3.checks import Checks, checksum_header
from ckptflow.stores.s3.conditions import Conditions
from ckptflow.stores.s3.errors import RefusedError
from ckptflow.stores.s3.scratch import Scratch, new_key
from ckptflow.stores.s3.store import S3Store
from ckptflow.stores.s3.writer import MultipartWriter

_TRIAL = b"ckptflow"


@dataclass
class _TrialPart:
    index: int = 0
    start: int = 0
    size: int = len(_TRIAL)
    chunk_size: int = len(_TRIAL)
    crc32: int = zlib.crc32(_TRIAL)
    md5: bytes = md5(_TRIAL).digest()

    def chunks(self, *, paced: bool = True) -> Iterator[bytes]:
        yield _TRIAL


def diagnose(store: S3Store, storage_class: str | None) -> Iterator[Check]:
    client = store.client
    store.reach()
    with suppress(KeyError, ValueError):
        date = client.first_listing["ResponseMetadata"]["HTTPHeaders"]["date"]
        yield clock_check(time.time() - parsedate_to_datetime(date).timestamp())
    key = new_key()
    with Scratch(client) as scratch:
        headers = checksum_header(store.checks(), _TRIAL)
        headers |= {"x-amz-tagging": client.tagging} if client.tagging else {}
        client.retrying(partial(scratch.put, key, headers, _TRIAL))
        if store.get(key) != _TRIAL:
            raise StoreError(f"{store.uri(key)} was written, but cannot be read back.")
        is_listed = key in store.list(f"{key.rpartition('/')[0]}/")
        scratch.remove(key)
    yield Check("permissions", "ok", "Objects can be listed, written, read and deleted.")
    yield _uploads(store, storage_class)
    yield _checksums(store.checks())
    if store.conditions() is not Conditions.LACKING:
        yield Check("locks", "ok", "Conditional writes keep passes apart.")
    else:
        store.lists_late |= not is_listed
        doubt = store.doubt()
        works = "There are no conditional writes, so tickets keep passes apart."
        yield Check("locks", "warning" if doubt else "ok", doubt or works)
    yield from rule_checks(store)


def _uploads(store: S3Store, storage_class: str | None) -> Check:
    """As for a large file, with its tags and its class. It is never completed, so never billed."""
    key = new_key()
    try:
        s3_uploads.unfinished_at(store.client, key)
        # Before one is begun, which could otherwise not be cleared away.
        with suppress(RefusedError):
            s3_uploads.abort(store.client, s3_uploads.Unfinished(key, "none"))
    except (AccessDeniedError, RefusedError):
        return Check(
            "uploads",
            "warning",
            "Unfinished uploads cannot be listed or aborted, so they are sent anew and their parts "
            "billed. Allow s3:ListBucketMultipartUploads and s3:AbortMultipartUpload.",
        )
    writer = MultipartWriter(store.client, store.checks(), key, storage_class, resume=False)
    try:
        writer.write(_TrialPart())
    finally:
        writer.abort()
    return Check("uploads", "ok", "Large files can be sent in parts, and resumed.")


def _checksums(checks: Checks) -> Check:
    if checks.verified or checks is Checks.MD5:
        kind = "CRC-32" if checks.verified else "MD5"
        return Check("checksums", "ok", f"The store verifies {kind}, so nothing is read back.")
    return Check(
        "checksums",
        "warning",
        "The store verifies neither CRC-32 nor MD5, so data is downloaded after each upload and "
        "before each `prune`. If a proxy drops those headers, go round it.",
    )
