"""Which folder of a run this is, and which folders hold each version."""

from collections.abc import Container, Iterable, Mapping, Sequence
from hashlib import blake2b
from itertools import count
from operator import attrgetter

from ckptflow.lineage.writers import taken_over
from ckptflow.model.checkpoints import FINAL_MODEL, Checkpoint, FolderId
from ckptflow.model.health import stamp_of
from ckptflow.model.history import ArchiveView, DiskView, FolderReport, Sighting
from ckptflow.model.starts import Start
from ckptflow.model.versions import (
    Place,
    Presence,
    Version,
    newest_arrival,
    sizes_and_mtimes,
)


def is_same_directory(a: FolderId | None, b: FolderId | None, same_host: bool) -> bool:
    return bool(a and b and a.key == b.key and (same_host or a.machine == b.machine))


def recency(version: Version) -> tuple[int, int]:
    """A rough order, for versions that have not been merged."""
    return version.arrival, version.step or 0


def steps_go_on(earlier: Iterable[Checkpoint], later: Iterable[Checkpoint]) -> bool:
    before, after = ([s.step for s in saves if s.step is not None] for saves in (earlier, later))
    return bool(before and after) and min(after) > max(before)


def own_report(disk: DiskView, versions: Sequence[Version], archive: ArchiveView) -> FolderReport:
    """What this folder should report. `versions` are those known before it was looked at."""
    mine = (each for each in archive.folders if _is_of(each, disk, archive.starts))
    last = max(mine, key=lambda each: (each.folder_id == disk.folder_id, each.seen), default=None)
    # Saves from before folders reported count as those of the first folder at their place.
    taken = {row.writer for row in versions if row.arrival}
    taken |= {each.writer for each in archive.folders}
    # An inferred start is written before its folder's first report, which a kill may have left out.
    taken |= {start.writer for start in archive.starts if not start.is_inferred}
    last = last or FolderReport(new_writer(disk.place, taken), disk.place)
    held = frozenset(disk.here)
    if disk.only:  # the others were not looked at
        held |= last.versions - {v.id for v in versions if v.name == disk.only}
    return last._replace(place=disk.place, folder_id=disk.folder_id, versions=held)


def _is_of(report: FolderReport, disk: DiskView, starts: Sequence[Start]) -> bool:
    """The same directory or, where nothing tells directories apart, the same place."""
    then, now = report.folder_id, disk.folder_id
    if is_same_directory(then, now, report.place.host == disk.place.host):
        return True
    if then is None and not report.versions:  # its job was yet to make it, on any host
        return report.place.path == disk.place.path
    if report.place != disk.place:
        return False
    own = [start for start in starts if start.writer == report.writer]
    last = max(own, key=attrgetter("order"), default=None)
    is_made_anew = last and last.by == "exec" and not last.end and report.seen <= last.seen
    return (
        bool(is_made_anew)
        or not disk.checkpoints
        or not (then and now and then.is_sure and now.is_sure)
    )


def shared_saves(disk: DiskView, versions: Sequence[Version]) -> list[Version]:
    """Those that the folder holds, and that show it to belong to this run."""
    found, amended = dict(disk.checkpoints), set(disk.amended.values())
    return [
        row
        for row in telling_versions(versions)
        if row.id in amended or (row.id in found and _is_same_save(row, found[row.id]))
    ]


