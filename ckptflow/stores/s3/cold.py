"""Asking for objects back from cold storage."""

from functools import partial

from ckptflow.stores.buckets.errors import RefusedError
from ckptflow.stores.s3.client import S3Client

# For a standard retrieval, by storage class or by Intelligent-Tiering's tier.
THAW_HOURS = {"GLACIER": 5, "DEEP_ARCHIVE": 12, "ARCHIVE_ACCESS": 5, "DEEP_ARCHIVE_ACCESS": 12}


def thaw(client: S3Client, key: str, days: int) -> int | None:
    headers = client.retries(partial(client.request, "HEAD", key, {})).headers
    tier = headers.get("x-amz-archive-status")
    hours = THAW_HOURS.get(tier or headers.get("x-amz-storage-class", ""))
    progress = headers.get("x-amz-restore")
    if hours is None or 'ongoing-request="false"' in (progress or ""):
        return None
    if progress is None:
        try:
            client.call(
                "restore_object",
                "request the thaw of",
                key,
                Key=client.prefix + key,
                # Intelligent-Tiering moves the object back for good, and takes no days.
                RestoreRequest={} if tier else {"Days": days},
            )
        except RefusedError as error:
            if error.code != "RestoreAlreadyInProgress":
                raise
    return hours
