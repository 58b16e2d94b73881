"""Which folders hold each version, from their reports and from what a scan can see."""

from collections.abc import Container, Mapping, Sequence

from ckptflow.lineage.folders import current_reports, left_behind
from ckptflow.model.history import ArchiveView, DiskView, FolderReport
from ckptflow.model.starts import Start
from ckptflow.model.versions import Place, Presence, Version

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
        if row.save.staging or row.name in whole_names:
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
