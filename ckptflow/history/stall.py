"""When a run is overdue by its own cadence."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from ckptflow.formats.rules import ends_training
from ckptflow.model.findings import Finding, finding_on
from ckptflow.model.history import History
from ckptflow.model.saves import FINAL_MODEL
from ckptflow.model.versions import Version, by_series, newest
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
    planned = [v for v in history.versions if v.is_latest or (v.sound and v.save.final_step)]
    last = newest(planned)
    return bool(
        last and last.save.step is not None and last.save.step < (last.save.final_step or 0)
    )


def _timed_saves(history: History) -> list[Version]:
    timed = (version for version in history.versions if version.trusted_time is not None)
    return [version for version in timed if version.sound or _is_settling(version)]


def _time_to_the_archive(saves: Sequence[Version], first_seen: float) -> float:
    """The longest that a recent save took. Until then, the archive cannot know of the next."""
    watched = [v for v in saves if v.archived_at and (v.saved_at or 0) > first_seen]
    recent = sorted(watched, key=lambda version: version.saved_at or 0)[-_RECENT_SAVES:]
    return max([0.0, *((v.archived_at or 0) - (v.saved_at or 0) for v in recent)])


def _is_settling(version: Version) -> bool:
    return version.status == "writing" and not version.save.problems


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
    for save in (version.save for version in (last, *since)):
        if save.final_step and save.step is not None and save.step >= save.final_step:
            return True
    has_final_model = any(
        v.name == FINAL_MODEL and not v.save.resumable and (v.saved_at or 0) >= (last.saved_at or 0)
        for v in history.versions
    )
    return has_final_model or ends_training(last.save)
