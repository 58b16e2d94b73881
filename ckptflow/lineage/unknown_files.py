"""Which state of a run's unknown files a job goes on with, and which states are superseded."""

from collections.abc import Sequence

from ckptflow.lineage.cut_short import sign_of_a_cut, state_in
from ckptflow.model.history import ArchiveView, DiskView, History
from ckptflow.model.versions import Group, Version

STATES_KEPT = 3


def current_state(
    history: History, archive: ArchiveView, disk: DiskView | None, chosen: Group
) -> Version | None:
    """The one that belongs with the `chosen` save, if there is any."""
    here = disk.here if disk else set()
    rows = [v for v in _states(history) if v.restorable or v.id in here]
    rows = [row for row in rows if not (row.is_bad or (chosen and row.job != chosen[0].job))]
    if chosen and (not rows or _were_deleted(history, archive, chosen[0], here)):
        return None
    until = _time_of_the_next(history, chosen[0]) if chosen else None
    rows = [row for row in rows if until is None or (row.saved_at or 0) < until] or rows[:1]
    while len(rows) > 1 and _is_no_progress(history, rows):
        rows.pop()
    if rows and disk and disk.report and rows[-1].writer == disk.report.writer and until is None:
        # Only a person puts an older state back into the folder that has made the newest.
        return next((row for row in rows if row.id in here), rows[-1])
    return rows[-1] if rows else None


def _states(history: History) -> list[Version]:
    """Oldest first. One that is being written counts, since nothing can show that it is whole."""
    rows = (row for row in history.versions if row.is_unknown)
    return [row for row in rows if row.status in ("complete", "writing")]


def _were_deleted(history: History, archive: ArchiveView, save: Version, here: set[str]) -> bool:
    """Whether the save's folder had no such files when it was last seen."""
    rows = {row.id: row for row in history.versions}
    if any(rows[each].is_unknown for each in here):
        return False
    reports = [each for each in archive.folders if each.writer == save.writer and each.versions]
    return any(all(v in rows and not rows[v].is_unknown for v in r.versions) for r in reports)


def _time_of_the_next(history: History, save: Version) -> float | None:
    """If the job goes back behind a later save: halfway to that."""
    later = (v for v in history.versions if v.series == save.series and v.turn > save.turn)
    times = [v.saved_at or 0 for v in later if v.standing.save != save.standing.save]
    return (min(times) + (save.saved_at or 0)) / 2 if times else None


def _is_no_progress(history: History, rows: Sequence[Version]) -> bool:
    """Whether the last of them is only what a new folder was set up with, or was cut short."""
    *earlier, last = rows
    start = next(start for start in history.starts if start.id == last.start)
    is_foreign = start.writer != last.writer and not (
        start.is_launch and last.place.path.startswith(f"{start.place.path}/")
    )
    lacks_some = state_in(last).keys() < state_in(earlier[-1]).keys()
    if (lacks_some and is_foreign) or (not last.stored and (is_foreign or lacks_some)):
        return True
    return not last.is_accepted and bool(sign_of_a_cut(last, earlier, history))


def superseded(history: History) -> set[str]:
    """All but the last few of each job, and those that a person or a disk still has a use for."""
    by_job: dict[int, list[Version]] = {}
    for row in (each for each in _states(history) if each.restorable and not each.is_bad):
        by_job.setdefault(row.job, []).append(row)
    old = (row for rows in by_job.values() for row in rows[:-STATES_KEPT])
    return {row.id for row in old if not (row.pinned or row.on_disk)}
