"""How the folders of a run stand to it and to each other. Each reports what it holds.

A folder continues a run if it is a directory that the run knows, or shares a save with it. Any
other folder with saves brings a new job. Two folders that save at the same time are rivals.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from hashlib import blake2b
from itertools import combinations, groupby, pairwise
from operator import attrgetter

from ckptflow.history.times import time_of
from ckptflow.model.health import stamp_of
from ckptflow.model.history import ArchiveView, DiskView, FolderReport, Sighting
from ckptflow.model.saves import FINAL_MODEL, Checkpoint, FolderId
from ckptflow.model.versions import Place, Version, fullest_versions, sizes_and_mtimes
from ckptflow.sources.uris import is_uri

_ACTIVE_FOLDERS = 16  # only the newest can be rivals
_SAVES_UNTIL_STOPPED = 3


def is_same_directory(a: FolderId | None, b: FolderId | None, same_host: bool) -> bool:
    return bool(a and b and a.key == b.key and (same_host or a.machine == b.machine))


def newest_arrival(versions: Iterable[Version]) -> int:
    return max((v.arrival or 0 for v in versions if v.status == "complete"), default=0)


def recency(version: Version) -> tuple[int, int]:
    """A rough order, for versions that have not been merged."""
    return 0 if version.outvoted else version.arrival or 0, version.save.step or 0


def newest_job(versions: Iterable[Version]) -> int:
    """The one that began last, unless arrivals and times agree that another has outlasted it."""
    ends: dict[int, tuple[int, float]] = {}
    for version in (each for each in versions if each.sound):
        arrival, time = ends.get(version.job, (0, 0))
        ends[version.job] = max(arrival, version.arrival or 0), max(time, version.trusted_time or 0)
    newest = max(ends, default=0)
    for job in sorted(ends, reverse=True):
        if ends[job][0] > ends[newest][0] and ends[job][1] > ends[newest][1] > 0:
            newest = job
    return newest


def steps_go_on(earlier: Iterable[Checkpoint], later: Iterable[Checkpoint]) -> bool:
    before, after = ([s.step for s in saves if s.step is not None] for saves in (earlier, later))
    return bool(before and after) and min(after) > max(before)


def own_report(
    disk: DiskView, versions: Sequence[Version], reports: Sequence[FolderReport]
) -> FolderReport:
    """What this folder should report. `versions` are those known before it was looked at."""
    place, found = disk.place, dict(disk.saves)
    telling, amended = telling_versions(versions), set(disk.amended.values())
    shared = [v for v in telling if v.id in found and _is_same_save(v, found[v.id])]
    shared += [version for version in telling if version.id in amended]
    last = _last_report(disk, reports)
    job = _known_job(disk, last, shared, versions, reports)
    has_saves = any(map(_is_own_save, found.values()))
    jobs = {version.job for version in versions if version.sound}
    if job is None and has_saves:
        job = _new_job(disk, versions, reports)
    is_known = job is not None
    if job is None:  # an empty folder goes on with what was there before, else with the newest job
        job = last.job if last and last.job in jobs else newest_job(versions)
    if last is None or (is_known and last.job != job):
        last = FolderReport(_new_writer(place, job, reports), place)
    foreign = (version for version in shared if version.writer != last.writer)
    held = frozenset(disk.here)
    if disk.only:  # the others were not looked at
        held |= last.versions - {v.id for v in versions if v.name == disk.only}
    took_over = max(last.took_over, newest_arrival(foreign))
    folder_id = disk.folder_id if is_known else None
    return last._replace(
        place=place, folder_id=folder_id, job=job, versions=held, took_over=took_over
    )


def with_sightings(report: FolderReport, versions: Iterable[Version]) -> FolderReport:
    """So that every process, also after a kill, gives a save that is not stored one arrival."""
    held = [v for v in versions if v.id in report.versions and v.status == "complete"]
    sightings = {
        v.id: Sighting(v.id, stamp_of(v.save), v.arrival, v.outvoted)
        for v in held
        if v.arrival and v.writer == report.writer and not v.has_manifest
    }
    # The later ones are from a process that has scanned since this one did.
    newest = newest_arrival(held)
    kept = (s for s in report.sightings if s.version in report.versions or s.arrival >= newest > 0)
    sightings = {each.version: each for each in kept} | sightings
    return report._replace(sightings=frozenset(sightings.values()))


def _is_own_save(save: Checkpoint) -> bool:
    return not save.problems and not _may_be_a_start(save)


def _may_be_a_start(save: Checkpoint) -> bool:
    """A save of step 0, or a model alone at the root, may be what many jobs start from."""
    is_untrained = save.step == 0 and save.step_kind != "epoch"
    return is_untrained or (save.name == FINAL_MODEL and save.resumable is False)


def telling_versions(versions: Sequence[Version]) -> Sequence[Version]:
    """Those that only this run can have: not what was there before it trained."""
    starts = [version for version in versions if _may_be_a_start(version.save)]
    trained = [v.saved_at or 0 for v in versions if _is_own_save(v.save)] if starts else []
    if not trained:
        return versions
    before = {v.id for v in starts if v.save.step == 0 or (v.saved_at or 0) <= min(trained)}
    return [version for version in versions if version.id not in before]


def _is_same_save(known: Version, save: Checkpoint) -> bool:
    """Without hashes, a version stands for any save of its name and sizes."""
    stamps_agree = save.listed or sizes_and_mtimes(known.save) == sizes_and_mtimes(save)
    return known.sound and (known.has_manifest or known.save.listed or stamps_agree)


def _is_at(report: FolderReport, disk: DiskView) -> bool:
    return is_same_directory(report.folder_id, disk.folder_id, report.place.host == disk.place.host)


def _last_report(disk: DiskView, reports: Sequence[FolderReport]) -> FolderReport | None:
    """That of the same directory, else that of the same place."""
    mine = [each for each in reports if _is_at(each, disk) or each.place == disk.place]
    return max(mine, key=lambda each: (_is_at(each, disk), each.seen), default=None)


def _known_job(
    disk: DiskView,
    last: FolderReport | None,
    shared: Sequence[Version],
    versions: Sequence[Version],
    reports: Sequence[FolderReport],
) -> int | None:
    is_sure = disk.folder_id is not None and disk.folder_id.is_sure
    if last and is_sure and _is_at(last, disk):
        return last.job
    if shared:
        return max(shared, key=lambda version: version.arrival or 0).job
    sound = [version for version in versions if version.sound]
    if not sound:
        return 0
    # Where directories cannot be told apart, the same path counts if the steps go on.
    if last and not is_sure:
        before = [version for version in sound if version.job == last.job]
    elif not any(report.place.path == disk.place.path for report in reports):
        before = [v for v in sound if not v.writer and v.place.path == disk.place.path]
        born_at = disk.folder_id.born_at if disk.folder_id else None
        if 0 < max((v.first_seen or 0 for v in before), default=0) < (born_at or 0):
            return None  # an earlier release saw them, in a directory that was there before this
    else:
        return None
    saves = [save for _, save in disk.saves]
    goes_on = disk.folder_id is None or steps_go_on((v.save for v in before), saves)
    if is_uri(disk.place.path):  # or each save over a file without a step would be a new job
        stepless = {version.name for version in before if version.save.step is None}
        goes_on = goes_on or (bool(saves) and all(save.name in stepless for save in saves))
    return before[-1].job if before and goes_on else None


def _new_job(disk: DiskView, versions: Sequence[Version], reports: Sequence[FolderReport]) -> int:
    """It comes after the others, unless steps and times agree that it came before them all."""
    jobs = {version.job for version in versions} | {report.job for report in reports}
    saves, known = [save for _, save in disk.saves], [v for v in versions if v.sound]
    newest = max(time_of(save)[0] or math.inf for save in saves)
    is_earlier = (
        all(report.place.path != disk.place.path for report in reports)
        and steps_go_on(saves, (version.save for version in known))
        and all(newest < (version.trusted_time or 0) for version in known)
    )
    return min(jobs) - 1 if is_earlier else max(jobs) + 1


def _new_writer(place: Place, job: int, reports: Sequence[FolderReport]) -> str:
    taken, number = {report.writer for report in reports}, 0
    while True:
        text = repr((*place, job, number)).encode(errors="backslashreplace")
        if (writer := blake2b(text, digest_size=6).hexdigest()) not in taken:
            return writer
        number += 1


def current_reports(archive: ArchiveView, disk: DiskView | None) -> list[FolderReport]:
    """The archive's, with the scanned folder's own last, in the place of what it replaces."""
    if disk is None or (own := disk.report) is None:
        return list(archive.folders)
    return [*(r for r in archive.folders if r.writer != own.writer and r.place != own.place), own]


def left_behind(reports: Sequence[FolderReport], versions: Iterable[Version]) -> set[str]:
    """Folders that have not reported since the run was resumed elsewhere and saved again."""
    if len(reports) < 2:
        return set()
    newest: dict[str, int] = {}
    for version in versions:
        if version.status == "complete":
            newest[version.writer] = max(newest.get(version.writer, 0), version.arrival or 0)
    heirs = [each for each in reports if newest.get(each.writer, 0) > each.took_over]
    return {
        report.writer
        for report in reports
        if any(heir.writer != report.writer and heir.took_over >= report.seen for heir in heirs)
    }


def rivals_of(
    reports: Sequence[FolderReport], versions: Iterable[Version], finished_at: float | None
) -> list[FolderReport]:
    """The folders that save into the run at the same time as another."""
    if len(reports) < 2:
        return []
    saves = fullest_versions(v for v in versions if v.writer and v.status == "complete")
    saves = [version for version in saves if (version.first_seen or 0) > (finished_at or 0)]
    saves.sort(key=lambda version: version.arrival or 0)
    by_writer: dict[str, list[Version]] = {}
    for version in saves:
        by_writer.setdefault(version.writer, []).append(version)
    active = [
        r for r in reports if r.writer in by_writer and not _has_stopped(by_writer[r.writer], saves)
    ]
    active.sort(key=lambda report: by_writer[report.writer][-1].arrival or 0)
    rivals: dict[str, FolderReport] = {}
    for a, b in combinations(active[-_ACTIVE_FOLDERS:], 2):
        handed_over = max(a.took_over, b.took_over)
        of_a, of_b = (
            [v for v in by_writer[r.writer] if (v.arrival or 0) > handed_over] for r in (a, b)
        )
        if of_a and of_b and _overlap(of_a, of_b):
            rivals |= {a.writer: a, b.writer: b}
    return sorted(rivals.values(), key=lambda report: report.place)


def _overlap(a: Sequence[Version], b: Sequence[Version]) -> bool:
    """Whether two of arrivals, times and steps overlap, or the folders took turns twice."""

    def in_this(value: Callable[[Version], float | None]) -> bool:
        xs, ys = ([x for v in rows if (x := value(v)) is not None] for rows in (a, b))
        return bool(xs and ys) and min(xs) <= max(ys) and min(ys) <= max(xs)

    arrivals, times, steps = (in_this(attrgetter(n)) for n in ("arrival", "time", "save.step"))
    # What a dead host had not uploaded arrives late, all at once, amid the steps that were redone.
    is_backlog = any(len({version.arrival for version in rows}) == 1 for rows in (a, b))
    turns = groupby(v.writer for v in sorted([*a, *b], key=lambda v: v.arrival or 0))
    return arrivals + times + (steps and (times or not is_backlog)) >= 2 or len(list(turns)) >= 4


def _has_stopped(own: Sequence[Version], saves: Sequence[Version]) -> bool:
    """Whether others have saved several times since, for several of its own intervals."""
    later = [version for version in saves if (version.arrival or 0) > (own[-1].arrival or 0)]
    if len({version.arrival for version in later}) < _SAVES_UNTIL_STOPPED:
        return False
    # Each span is measured on one folder's clock.
    times = [version.saved_at or 0 for version in own[-10:]]
    interval = max((b - a for a, b in pairwise(times)), default=0)
    since = [version.saved_at or 0 for version in later if version.writer == later[-1].writer]
    return max(since) - min(since) >= _SAVES_UNTIL_STOPPED * interval


def within_reach(
    versions: Sequence[Version], disk: DiskView | None, rivals: Sequence[FolderReport]
) -> Sequence[Version]:
    """The versions that a folder may resume from: not a rival's, and not an unrelated job's."""
    if disk is None or (own := disk.report) is None:
        newest = newest_job(versions) if len({version.job for version in versions}) > 1 else None
        return versions if newest is None else [v for v in versions if v.job <= newest]
    if any(rival.writer == own.writer for rival in rivals):
        here = disk.here
        versions = [
            v
            for v in versions
            if v.id in here or v.writer == own.writer or (v.arrival or 0) <= own.took_over
        ]
    jobs = {version.job for version in versions}
    if jobs <= {own.job}:
        return versions

    def saves_of(job: int) -> list[Checkpoint]:
        return [version.save for version in versions if version.job == job and version.sound]

    def places_of(job: int) -> set[Place]:
        return {place for v in versions if v.job == job for place, _ in v.presence}

    reach = {own.job}
    for job in sorted(jobs):
        # A job that merely took over this one's path did not go on from it.
        is_apart = job > own.job and places_of(own.job).isdisjoint(places_of(job))
        if is_apart and steps_go_on(saves_of(max(reach)), saves_of(job)):
            reach.add(job)
    return [version for version in versions if version.job in reach]
