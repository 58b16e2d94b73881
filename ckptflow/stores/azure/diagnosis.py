"""What an account's settings will do to an archive in it, as far as its blob service tells."""

from collections.abc import Iterator
from typing import Any

from ckptflow.errors import AccessDeniedError
from ckptflow.stores.azure.objects import AzureObjects
from ckptflow.stores.azure.writer import BlockWriter
from ckptflow.stores.buckets.errors import RefusedError
from ckptflow.stores.buckets.trial import TrialPart
from ckptflow.stores.diagnosis import Check
from ckptflow.stores.keys import scratch_key
from ckptflow.text import count


def diagnose(bucket: AzureObjects, storage_class: str | None) -> Iterator[Check]:
    key = scratch_key()
    writer = BlockWriter(bucket, key, storage_class, resume=True)
    try:
        writer.write(TrialPart())
        writer.commit()  # not every account has every tier
        bucket.retries(lambda: bucket.head(key))  # which shows whether it has versions
    finally:
        writer.abort()
        bucket.retries(lambda: bucket.delete([key]))
    yield Check("uploads", "ok", "Large files can be sent in parts, and resumed.")
    show = "`az storage account management-policy show` prints the rules."
    if bucket.is_versioned():
        message = "On, so deleted data and old locks are kept and billed, unless a lifecycle rule "
        yield Check("versioning", "unknown", f"{message}deletes previous versions. {show}")
    else:
        yield Check("versioning", "ok", f"Off.{_soft_delete(bucket)}")
    yield Check(
        "lifecycle",
        "unknown",
        "Azure shows its rules only to the management API. See that none deletes the archive, or "
        f"moves its records to the Archive tier. {show}",
    )


def _soft_delete(bucket: AzureObjects) -> str:
    def attempt() -> Any:
        with bucket.explained("read the settings of", ""):
            return bucket.service().get_service_properties(**bucket.once())

    try:
        policy = bucket.retries(attempt)["delete_retention_policy"]
    except (AccessDeniedError, RefusedError):
        return " Whether soft delete keeps what was deleted for some days cannot be read."
    if not (policy and policy.enabled):
        return ""
    return f" Soft delete bills what was deleted for {count(policy.days, 'day')} more."
