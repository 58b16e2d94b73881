"""Merges what the archive and the disk say now into a run's history. Pure: no I/O, no clock."""

from collections.abc import Callable, Container
from dataclasses import replace
from functools import partial
from typing import Any

from ckptflow.lineage.folders import own_report, shared_saves, with_presence
from ckptflow.lineage.inference import Look, with_starts
from ckptflow.lineage.latest import choose_latest
from ckptflow.lineage.times import find_copies, quiet_for, time_of
from ckptflow.lineage.tree import arranged
from ckptflow.lineage.writers import rivals_in
from ckptflow.model.checkpoints import Checkpoint
from ckptflow.model.forks import Origin
from ckptflow.model.health import stamp_of
from ckptflow.model.history import ArchiveView, DiskView, History
from ckptflow.model.saves import ranks_of
from ckptflow.model.starts import Start
from ckptflow.model.versions import Presence, Status, Version, sizes_and_mtimes
from ckptflow.rules.health import with_health
from ckptflow.rules.scores import with_scores
from ckptflow.rules.slimming import with_rest_of_slimmed_saves

Rows = dict[str, Version]  # by id
# What is settled when a save is first seen, and holds for all its versions.
_SEEN_AS = ("arrival", "first_seen", "start", "writer", "save_id")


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
    if disk and (origin := archive.origin) and not (known.versions or archive.uncataloged):
        # The copies were there before the fork saved, whatever their steps and times.
        copies = [each for each in disk.checkpoints if origin.is_copied_as(each[1])]
        if 0 < len(copies) < len(disk.checkpoints):
            at_first = replace(disk, checkpoints=copies, pointers=(), rollback=None)
            known = merge(known, archive, at_first, now, settle, by_values=by_values)
    rows = _with_archive({version.id: version for version in known.versions}, archive)
    rows = _with_copies(rows, archive.origin)
    starts = _place(
        rows, [*{s.id: s for s in (*known.starts, *archive.starts)}.values()], lambda: None
    )
    if disk:
        if disk.report is None:
            disk = replace(disk, report=own_report(disk, list(rows.values()), archive))
        look = partial(_look_at, disk, [*rows.values()], archive)
        arrivals = [row.arrival for row in rows.values()]
        arrivals += [each.seen for each in archive.folders]
        # Starts are written before the report of the look that inferred them, which this repeats.
        own = disk.report.writer if disk.report else None
        arrivals += [each.seen - (each.is_inferred and each.writer == own) for each in starts]
        rows = _with_disk(rows, disk, max(arrivals, default=0) + 1, now, settle)
        rows = _with_copies(rows, archive.origin)
        twins = {new: old for new, old in disk.duplicates.items() if not rows[new].start}
        starts = _place(rows, starts, look, but=twins)
        rows |= {new: _as_duplicate_of(rows[new], rows[old]) for new, old in twins.items()}
    rows = with_presence(_with_late_values(rows, archive), archive, disk, starts)
    pointers, linked = known.pointers, known.linked
    if disk and disk.only is None:
        pointers, linked = tuple(pointer.target for pointer in disk.pointers), disk.linked
    events = {event.id: event for event in [*known.events, *archive.events]}.values()
    history = History(
        versions=tuple(rows.values()),
        findings=known.findings,
        events=tuple(sorted(events, key=lambda event: (event.occurred_at, event.id))),
        pointers=pointers,
        linked=tuple(sorted({*linked, *archive.linked})),
        first_seen=known.first_seen or (now if disk else None),
        finished_at=archive.finished_at,
        starts=tuple(starts),
        counts_anew=any(ruling.counts_anew for ruling in archive.rulings),
        origin=archive.origin,
        namings=tuple(archive.namings),
    )
    history = with_scores(with_rest_of_slimmed_saves(arranged(history)), archive.scores)
    history = with_health(history, archive.rulings, by_values=by_values)
    history = replace(history, rivals=tuple(rivals_in(history)))
    return _with_latest(history, archive, disk, known)


def _with_copies(rows: Rows, origin: Origin | None) -> Rows:
    """A copy's time is its parent's, so the fork has made no pause since."""
    if not (origin and origin.copies):
        return rows
    copies = (row for row in rows.values() if origin.is_copied_as(row.checkpoint))
    return rows | {row.id: row._replace(is_copy=True, time_source="copied") for row in copies}


