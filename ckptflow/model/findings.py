"""Something that a check noticed about a run or one of its versions."""

from dataclasses import dataclass
from typing import Literal

from ckptflow.model.versions import Version

Severity = Literal["info", "warning", "error"]
# What raised a finding, and so what alone may resolve it.
Origin = Literal["disk", "archive", "history", "suite"]

WORST_FIRST = {"error": 0, "warning": 1, "info": 2}
OF_HEALTH = ("bad_values", "suspect_values", "loss_spike")  # one for each stretch of sick saves
SEVERITIES: dict[str, Severity] = {
    "cadence_change": "info",
    "off_cadence": "info",
    "bad_state_file": "warning",
    "dangling_pointer": "warning",
    "deleted_unarchived": "warning",
    "disk_filling": "warning",
    "loss_spike": "warning",
    "metric_missing": "warning",
    "name_taken": "warning",
    "nonfinite_metric": "warning",
    "overwritten": "warning",
    "rank_lag": "warning",
    "rolled_back": "warning",
    "run_replaced": "warning",
    "saves_missed": "warning",
    "size_change": "warning",
    "source_absent": "warning",
    "step_reset": "warning",
    "suspect_values": "warning",
    "timestamp_backwards": "warning",
    "timestamp_gap": "warning",
    "unrecognised": "warning",
    "bad_values": "error",
    "corrupt": "error",
    "lfs_pointer": "error",
    "missing_file": "error",
    "resume_ignored": "error",
    "stalled": "error",
    "truncated": "error",
    "two_writers": "error",
    "unreadable": "error",
    "upload_failed": "error",
}


@dataclass(frozen=True, slots=True, kw_only=True)
class Finding:
    series: str | None
    name: str | None
    version: str | None
    step: int | None
    kind: str
    message: str
    origin: Origin
    severity: Severity = "warning"
    lost_seconds: float | None = None
    occurred_at: float | None = None
    first_seen: float | None = None
    resolved_at: float | None = None
    acknowledged_at: float | None = None  # people are no longer told of it, but it still holds

    @property
    def key(self) -> tuple[str | None, str, str | None, str | None]:
        return self.series, self.kind, self.name, self.version


def finding_on(
    version: Version, kind: str, message: str, origin: Origin, lost_seconds: float | None = None
) -> Finding:
    return Finding(
        series=version.series,
        name=version.name,
        version=version.id,
        step=version.step,
        kind=kind,
        message=message,
        origin=origin,
        lost_seconds=lost_seconds,
        occurred_at=version.time,
    )


def about_run(name: str | None, kind: str, message: str, origin: Origin) -> Finding:
    return Finding(
        series=None, name=name, version=None, step=None, kind=kind, message=message, origin=origin
    )
