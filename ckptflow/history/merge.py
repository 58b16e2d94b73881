"""Merges what the archive and the disk say now into a run's history. Pure: no I/O, no clock."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

from ckptflow.history.folders import own_report
from ckptflow.history.health import with_health
from ckptflow.history.order import Occasion, arrange
from ckptflow.history.pointers import latest_for_folder, pointers_in_force
from ckptflow.history.presence import with_presence
from ckptflow.history.rollbacks import known_rollbacks, predates
from ckptflow.history.slimming import with_rest_of_slimmed_saves
from ckptflow.history.times import find_copies, quiet_for, time_of
from ckptflow.model.health import stamp_of
from ckptflow.model.history import ArchiveView, DiskView, History, Rollback, Sighting
from ckptflow.model.saves import Checkpoint
from ckptflow.model.versions import Presence, Status, Version, sizes_and_mtimes

Rows = dict[str, Version]  # by id
# What is settled when a save is first seen, and holds for all its versions.
_SEEN_AS = ("arrival", "first_seen", "outvoted", "job", "writer", "save_id")


def merge(
    known: History,
    archive: ArchiveView,
    disk: DiskView | None,
    now: float,
    settle: float,
    *,
    by_values: bool = True,
) -> History:
    """The history with order, attempts, health and the latest set. The disk may be out of sight."""
    rows = _with_archive({version.id: version for version in known.versions}, archive)
    occasion = Occasion(now, rollback=next(iter(known_rollbacks(archive, disk)), None))
    if disk:
        if disk.report is None:
            disk = replace(disk, report=own_report(disk, list(rows.values()), archive.folders))
        arrivals = [row.arrival or 0 for row in rows.values()]
        arrivals += [each.arrival or 0 for each in known_rollbacks(archive, disk)]
        arrivals += [each.seen for each in archive.folders]
        took_over = disk.report.took_over if disk.report else 0
        occasion = replace(occasion, arrival=max(arrivals, default=0) + 1, took_over=took_over)
        rows = _with_disk(rows, disk, occasion, settle)
    rows = with_presence(_with_late_values(rows, archive), archive, disk)
    ordered = _as_first_reported(arrange(rows.values(), occasion), archive, occasion)
    versions = with_health(
        with_rest_of_slimmed_saves(ordered), archive.rulings, by_values=by_values
    )
    pointers, linked = known.pointers, known.linked
    if disk and disk.only is None:
        pointers, linked = tuple(pointer.target for pointer in disk.pointers), disk.linked
    events = {event.id: event for event in [*known.events, *archive.events]}.values()
    return History(
        versions=_with_latest(versions, archive, disk, known),
        findings=known.findings,
        events=tuple(sorted(events, key=lambda event: (event.occurred_at, event.id))),
        pointers=pointers,
        linked=tuple(sorted({*linked, *archive.linked})),
        first_seen=known.first_seen or (now if disk else None),
        finished_at=archive.finished_at,
    )


def status_of(save: Checkpoint, quiet: float, settle: float) -> Status:
    """`quiet` is how long nothing has been written to it."""
    if save.listed:
        return "broken" if save.problems else "listed"
    if save.checkable and not save.problems:
        return "complete"
    if quiet < settle:
        return "writing"
    return "broken" if save.problems else "complete"


def _with_archive(known: Rows, archive: ArchiveView) -> Rows:
    rows = dict(known)
    coming = {row.id for row in archive.uncataloged}  # each is its own row's manifest
    unarchived = {v.name: v for v in rows.values() if not v.has_manifest and v.id not in coming}
    for new in archive.uncataloged:
        row = rows.get(new.id)
        early = unarchived.get(new.name)
        if row is None and early and early.id in rows and _became(early, new):
            row = rows.pop(early.id)
        is_saved_again = (
            row and 0 < (row.arrival or 0) < (new.arrival or 0) and not row.has_manifest
        )
        if row and row.status == "complete" and not is_saved_again:
            new = new._replace(
                sequence=row.sequence, saved_at=row.saved_at, time_source=row.time_source
            )
            if not new.arrival and row.arrival:  # an earlier release wrote the manifest
                new = new._replace(**{name: getattr(row, name) for name in _SEEN_AS})
            if row.archived_at == new.archived_at or row.save.files == new.save.files:
                save = row.save if row.slimming == new.slimming else new.save
                new = new._replace(save=save, presence=row.presence)
            if new.is_unread and row.has_manifest and not row.is_unread:
                new = new._replace(values=row.values)
        rows[new.id] = new
    stored, pins, damage = archive.stored, archive.pinned, archive.damage
    for key, row in rows.items():
        if row.arrival is None:
            row = rows[key] = row._replace(arrival=0)
        uri = (stored[key] or row.archive_uri) if key in stored else None
        if (uri, key in pins, key in damage) != (row.archive_uri, row.pinned, row.damaged):
            row = rows[key] = row._replace(
                archive_uri=uri, pinned=key in pins, damaged=key in damage
            )
        if (inherited := archive.inherited.get(key, 0) if uri else 0) != row.inherited_bytes:
            rows[key] = row._replace(inherited_bytes=inherited)
    return rows


def _as_first_reported(
    versions: Sequence[Version], archive: ArchiveView, occasion: Occasion
) -> Sequence[Version]:
    """What an upload left when it was killed did not arrive later, even if it was touched since."""
    reports = {report.writer: report for report in archive.folders}
    ends = {(v.save.series, v.arrival): v for v in versions} if reports else {}

    def backdated(row: Version) -> Version:
        if (report := reports.get(row.writer)) is None or row.id not in report.versions:
            return row
        end = ends.get((row.save.series, report.seen))
        if row.outvoted or (end and (row.sequence or 0) < (end.sequence or 0)):
            return row._replace(arrival=report.seen)
        # After a restart from a lower step, the newest is not the one with the highest step.
        if end and end.writer == row.writer and row.save.checkable and _is_earlier(row, end):
            return row._replace(arrival=report.seen, sequence=None)
        return row

    rows = [backdated(v) if reports and v.arrival == occasion.arrival else v for v in versions]
    return arrange(rows, occasion) if any(row.sequence is None for row in rows) else rows


def _is_earlier(a: Version, b: Version) -> bool:
    return a.sound and a.time is not None and b.time is not None and a.time < b.time


def _with_late_values(known: Rows, archive: ArchiveView) -> Rows:
    rows = dict(known) if archive.values else known
    for version_id, (values, stamp) in archive.values.items():
        row = rows.get(version_id)
        if row and row.is_unread and (stamp == stamp_of(row.save) if stamp else row.has_manifest):
            rows[version_id] = row._replace(values=values)
    return rows


def _became(early: Version, archived: Version) -> bool:
    """Whether a row is this same save, cataloged before something else archived it."""
    is_alike = sizes_and_mtimes(early.save) == sizes_and_mtimes(archived.save)
    return early.status == "writing" or is_alike


def _with_disk(known: Rows, disk: DiskView, occasion: Occasion, settle: float) -> Rows:
    assert disk.report
    rows, now = dict(known), occasion.now
    arrivals: dict[int, list[Version]] = {}  # those that came together
    present, named_only = (Presence(disk.place, True),), (Presence(disk.place, False),)
    seen_as: dict[str, Any] = {"job": disk.report.job, "writer": disk.report.writer}
    seen_as |= {"arrival": occasion.arrival, "first_seen": now}
    sightings = {each.version: each for each in disk.report.sightings}
    for version_id, save in disk.saves:
        row = rows.get(version_id)
        if row is None and save.listed and not save.problems:  # the bulk of a long history
            time = time_of(save)
            rows[version_id] = Version(version_id, save, "listed", named_only, *time, **seen_as)
            continue
        if row and save.listed and not row.save.listed:
            rows[version_id] = row._replace(save=row.save._replace(position=save.position))
            continue
        since = (row.first_seen or now) if row and row.save.files == save.files else now
        status = status_of(save, quiet_for(save, now, since), settle)
        status = "complete" if row and row.has_manifest else status
        saved_at, source = time_of(save)
        if row is None or row.status != status or status == "writing":
            presence = named_only if save.listed else present
            row = Version(version_id, save, status, presence, saved_at, source, **seen_as)
            row = row._replace(first_seen=since, save_id=version_id)
            if status == "complete" and (first := known.get(disk.amended.get(version_id, ""))):
                row = _as_version_of(row, first)
            elif not save.listed:
                row = _as_sighted(row, sightings.get(version_id))
                together = arrivals.setdefault(row.arrival or 0, [])
                together.append(row := _before_rollback(row, occasion.rollback))
        elif source == "recorded" and row.time_source != "recorded":
            row = row._replace(saved_at=saved_at, time_source=source)
        elif not row.has_manifest and row.save.step != save.step:
            row = row._replace(saved_at=saved_at, time_source=source, sequence=None, **seen_as)
        if row.values and not row.has_manifest and stamp_of(row.save) != stamp_of(save):
            row = row._replace(values=None)
        rows[version_id] = row._replace(
            save=save._replace(resumable=False) if row.slimming else save
        )
    for row in _saved_again(known, rows, disk, occasion.rollback):
        saved_at, source = time_of(row.save)
        row = row._replace(saved_at=saved_at, time_source=source, sequence=None, **seen_as)
        rows[row.id] = row._replace(outvoted=False)
    before = [row for row in known.values() if row.status == "complete"]
    for _, together in sorted(arrivals.items()):
        rows |= {v.id: v._replace(time_source="copied") for v in find_copies(together, before)}
        before += [rows[v.id] for v in together if v.status == "complete"]
    for row in chain(*arrivals.values()):
        if original := rows.get(disk.duplicates.get(row.id, "")):
            rows[row.id] = _as_duplicate_of(row, original)
    return rows


def _as_sighted(row: Version, sighting: Sighting | None) -> Version:
    if sighting and row.status == "complete" and sighting.stamp == stamp_of(row.save):
        return row._replace(arrival=sighting.arrival, outvoted=sighting.outvoted)
    return row


def _saved_again(
    known: Rows, rows: Rows, disk: DiskView, rollback: Rollback | None
) -> Iterator[Version]:
    """Unarchived rows whose new mtimes are no mere touch: other metrics, or a restart, show it."""
    targets = dict(rollback.versions).values() if rollback else ()
    # A touch of the whole folder would have moved the time of the save that was rolled back to.
    untouched = [time_of(save)[0] or 0 for each, save in disk.saves if each in targets]
    rolled_back_at = (
        rollback.at if rollback and untouched and max(untouched) <= rollback.newest else math.inf
    )
    for version_id, save in disk.saves:
        before, row = known.get(version_id), rows[version_id]
        if before is None or before.has_manifest or not (before.status == row.status == "complete"):
            continue
        was, time = before.saved_at or 0, time_of(save)[0] or 0
        if row.saved_at != was or time <= was or stamp_of(save) == stamp_of(before.save):
            continue
        others = [v for v in rows.values() if v.save.series == save.series and v.sound]
        between = [v.time for v in others if (v.save.step or 0) < (save.step or 0)]
        if any(pointer.target == save.name for pointer in disk.pointers):  # it has returned here
            between += [time_of(v.save)[0] for v in others if (v.save.step or 0) > (save.step or 0)]
        has_other_metrics = repr(sorted(save.metrics)) != repr(sorted(before.save.metrics))
        is_redone = (save.source_changed_at or 0) >= rolled_back_at
        if has_other_metrics or is_redone or any(was < (at or 0) < time for at in between):
            yield row


def _as_version_of(row: Version, first: Version) -> Version:
    inherited = ("saved_at", "time_source", "sequence", *_SEEN_AS)
    row = row._replace(**{name: getattr(first, name) for name in inherited})
    return row._replace(save_id=first.save_key)


def _as_duplicate_of(row: Version, original: Version) -> Version:
    """A copy under another name is as old as the save that it copies."""
    inherited = ("saved_at", "time_source", "arrival", "first_seen", "outvoted", "job")
    return row._replace(**{name: getattr(original, name) for name in inherited})


def _before_rollback(row: Version, rollback: Rollback | None) -> Version:
    """A save that was already there when the run was rolled back is none of its going on."""
    if rollback and rollback.arrival is not None and predates(row.save, row.place, rollback):
        return row._replace(arrival=rollback.arrival)
    return row


def _with_latest(
    versions: Sequence[Version], archive: ArchiveView, disk: DiskView | None, known: History
) -> tuple[Version, ...]:
    here = disk.here if disk else set()
    sees_all = disk is not None and disk.only is None
    group = latest_for_folder(
        versions,
        archive,
        disk,
        lambda v: v.restorable or (v.id in here if sees_all else v.on_disk),
        lambda reach, view: pointers_in_force(reach, view, disk, known),
    )
    latest = {version.id for version in group}
    return tuple(
        v if v.is_latest == (v.id in latest) else v._replace(is_latest=not v.is_latest)
        for v in versions
    )
