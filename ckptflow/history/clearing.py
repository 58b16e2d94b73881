"""`prune --finished`: the one plan in which even a run's last good save leaves the disk."""

from collections.abc import Container, Sequence

from ckptflow.formats.rules import ends_training
from ckptflow.history.retention import Decision, Reason
from ckptflow.history.stall import has_finished, stopped_short
from ckptflow.model.history import History
from ckptflow.model.saves import FINAL_MODEL
from ckptflow.model.versions import Version

RESUMED = "resumed"  # the event of a finished run that a job went on with


def clear_if_finished(
    history: History, decisions: Sequence[Decision], linked: Container[str]
) -> list[Decision]:
    """`decisions` are those of the other rules, which hold for a run that cannot be cleared.

    `linked` has the names that links from outside the run lead to.
    """
    if obstacle := _obstacle(history, decisions):
        return [
            Decision(row, keep, obstacle if reason is Reason.NO_RULE else reason)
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
        cleared.append(Decision(row, bool(reasons), reasons or Reason.FINISHED))
    # The latest goes last, so that a prune which is killed leaves a folder that can be resumed.
    return sorted(cleared, key=lambda decision: decision.version.is_latest)


def _obstacle(history: History, decisions: Sequence[Decision]) -> str | None:
    if reason := why_unfinished(history):
        return reason
    if history.rivals or any(finding.kind == "rolled_back" for finding in history.open_findings):
        return "the run is rolled back, or has two writers"
    for row, _, _ in decisions:
        if row.status == "writing":
            return f"{row.name} is being written"
        if row.status == "complete" and not row.restorable:
            return f"{row.name} is not safely archived"
    return None


def why_unfinished(history: History) -> str | None:
    """Stricter than `has_finished`, which only has to spare a run the alarm of a stall."""
    marked_at, latest = history.finished_at or 0, {version.id for version in history.latest}
    if not (has_finished(history) and (_is_marked(history) or _shows_its_end(history))):
        return "the run has not finished"
    resumes = (e for e in history.events if e.action == RESUMED and e.version in latest)
    if any(event.occurred_at > marked_at for event in resumes):
        return "the run was resumed after it had finished"
    return None


def _is_marked(history: History) -> bool:
    """A save that was first seen after the mark undoes it, whatever time its files have."""
    if (marked_at := history.finished_at) is None:
        return False
    saves = [version for version in history.versions if version.sound]
    known = {version.save_key for version in saves if (version.first_seen or 0) <= marked_at}
    return all(v.save_key in known and (v.trusted_time or 0) <= marked_at for v in saves)


def _shows_its_end(history: History) -> bool:
    if stopped_short(history):
        return False
    saves, latest = [version for version in history.versions if version.sound], history.latest
    last = (v for v in saves if v.is_latest or not any(_precedes(v, each) for each in latest))
    return any(
        (v.save.final_step and (v.save.step or 0) >= v.save.final_step)
        or (_looks_final(v) and not _is_a_habit(v, saves))
        for v in last
    )


def _looks_final(version: Version) -> bool:
    save = version.save
    return not save.resumable if save.name == FINAL_MODEL else ends_training(save)


def _is_a_habit(final: Version, saves: Sequence[Version]) -> bool:
    """Some trainers export a model with each save, or have "final" in every name."""
    step, at = final.save.step, final.saved_at or 0
    earlier = [v for v in saves if v.save_key != final.save_key and (v.saved_at or 0) < at]
    alike = [
        v.saved_at or 0
        for v in filter(_looks_final, earlier)
        if v.name == final.name or (None not in (step, v.save.step) and v.save.step != step)
    ]
    return bool(alike) and len({v.save.step for v in earlier if (v.saved_at or 0) > max(alike)}) < 2


def _precedes(a: Version, b: Version) -> bool:
    """By either witness."""
    return a.arrival < b.arrival or (a.saved_at or 0) < (b.saved_at or 0)
