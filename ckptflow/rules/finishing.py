"""Whether a run has finished or stalled, and the one plan that clears a finished run's disk."""

from collections.abc import Container, Sequence
from dataclasses import dataclass
from itertools import pairwise

from ckptflow.formats.rules import ends_training
from ckptflow.model.checkpoints import FINAL_MODEL
from ckptflow.model.findings import Finding, finding_on
from ckptflow.model.history import History
from ckptflow.model.versions import Version, by_series, known_saves, newest
from ckptflow.rules.retention import Decision, Reason
from ckptflow.settings import Thresholds
from ckptflow.text import human_duration, human_time

STALL_MINIMUM = 600.0
STALL_FACTOR = 2.0
_RECENT_SAVES = 6
_LONG_IDLE = 10  # save intervals


@dataclass(frozen=True, slots=True)
class Deadline:
    at: float
    last_save: Version
    cadence: float

    def finding(self) -> Finding:
        message = (
            f"no save since {self.last_save.name} at {human_time(self.last_save.saved_at or 0)}; "
            f"the run saved every {human_duration(self.cadence)}"
        )
        return finding_on(self.last_save, "stalled", message, "history")


def next_deadline(
    history: History, thresholds: Thresholds, scheduled: bool, *, sees_disk: bool = True
) -> Deadline | None:
    """When the run will count as stalled; None if it has finished or was never seen alive."""
    saves = _timed_saves(history)
    first_seen = history.first_seen
    if not sees_disk:
        first_seen = min(filter(None, [first_seen, *(v.first_seen for v in saves)]), default=None)
    if not saves or first_seen is None:
        return None
    last = max(saves, key=lambda version: version.saved_at or 0)
    last_at = last.saved_at or 0
    cadence = _cadence(saves)
    if cadence is None or _has_finished(history, last):
        return None
    limits = {"stall_minimum": STALL_MINIMUM, "stall_factor": STALL_FACTOR} | thresholds.given()
    allowance = max(cadence * limits["stall_factor"], cadence + limits["stall_minimum"])
    # A schedule is a request to watch, so a job that hung just before it began still counts.
    long_idle = max(allowance, _LONG_IDLE * cadence) if scheduled else allowance
    if first_seen - last_at > long_idle:
        return None
    lag = 0 if sees_disk else _time_to_the_archive(saves, first_seen)
    return Deadline(last_at + allowance + lag, last, cadence)


def has_finished(history: History) -> bool:
    """Whether its last save ended the training, or it was marked as finished since."""
    saves = _timed_saves(history) or history.versions
    return bool(saves) and _has_finished(history, max(saves, key=lambda v: v.saved_at or 0))


def stopped_short(history: History) -> bool:
    """Its last save says that more steps are planned, which outranks every sign of an end."""
    planned = [v for v in history.versions if v.is_latest or (v.sound and v.checkpoint.final_step)]
    last = newest(planned)
    return bool(last and last.step is not None and last.step < (last.checkpoint.final_step or 0))


def _timed_saves(history: History) -> list[Version]:
    rows = known_saves(history.versions) or history.versions
    timed = (version for version in rows if version.trusted_time is not None)
    return [version for version in timed if version.sound or _is_settling(version)]


def _time_to_the_archive(saves: Sequence[Version], first_seen: float) -> float:
    """The longest that a recent save took. Until then, the archive cannot know of the next."""
    watched = [v for v in saves if v.archived_at and (v.saved_at or 0) > first_seen]
    recent = sorted(watched, key=lambda version: version.saved_at or 0)[-_RECENT_SAVES:]
    return max([0.0, *((v.archived_at or 0) - (v.saved_at or 0) for v in recent)])


def _is_settling(version: Version) -> bool:
    return version.status == "writing" and not version.checkpoint.problems


def _cadence(saves: Sequence[Version]) -> float | None:
    """The usual interval of the series that saved last, among those that have one."""
    cadences = []
    for series in by_series(saves).values():
        recent = series[-_RECENT_SAVES:]
        intervals = sorted(
            (b.saved_at or 0) - (a.saved_at or 0)
            for a, b in pairwise(recent)
            if a.attempt == b.attempt
        )
        if intervals and intervals[len(intervals) // 2] > 0:
            cadences.append((recent[-1].saved_at or 0, intervals[len(intervals) // 2]))
    return max(cadences)[1] if cadences else None


def _has_finished(history: History, last: Version) -> bool:
    if history.finished_at is not None and history.finished_at >= (last.saved_at or 0):
        return True
    if stopped_short(history):
        return False
    # The latest may have been copied here, and then has no time of its own.
    since = (v for v in history.latest if (v.saved_at or 0) >= (last.saved_at or 0))
    for save in (version.checkpoint for version in (last, *since)):
        if save.final_step and save.step is not None and save.step >= save.final_step:
            return True
    has_final_model = any(
        v.name == FINAL_MODEL
        and not v.checkpoint.resumable
        and (v.saved_at or 0) >= (last.saved_at or 0)
        for v in history.versions
    )
    return has_final_model or ends_training(last.checkpoint)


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
            Reason.UNKNOWN: row.is_unknown,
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
            return f"{row.name} may still be being written"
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
        (v.checkpoint.final_step and (v.step or 0) >= v.checkpoint.final_step)
        or (_looks_final(v) and not _is_a_habit(v, saves))
        for v in last
    )


def _looks_final(version: Version) -> bool:
    save = version.checkpoint
    return not save.resumable if save.name == FINAL_MODEL else ends_training(save)


def _is_a_habit(final: Version, saves: Sequence[Version]) -> bool:
    """Some trainers export a model with each save, or have "final" in every name."""
    step, at = final.step, final.saved_at or 0
    earlier = [v for v in saves if v.save_key != final.save_key and (v.saved_at or 0) < at]
    alike = [
        v.saved_at or 0
        for v in filter(_looks_final, earlier)
        if v.name == final.name or (None not in (step, v.step) and v.step != step)
    ]
    return bool(alike) and len({v.step for v in earlier if (v.saved_at or 0) > max(alike)}) < 2


def _precedes(a: Version, b: Version) -> bool:
    """By either witness."""
    return a.arrival < b.arrival or (a.saved_at or 0) < (b.saved_at or 0)
