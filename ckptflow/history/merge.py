"""Merges what the archive and the disk say now into a run's history. Pure: no I/O, no clock."""

from collections.abc import Sequence

from ckptflow.history.latest import choose_latest
from ckptflow.history.order import arrange
from ckptflow.history.pointers import pointers_in_force, rollback_in_force
from ckptflow.history.times import find_copies, last_activity, time_of
from ckptflow.model.history import ArchiveView, DiskView, History
from ckptflow.model.saves import Save
from ckptflow.model.versions import Presence, Status, Version, sizes_and_mtimes

Rows = dict[str, Version]  # by id


def merge(
    known: History, archive: ArchiveView, disk: DiskView | None, now: float, settle: float
) -> History:
    """The history with order, attempts and the latest set. The disk may be out of sight."""
    rows = _with_archive({version.id: version for version in known.versions}, archive)
    if disk:
        rows = _without_vanished(_with_disk(rows, disk, now, settle), disk)
    pointers, linked = known.pointers, known.linked
    if disk and disk.only is None:
        pointers, linked = tuple(pointer.target for pointer in disk.pointers), disk.linked
    events = {event.id: event for event in [*known.events, *archive.events]}.values()
    return History(
        versions=_with_latest(arrange(rows.values()), archive, disk, known),
        findings=known.findings,
        events=tuple(sorted(events, key=lambda event: (event.occurred_at, event.id))),
        pointers=pointers,
        linked=tuple(sorted({*linked, *archive.linked})),
        first_seen=known.first_seen or (now if disk else None),
        finished_at=archive.finished_at,
    )


def status_of(save: Save, now: float, settle: float) -> Status:
    if save.listed:
        return "broken" if save.problems else "listed"
    if save.checkable and not save.problems:
        return "complete"
    # abs: a file from a clock far ahead must not count as being written until then.
    if abs(now - last_activity(save)) < settle:
        return "writing"
    return "broken" if save.problems else "complete"


def _with_archive(known: Rows, archive: ArchiveView) -> Rows:
    rows = dict(known)
    unarchived = {row.name: row for row in rows.values() if not row.has_manifest}
    for new in archive.uncataloged:
        row = rows.get(new.id)
        early = unarchived.get(new.name)
        if row is None and early and early.id in rows and _became(early, new):
            row = rows.pop(early.id)
        if row and row.status == "complete":
            new = new._replace(
                sequence=row.sequence, saved_at=row.saved_at, time_source=row.time_source
            )
            if row.archived_at == new.archived_at or row.save.files == new.save.files:
                new = new._replace(save=row.save, presence=row.presence)
        rows[new.id] = new
    stored, pins, damage = archive.stored, archive.pinned, archive.damage
    for key, row in rows.items():
        uri = (stored[key] or row.archive_uri) if key in stored else None
        if (uri, key in pins, key in damage) != (row.archive_uri, row.pinned, row.damaged):
            rows[key] = row._replace(archive_uri=uri, pinned=key in pins, damaged=key in damage)
    return rows


def _became(early: Version, archived: Version) -> bool:
    """Whether a row is this same save, cataloged before something else archived it."""
    is_alike = sizes_and_mtimes(early.save) == sizes_and_mtimes(archived.save)
    return early.status == "writing" or is_alike


def _with_disk(known: Rows, disk: DiskView, now: float, settle: float) -> Rows:
    rows, arrivals = dict(known), []
    present, named_only = (Presence(disk.place, True),), (Presence(disk.place, False),)
    for version_id, save in disk.saves:
        row = rows.get(version_id)
        if row is None and save.listed and not save.problems:  # the bulk of a long history
            rows[version_id] = Version(version_id, save, "listed", named_only, *time_of(save))
            continue
        if row and save.listed and not row.save.listed:
            rows[version_id] = row._replace(save=row.save._replace(position=save.position))
            continue
        status = "complete" if row and row.has_manifest else status_of(save, now, settle)
        presence = named_only if save.listed else present
        saved_at, source = time_of(save)
        if row is None or row.status != status or status == "writing":
            row = Version(version_id, save, status, presence, saved_at, source)
            if not save.listed:
                arrivals.append(row)
        elif source == "recorded" and row.time_source != "recorded":
            row = row._replace(saved_at=saved_at, time_source=source)
        elif not row.has_manifest and row.save.step != save.step:
            row = row._replace(saved_at=saved_at, time_source=source, sequence=None)
        rows[version_id] = row._replace(save=save, presence=presence)
    for row in find_copies(arrivals, [row for row in known.values() if row.status == "complete"]):
        rows[row.id] = row._replace(time_source="copied")
    return rows


def _without_vanished(known: Rows, disk: DiskView) -> Rows:
    still_there = disk.here | disk.elsewhere
    gone = [
        row
        for row in known.values()
        if row.on_disk and row.id not in still_there and disk.only in (None, row.name)
    ]
    if not gone:
        return known
    rows = dict(known)
    whole_names = {row.name for row in rows.values() if row.status == "complete"}
    for row in gone:
        if row.status != "writing":
            rows[row.id] = row.off_every_disk()
        elif row.save.staging or row.name in whole_names:
            del rows[row.id]  # a glimpse of another row being renamed, copied or deleted
        else:
            rows[row.id] = row.off_every_disk()._replace(status="listed")
    return rows


def _with_latest(
    versions: Sequence[Version], archive: ArchiveView, disk: DiskView | None, known: History
) -> tuple[Version, ...]:
    pointers = pointers_in_force(versions, archive, disk, known)
    rollback = rollback_in_force(versions, archive, disk)
    group = choose_latest(versions, lambda v: v.on_disk or v.restorable, pointers, rollback)
    latest = {version.id for version in group}
    return tuple(
        v if v.is_latest == (v.id in latest) else v._replace(is_latest=not v.is_latest)
        for v in versions
    )
