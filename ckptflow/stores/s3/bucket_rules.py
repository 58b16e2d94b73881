"""What a bucket's versioning and lifecycle rules will do to an archive in it."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ckptflow.errors import StoreError, TransientStoreError
from ckptflow.stores.buckets.errors import RefusedError
from ckptflow.stores.diagnosis import Check
from ckptflow.stores.s3.client import S3Client
from ckptflow.stores.s3.cold import THAW_HOURS

Rule = Mapping[str, Any]


def rule_checks(client: S3Client, *, is_versioned: bool) -> Iterator[Check]:
    rules = _read_rules(client)
    show = (
        f"`aws s3api get-bucket-lifecycle-configuration --bucket {client.bucket}` shows the rules."
    )
    if not is_versioned:
        yield Check("versioning", "ok", "Off, so `expire` frees space at once.")
    elif any("NoncurrentVersionExpiration" in r for r in _for_all(rules or (), client.prefix)):
        yield Check("versioning", "ok", "On, and a lifecycle rule removes what was deleted.")
    else:
        yield Check(
            "versioning",
            "unknown" if rules is None else "warning",
            "On, so deleted data and old locks are kept and billed. The archive's prefix needs a "
            f"lifecycle rule with NoncurrentVersionExpiration. {show}",
        )
    if rules is None:
        yield Check(
            "lifecycle",
            "unknown",
            "The rules cannot be read. Allow s3:GetLifecycleConfiguration, or see in the "
            "provider's console that none expires the archive or freezes its records.",
        )
        return
    # MinIO clears unfinished uploads away by itself, and takes no such rule.
    found = list(judge(rules, client.prefix, client.options.tags, aborts_itself=client.is_minio))
    yield from [Check("lifecycle", "warning", f"{message} {show}") for message in found] or [
        Check("lifecycle", "ok", "No rule deletes checkpoints or freezes their records.")
    ]


def _read_rules(client: S3Client) -> list[Rule] | None:
    try:
        reply = client.call("get_bucket_lifecycle_configuration", "read the rules of", "")
    except TransientStoreError:
        raise
    except StoreError as error:
        return [] if isinstance(error, RefusedError) and error.status == 404 else None
    return [rule for rule in reply.get("Rules", ()) if rule.get("Status") == "Enabled"]


def judge(
    rules: Sequence[Rule], prefix: str, tags: Mapping[str, str], *, aborts_itself: bool = False
) -> Iterator[str]:
    for rule in rules:
        (start, wanted), name = _selection(rule), f"The rule {rule.get('ID', 'without a name')!r}"
        if not (start.startswith(prefix) or prefix.startswith(start)):
            continue
        if rule.get("Expiration", {}).keys() & {"Days", "Date"} and wanted.items() <= tags.items():
            yield (
                f"{name} deletes archived objects by their age, even a run's only copy. "
                "Take the archive out of it, and set `expire` rules in the config instead."
            )
        cold = [t for t in rule.get("Transitions", ()) if t.get("StorageClass") in THAW_HOURS]
        if cold and not wanted and "/_data/" not in start:
            yield (
                f"{name} moves manifests and the catalog to {cold[0]['StorageClass']} too, where "
                "commands must wait hours for them. Set tags under [s3], and filter it by them."
            )
    if not aborts_itself and not any(
        "AbortIncompleteMultipartUpload" in rule for rule in _for_all(rules, prefix)
    ):
        yield (
            "No rule clears away the parts of uploads that are never resumed. Add one with "
            "AbortIncompleteMultipartUpload."
        )


def _for_all(rules: Sequence[Rule], prefix: str) -> list[Rule]:
    return [r for r in rules if prefix.startswith(_selection(r)[0]) and not _selection(r)[1]]


def _selection(rule: Rule) -> tuple[str, dict[str, str]]:
    """The prefix and the tags that an object must have."""
    chosen = rule.get("Filter", rule)
    chosen = chosen.get("And", chosen)
    tags = [*chosen.get("Tags", ()), *([chosen["Tag"]] if "Tag" in chosen else ())]
    return chosen.get("Prefix", ""), {tag["Key"]: tag["Value"] for tag in tags}