def _look_at(disk: DiskView, known: list[Version], archive: ArchiveView) -> Look:
    shared = shared_saves(disk, known)
    is_emptied = disk.only is None and all(row.id in disk.aside for row in shared)
    reports = (
        each for each in archive.folders if disk.report and each.writer == disk.report.writer
    )
    held = {version for each in reports for version in each.versions}
    held_one = len({row.step for row in known if row.id in held}) == 1
    return Look(shared, is_emptied, held_one, bool(disk.folder_id and disk.folder_id.is_sure))


def _place(
    rows: Rows, starts: list[Start], look: Callable[[], Look | None], but: Container[str] = ()
) -> list[Start]:
    """Gives a start to the rows that have none, or whose start is not on record."""
    ids = {start.id for start in starts}
    if new := [row for row in rows.values() if row.start not in ids and row.id not in but]:
        placed = (row for row in rows.values() if row.start in ids)
        starts, new = with_starts(starts, placed, new, look())
        rows |= {row.id: row for row in new}
    return starts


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
        is_saved_again = row and 0 < row.arrival < new.arrival and not row.has_manifest
        if row and row.status == "complete" and not is_saved_again:
            new = new._replace(saved_at=row.saved_at, time_source=row.time_source)
            if not new.start:
                new = new._replace(start=row.start)
            if row.archived_at == new.archived_at or row.checkpoint.files == new.checkpoint.files:
                save = row.checkpoint if row.slimming == new.slimming else new.checkpoint
                new = new._replace(checkpoint=save, presence=row.presence)
            if new.is_unread and row.has_manifest and not row.is_unread:
                new = new._replace(values=row.values)
        rows[new.id] = new
    stored, pins, damage = archive.stored, archive.pinned, archive.damage
    for key, row in rows.items():
        uri = (stored[key] or row.archive_uri) if key in stored else None
        if (uri, key in pins, key in damage) != (row.archive_uri, row.pinned, row.damaged):
            row = rows[key] = row._replace(
                archive_uri=uri, pinned=key in pins, damaged=key in damage
            )
        if (inherited := archive.inherited.get(key, 0) if uri else 0) != row.inherited_bytes:
            row = rows[key] = row._replace(inherited_bytes=inherited)
        if (forks := archive.forks.get(key, ())) != row.forks:
            rows[key] = row._replace(forks=forks)
    return rows


def _with_late_values(known: Rows, archive: ArchiveView) -> Rows:
    rows = dict(known) if archive.values else known
    for version_id, (values, stamp) in archive.values.items():
        row = rows.get(version_id)
        if (
            row
            and row.is_unread
            and (stamp == stamp_of(row.checkpoint) if stamp else row.has_manifest)
        ):
            rows[version_id] = row._replace(values=values)
    return rows


def _became(early: Version, archived: Version) -> bool:
    """Whether a row is this same save, cataloged before something else archived it."""
    is_alike = sizes_and_mtimes(early.checkpoint) == sizes_and_mtimes(archived.checkpoint)
    return early.status == "writing" or is_alike


