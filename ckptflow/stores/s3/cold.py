"""Asking for objects back from cold storage."""

from functools import partial

from ckptflow.stores.parallel import in_parallel
from ckptflow.stores.s3.client import S3Client
from ckptflow.stores.s3.errors import RefusedError
from ckptflow.stores.s3.listing import list_objects

# For a standard retrieval, by storage class or by Intelligent-Tiering's tier.
THAW_HOURS = {"GLACIER": 5, "DEEP_ARCHIVE": 12, "ARCHIVE_ACCESS": 5, "DEEP_ARCHIVE_ACCESS": 12}
DATA_DAYS = 7
# Records are small and always needed. They are not copied back to a warm class: such a write
# could bring back a manifest that was being deleted.
RECORD_DAYS = 365


def thaw(client: S3Client, key: str, days: int = DATA_DAYS) -> int | None:
    headers = client.retrying(partial(client.request, "HEAD", key, {})).headers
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


def thaw_records(client: S3Client) -> int:
    """Everything cold but checkpoint data. The most hours that it should take."""
    keys = [
        key
        for key, item in list_objects(client, "").items()
        if item.get("StorageClass") in (*THAW_HOURS, "INTELLIGENT_TIERING") and "/_data/" not in key
    ]
    hours = in_parallel(lambda key: thaw(client, key, RECORD_DAYS), keys)
    return max(filter(None, hours), default=0)
