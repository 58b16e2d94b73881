"""What `doctor` tries on S3 alone: tags, and uploads in parts."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial

from ckptflow.errors import AccessDeniedError
from ckptflow.stores.buckets.errors import RefusedError
from ckptflow.stores.buckets.trial import TRIAL, TrialPart
from ckptflow.stores.diagnosis import Check
from ckptflow.stores.keys import scratch_key
from ckptflow.stores.s3 import uploads as s3_uploads
from ckptflow.stores.s3.bucket_rules import rule_checks
from ckptflow.stores.s3.checks import Checks, checksum_header
from ckptflow.stores.s3.client import S3Client
from ckptflow.stores.s3.scratch import Scratch
from ckptflow.stores.s3.traits import S3Traits
from ckptflow.stores.s3.writer import MultipartWriter


def diagnose(client: S3Client, traits: S3Traits, storage_class: str | None) -> Iterator[Check]:
    if client.tagging:
        with Scratch(client) as scratch:
            headers = checksum_header(traits.checks(), TRIAL) | {"x-amz-tagging": client.tagging}
            client.retries(partial(scratch.put, scratch_key(), headers, TRIAL))
    yield _uploads(client, traits.checks(), storage_class)
    yield from rule_checks(client, is_versioned=traits.keeps_deleted())


def _uploads(client: S3Client, checks: Checks, storage_class: str | None) -> Check:
    """As for a large file, with its tags and its class. It is never completed, so never billed."""
    key = scratch_key()
    try:
        s3_uploads.unfinished_at(client, key)
        # Before one is begun, which could otherwise not be cleared away.
        with suppress(RefusedError):
            s3_uploads.abort(client, s3_uploads.Unfinished(key, "none"))
    except (AccessDeniedError, RefusedError):
        return Check(
            "uploads",
            "warning",
            "Unfinished uploads cannot be listed or aborted, so they are sent anew and their parts "
            "billed. Allow s3:ListBucketMultipartUploads and s3:AbortMultipartUpload.",
        )
    writer = MultipartWriter(client, checks, key, storage_class, resume=False)
    try:
        writer.write(TrialPart())
    finally:
        writer.abort()
    return Check("uploads", "ok", "Large files can be sent in parts, and resumed.")
