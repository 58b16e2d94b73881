"""Which state of a run's unknown files a job goes on with, and which states are superseded."""

from collections.abc import Sequence
from itertools import pairwise

from ckptflow.model.history import ArchiveView, DiskView, History
from ckptflow.model.starts import Start
from ckptflow.model.versions import Group, Version

STATES_KEPT = 3
_DYING = 5.0  # seconds between a job's last write and the notice of its end
_VARIES_BY = 0.9  # a file whose size is not fixed may shrink so much from one state to the next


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
    had, has = _sizes(earlier[-1]), _sizes(last)
    lacks_some = has.keys() < had.keys()
    if (lacks_some and is_foreign) or (not last.stored and (is_foreign or lacks_some)):
        return True
    return not (last.is_accepted or _was_outlived(last, start)) and looks_cut_short(
        last, earlier[-3:]
    )


def _was_outlived(row: Version, start: Start) -> bool:
    """Whether its job is known to have finished writing it."""
    if start.end and start.end.by != "vanished":
        return start.end.by == "finished" or start.end.at > row.source_time + _DYING
    return start.lease is not None and row.stored


def _sizes(row: Version) -> dict[str, int]:
    files = [file for file in row.checkpoint.files if file.role != "other"]
    return {file.path: file.size or 0 for file in files or row.checkpoint.files}


def looks_cut_short(last: Version, earlier: Sequence[Version]) -> bool:
    """A file is shorter than it has been, or lags behind those that it was always written with."""
    now = {file.path: file for file in last.checkpoint.files}
    before = [{file.path: file for file in row.checkpoint.files} for row in earlier]
    usual = set(_sizes(earlier[-1])).intersection(now, *before)
    for path in usual:
        sizes = {files[path].size or 0 for files in before}
        is_fixed = len(sizes) == 1 < len(before)
        if (now[path].size or 0) < min(sizes) * (1 if is_fixed else _VARIES_BY):
            return True
    steps, usual = [*pairwise(before)], {path for path in usual if "best" not in path.lower()}
    always = {p for p in usual if steps and all(a[p].mtime_ns != b[p].mtime_ns for a, b in steps)}
    return len({now[path].mtime_ns == before[-1][path].mtime_ns for path in always}) == 2


def superseded(history: History) -> set[str]:
    """All but the last few of each job, and those that a person or a disk still has a use for."""
    by_job: dict[int, list[Version]] = {}
    for row in (each for each in _states(history) if each.restorable and not each.is_bad):
        by_job.setdefault(row.job, []).append(row)
    old = (row for rows in by_job.values() for row in rows[:-STATES_KEPT])
    return {row.id for row in old if not (row.pinned or row.on_disk)}
