"""`prune --finished`: the one plan in which even a run's last good save leaves the disk."""

from collections.abc import Container, Sequence

from ckptflow.history.retention import Decision
from ckptflow.history.stall import has_finished
from ckptflow.model.history import History

HAS_FINISHED = "the run has finished"


def clear_if_finished(
    history: History, decisions: Sequence[Decision], linked: Container[str]
) -> list[Decision]:
    """`decisions` are those of the other rules, which hold for a run that cannot be cleared.

    `linked` has the names that links from outside the run lead to.
    """
    if obstacle := _obstacle(history, decisions):
        return [
            Decision(row, keep, obstacle if reason == "no rule was given" else reason)
            for row, keep, reason in decisions
        ]
    cleared = []
    for row, _, _ in decisions:
        checks = {
            "pinned": row.pinned,
            "a link leads to it": row.name in linked,
            row.status: row.status != "complete",
        }
        reasons = ", ".join(reason for reason, applies in checks.items() if applies)
        cleared.append(Decision(row, bool(reasons), reasons or HAS_FINISHED))
    # The latest goes last, so that a prune which is killed leaves a folder that can be resumed.
    return sorted(cleared, key=lambda decision: decision.version.is_latest)


def _obstacle(history: History, decisions: Sequence[Decision]) -> str | None:
    if not has_finished(history):
        return "the run has not finished"
    if any(finding.kind in ("two_writers", "rolled_back") for finding in history.open_findings):
        return "the run is rolled back, or has two writers"
    for row, _, _ in decisions:
        if row.status == "writing":
            return f"{row.name} is being written"
        if row.status == "complete" and not row.restorable:
            return f"{row.name} is not safely archived"
    return None