def _with_disk(known: Rows, disk: DiskView, arrival: int, now: float, settle: float) -> Rows:
    """What is new, or was saved again, has no start yet."""
    assert disk.report
    rows, together = dict(known), dict[int, list[Version]]()
    present, named_only = (Presence(disk.place, True),), (Presence(disk.place, False),)
    anew: dict[str, Any] = {"writer": disk.report.writer, "arrival": arrival, "start": ""}
    anew |= {"first_seen": now}
    sightings = {each.version: each for each in disk.report.sightings}
    for version_id, save in disk.checkpoints:
        row = rows.get(version_id)
        if row is None and save.listed and not save.problems:  # the bulk of a long history
            time = time_of(save)
            rows[version_id] = Version(version_id, save, "listed", named_only, *time, **anew)
            continue
        if row and save.listed and not row.checkpoint.listed:
            rows[version_id] = row._replace(
                checkpoint=row.checkpoint._replace(position=save.position)
            )
            continue
        before = row if row and row.checkpoint.files == save.files else None
        since = (before.first_seen or now) if before else now
        status = status_of(
            save, quiet_for(save, now, since), 0 if version_id in disk.rested else settle
        )
        status = "complete" if row and row.has_manifest else status
        saved_at, source = time_of(save)
        if row is None or row.status != status or status == "writing":
            presence = named_only if save.listed else present
            row = Version(version_id, save, status, presence, saved_at, source, **anew)
            row = row._replace(first_seen=since, save_id=version_id)
            sighting = sightings.get(version_id)
            if status == "complete" and (first := known.get(disk.amended.get(version_id, ""))):
                row = _as_version_of(row, first)
            elif not save.listed:
                if sighting and sighting.stamp == stamp_of(save):
                    row = row._replace(arrival=sighting.arrival, start=sighting.start)
                elif before and before.status == "writing" and not before.checkpoint.problems:
                    row = row._replace(start=before.start, writer=before.writer)  # it has settled
                together.setdefault(row.arrival, []).append(row)
        elif source == "recorded" and row.time_source != "recorded":
            row = row._replace(saved_at=saved_at, time_source=source)
        elif not row.has_manifest and _is_saved_again(row, save, known, disk):
            row = row._replace(saved_at=saved_at, time_source=source, **anew)
        if row.values and not row.has_manifest and stamp_of(row.checkpoint) != stamp_of(save):
            row = row._replace(values=None)
        rows[version_id] = row._replace(
            checkpoint=save._replace(resumable=False) if row.slimming else save
        )
    earlier = [row for row in known.values() if row.status == "complete"]
    for _, batch in sorted(together.items()):
        rows |= {v.id: v._replace(time_source="copied") for v in find_copies(batch, earlier)}
        earlier += [rows[v.id] for v in batch if v.status == "complete"]
    return rows


def _is_saved_again(row: Version, save: Checkpoint, known: Rows, disk: DiskView) -> bool:
    """For a row without hashes: whether other files under its name are more than a touch."""
    if row.step != save.step:
        return True
    was, time = row.saved_at or 0, time_of(save)[0] or 0
    if row.status != "complete" or time <= was or stamp_of(save) == stamp_of(row.checkpoint):
        return False
    # Only one part of a save may hold the metrics, and it speaks for all.
    parts = ((known.get(key), each) for key, each in disk.checkpoints if each.step == save.step)
    if save.step is None or any(
        old and repr(sorted(new.metrics)) != repr(sorted(old.checkpoint.metrics))
        for old, new in parts
    ):
        return True
    # A restart shows in a save between the two that has a lower step, or that a pointer has left.
    others = {v.name: (v.checkpoint, v.time) for v in known.values() if v.series == save.series}
    others |= {
        each.name: (each, time_of(each)[0])
        for version_id, each in disk.checkpoints
        if each.series == save.series and version_id not in known
    }
    is_named = any(pointer.target == save.name for pointer in disk.pointers)
    between = (at for each, at in others.values() if is_named or (each.step or 0) < save.step)
    return any(was < (at or 0) < time for at in between)


def _as_version_of(row: Version, first: Version) -> Version:
    inherited = ("saved_at", "time_source", *_SEEN_AS)
    row = row._replace(**{name: getattr(first, name) for name in inherited})
    return row._replace(save_id=first.save_key)


def _as_duplicate_of(row: Version, original: Version) -> Version:
    """A copy under another name is as old as the save that it copies."""
    inherited = ("saved_at", "time_source", "arrival", "first_seen", "start")
    return row._replace(**{name: getattr(original, name) for name in inherited})


def _with_latest(
    history: History, archive: ArchiveView, disk: DiskView | None, known: History
) -> History:
    here, sees_all = disk.here if disk else set(), disk is not None and disk.only is None
    followed: list[str] = []
    if not sees_all:  # the pointers that a pass has seen hold until there is a new save
        had = {row.id for row in known.versions if row.can_resume}
        if all(row.id in had for row in history.versions if row.can_resume):
            followed = [v.name for v in known.versions if v.is_latest and v.name in known.pointers]
    choice = choose_latest(
        history,
        archive,
        disk,
        lambda row: row.restorable or (row.id in here if sees_all else row.on_disk),
        followed,
    )
    latest = {row.id for row in ranks_of(choice.group)}
    rows = {
        v.id: v if v.is_latest == (v.id in latest) else v._replace(is_latest=not v.is_latest)
        for v in history.versions
    }
    choice = choice._replace(group=[rows[row.id] for row in choice.group])
    return replace(history, versions=tuple(rows.values()), choice=choice)