def with_sightings(report: FolderReport, versions: Iterable[Version]) -> FolderReport:
    """So that every process, also after a kill, gives a save that is not stored one start."""
    held = [v for v in versions if v.id in report.versions and not v.checkpoint.problems]
    sightings = {
        v.id: Sighting(v.id, stamp_of(v.checkpoint), v.arrival, v.start)
        for v in held
        if v.writer == report.writer and not v.has_manifest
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
    return is_untrained or save.is_unknown or (save.name == FINAL_MODEL and save.resumable is False)


def telling_versions(versions: Sequence[Version]) -> Sequence[Version]:
    """Those that only this run can have: not what was there before it trained."""
    starts = [version for version in versions if _may_be_a_start(version.checkpoint)]
    trained = [v.saved_at or 0 for v in versions if _is_own_save(v.checkpoint)] if starts else []
    if not trained:
        return versions
    before = {
        v.id for v in starts if v.step == 0 or v.is_unknown or (v.saved_at or 0) <= min(trained)
    }
    return [version for version in versions if version.id not in before]


def _is_same_save(known: Version, save: Checkpoint) -> bool:
    """Without hashes, a version stands for any save of its name and sizes."""
    stamps_agree = save.listed or sizes_and_mtimes(known.checkpoint) == sizes_and_mtimes(save)
    return known.sound and (known.has_manifest or known.checkpoint.listed or stamps_agree)


def new_writer(place: Place, taken: Container[str] = ()) -> str:
    texts = (repr((*place, number)).encode(errors="backslashreplace") for number in count())
    writers = (blake2b(text, digest_size=6).hexdigest() for text in texts)
    return next(writer for writer in writers if writer not in taken)


def current_reports(archive: ArchiveView, disk: DiskView | None) -> list[FolderReport]:
    """The archive's, with the scanned folder's own last, in the place of what it replaces."""
    if disk is None or (own := disk.report) is None:
        return list(archive.folders)
    return [*(r for r in archive.folders if r.writer != own.writer and r.place != own.place), own]


def left_behind(
    reports: Sequence[FolderReport], starts: Iterable[Start], versions: Iterable[Version]
) -> set[str]:
    """Folders that have not reported since the run was resumed elsewhere and saved again."""
    if len(reports) < 2:
        return set()
    rows = {row.id: row for row in versions}
    saved = {row.start for row in rows.values() if row.status == "complete"}
    heirs = [(s.writer, taken_over(s, rows.get)) for s in starts if s.id in saved]
    return {
        report.writer
        for report in reports
        if any(writer != report.writer and 0 < seen >= report.seen for writer, seen in heirs)
    }


_PLACES_KEPT = 4  # of those that no longer hold it


def with_presence(
    known: Mapping[str, Version],
    archive: ArchiveView,
    disk: DiskView | None,
    starts: Sequence[Start],
) -> dict[str, Version]:
    if disk is None and not archive.folders:
        return dict(known)
    reports = current_reports(archive, disk)
    holders = _holders(reports, left_behind(reports, starts, known.values()), disk)
    reported = {report.place.path for report in reports}
    writers = {report.writer for report in archive.folders}
    rows, gone = dict(known), []
    for row in known.values():
        if not (row.on_disk or row.id in holders):
            continue
        places = holders.get(row.id, [])
        if not places and row.writer not in writers and _may_remain(row, disk, reported):
            continue
        earlier = tuple(Presence(place, False) for place, _ in row.presence if place not in places)
        presence = (*earlier[-_PLACES_KEPT:], *(Presence(place, True) for place in places))
        if presence != row.presence:
            rows[row.id] = row._replace(presence=presence)
            gone += [] if places or row.status != "writing" else [rows[row.id]]
    whole_names = {row.name for row in rows.values() if row.status == "complete"} if gone else ()
    for row in gone:
        if row.checkpoint.staging or row.name in whole_names:
            del rows[row.id]  # a glimpse of another row being renamed, copied or deleted
        else:
            rows[row.id] = row._replace(status="listed")
    return rows


def _holders(
    reports: Sequence[FolderReport], behind: Container[str], disk: DiskView | None
) -> dict[str, list[Place]]:
    holders: dict[str, list[Place]] = {}
    for report in reports:
        held = report.versions
        if disk is None:
            held = frozenset() if report.writer in behind else held
        elif report is not disk.report and (
            report.writer in behind or report.place.host == disk.place.host
        ):
            held &= disk.elsewhere
        for version_id in held:
            holders.setdefault(version_id, []).append(report.place)
    return holders


def _may_remain(row: Version, disk: DiskView | None, reported: Container[str]) -> bool:
    """For a version whose folder has not reported."""
    if disk and (row.id in disk.elsewhere or disk.only not in (None, row.name)):
        return True
    return disk is None and row.place.path not in reported
