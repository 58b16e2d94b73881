"""What a bucket's settings will do to an archive in it."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ckptflow.stores.buckets.trial import TrialPart
from ckptflow.stores.diagnosis import Check
from ckptflow.stores.gcs.objects import UPLOADS, GcsObjects
from ckptflow.stores.gcs.writer import ComposingWriter
from ckptflow.stores.keys import scratch_key
from ckptflow.text import human_duration

Rule = Mapping[str, Any]


def diagnose(bucket: GcsObjects, storage_class: str | None) -> Iterator[Check]:
    key = scratch_key()
    writer = ComposingWriter(bucket, key, storage_class, resume=True)
    try:
        writer.write(TrialPart())
        writer.commit()
    finally:
        writer.abort()
        bucket.retries(lambda: bucket.delete([key]))
    yield Check("uploads", "ok", "Large files can be sent in parts, and resumed.")
    show = f"`gcloud storage buckets describe gs://{bucket.name}` shows the settings."
    if (settings := bucket.settings()) is None:
        allow = "The bucket's settings cannot be read. Allow storage.buckets.get, or see that"
        yield Check("versioning", "unknown", f"{allow} old versions are not kept for ever. {show}")
        yield Check("lifecycle", "unknown", f"{allow} no rule deletes the archive. {show}")
        return
    deleting = [
        rule.get("condition", {})
        for rule in settings.lifecycle_rules
        if rule["action"]["type"] == "Delete"
    ]
    if settings.versioning_enabled and not any(
        _spares_live(rule) and bucket.prefix.startswith(_prefixes(rule)) for rule in deleting
    ):
        message = "On, so deleted data and old locks are kept and billed. The archive needs a "
        message += f"lifecycle rule that deletes by daysSinceNoncurrentTime. {show}"
        yield Check("versioning", "warning", message)
    else:
        message = "On, with a rule for old versions." if settings.versioning_enabled else "Off."
        if seconds := settings.soft_delete_policy.retention_duration_seconds:
            message += f" Soft delete bills what was deleted for {human_duration(seconds)} more."
        yield Check("versioning", "ok", message)
    if any(_deletes_below(bucket.prefix, rule) for rule in deleting):
        message = "A rule deletes archived objects, even a run's only copy. Take the archive out "
        message += f"of it, and set `expire` rules in the config instead. {show}"
        yield Check("lifecycle", "warning", message)
    else:
        yield Check("lifecycle", "ok", "No rule deletes checkpoints.")


def _prefixes(rule: Rule) -> tuple[str, ...]:
    prefixes: Sequence[str] = rule.get("matchesPrefix") or [""]
    return tuple(prefixes)


def _spares_live(rule: Rule) -> bool:
    of_old_versions = rule.keys() & {"daysSinceNoncurrentTime", "noncurrentTimeBefore"}
    return bool(of_old_versions or rule.get("numNewerVersions") or rule.get("isLive") is False)


def _deletes_below(prefix: str, rule: Rule) -> bool:
    if _spares_live(rule) or rule.keys() & {"customTimeBefore", "daysSinceCustomTime"}:
        return False  # ckptflow sets no custom time
    return any(
        prefix.startswith(start) or (start.startswith(prefix) and UPLOADS[:-1] not in start)
        for start in _prefixes(rule)
    )
