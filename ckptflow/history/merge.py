"""Merges what the archive and the disk say now into a run's history. Pure: no I/O, no clock."""

from copy import copy
from dataclasses import replace

from ckptflow.history.latest import choose_latest
from ckptflow.history.order import arrange
from ckptflow.history.pointers import pointers_in_force, rollback_in_force
from ckptflow.history.times import last_activity, mark_copies, time_of
from ckptflow.model.history import (
    ArchiveFacts,
    History,
    Sighting,
    Status,
    Version,
    sizes_and_mtimes,
)
from ckptflow.model.saves import Save


def merge(
    known: History, facts: ArchiveFacts, sighting: Sighting | None, now: float, settle: float
) -> History:
    """The history with order, attempts and the latest set. The disk may be out of sight."""
    rows = {version.id: copy(version) for version in known.versions}
    _absorb(rows, facts)
    history = replace(
        known,
        events=sorted(
            {event.id: event for event in [*known.events, *facts.events]}.values(),
            key=lambda event: (event.occurred_at, event.id),
        ),
        finished_at=facts.finished_at,
    )
    if sighting:
        _observe(rows, sighting, now, settle)
        history.first_seen = known.first_seen or now
    if sighting and sighting.only is None:
        history.pointers = tuple(pointer.target for pointer in sighting.pointers)
        history.linked = sighting.linked
    history.linked = tuple(sorted({*history.linked, *facts.linked}))
    history.versions = arrange(list(rows.values()))
    _set_latest(history, facts, sighting, known)
    return history


def status_of(save: Save, now: float, settle: float) -> Status:
    if save.listed:
        return "broken" if save.problems else "listed"
    if save.checkable and not save.problems:
        return "complete"
    # abs: a file from a clock far ahead must not count as being written until then.
    if abs(now - last_activity(save)) < settle:
        return "writing"
    return "broken" if save.problems else "complete"


def _absorb(rows: dict[str, Version], facts: ArchiveFacts) -> None:
    unarchived = {row.name: row for row in rows.values() if not row.has_manifest}
    for news in facts.news:
        row = rows.get(news.id)
        early = unarchived.get(news.name)
        if row is None and early and early.id in rows and _became(early, news):
            row = rows.pop(early.id)
        merged = rows[news.id] = copy(news)
        if row and row.status == "complete":
            merged.sequence, merged.saved_at = row.sequence, row.saved_at
            merged.time_source = row.time_source
            if row.archived_at == news.archived_at or row.save.files == news.save.files:
                merged.save, merged.place, merged.on_disk = row.save, row.place, row.on_disk
    for row in rows.values():
        if row.id in facts.stored:
            row.archive_uri = facts.stored[row.id] or row.archive_uri
        else:
            row.archive_uri = None
        row.pinned, row.damaged = row.id in facts.pinned, row.id in facts.damage


def _became(early: Version, archived: Version) -> bool:
    """Whether a row is this same save, cataloged before something else archived it."""
    is_alike = sizes_and_mtimes(early.save) == sizes_and_mtimes(archived.save)
    return early.status == "writing" or is_alike


def _observe(rows: dict[str, Version], sighting: Sighting, now: float, settle: float) -> None:
    present: set[str] = set()
    known = [row for row in rows.values() if row.status == "complete"]
    arrivals = []
    for version_id, save in sighting.saves:
        row = rows.get(version_id)
        if row is None and save.listed and not save.problems:  # the bulk of a long history
            rows[version_id] = Version(version_id, save, "listed", sighting.place, *time_of(save))
            continue
        if row and save.listed and not row.save.listed:
            row.save = row.save._replace(position=save.position)
            continue
        status = "complete" if row and row.has_manifest else status_of(save, now, settle)
        saved_at, source = time_of(save)
        if row is None or row.status != status or status == "writing":
            row = Version(version_id, save, status, sighting.place, saved_at, source)
            rows[version_id] = row
            if not save.listed:
                arrivals.append(row)
        elif source == "recorded" and row.time_source != "recorded":
            row.saved_at, row.time_source = saved_at, source
        elif not row.has_manifest and row.save.step != save.step:
            row.saved_at, row.time_source, row.sequence = saved_at, source, None
        row.save, row.place, row.on_disk = save, sighting.place, not save.listed
        if row.on_disk:
            present.add(version_id)
    mark_copies(arrivals, known)
    gone = [
        row
        for row in rows.values()
        if row.on_disk and row.id not in present and row.id not in sighting.elsewhere
        if sighting.only in (None, row.name)
    ]
    whole_names = {row.name for row in rows.values() if row.status == "complete"} if gone else ()
    for row in gone:
        row.on_disk = False
        if row.status == "writing":
            if row.save.staging or row.name in whole_names:
                del rows[row.id]  # a glimpse of another row being renamed, copied or deleted
            else:
                row.status = "listed"


def _set_latest(
    history: History, facts: ArchiveFacts, sighting: Sighting | None, known: History
) -> None:
    versions = history.versions
    pointers = pointers_in_force(versions, facts, sighting, known)
    rollback = rollback_in_force(versions, facts, sighting)
    for version in versions:
        version.is_latest = False
    for version in choose_latest(versions, lambda v: v.on_disk or v.restorable, pointers, rollback):
        version.is_latest = True
