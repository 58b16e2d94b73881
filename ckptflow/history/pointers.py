"""Which pointer files and which rollback still count, when a run has lived in several folders."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from ckptflow.history.folders import current_reports, newest_arrival, rivals_of, within_reach
from ckptflow.history.latest import choose_latest, is_newer, newest_group, rollback_target
from ckptflow.history.rollbacks import known_rollbacks
from ckptflow.history.times import copy_time
from ckptflow.model.history import ArchiveView, DiskView, History, Rollback
from ckptflow.model.versions import Group, Version


def latest_for_folder(
    versions: Sequence[Version],
    archive: ArchiveView,
    disk: DiskView | None,
    available: Callable[[Version], bool],
    pointers: Callable[[Sequence[Version], ArchiveView], Collection[str]],
) -> Group:
    """Among the saves that the folder may resume from. A rollback can name any job's."""
    rivals = rivals_of(current_reports(archive, disk), versions, archive.finished_at)
    reach = within_reach(versions, disk, rivals)
    here = disk.here if disk else set()
    if len(reach) < len(versions):
        rollback = rollback_in_force(versions, archive, disk)
        if target := rollback_target(rollback, versions, available, here):
            return target
        newest = newest_arrival(reach)
        if any(v.place == archive.pointed_in and (v.arrival or 0) > newest for v in versions):
            archive = replace(archive, pointers=())  # they name another job's saves
    rollback = rollback_in_force(reach, archive, disk)
    return choose_latest(reach, available, pointers(reach, archive), rollback, here)


def archived_pointers(versions: Sequence[Version], archive: ArchiveView) -> tuple[str, ...]:
    """Those of the newest snapshot, if they were written in full view of the newest save."""
    groups = ([v] for v in versions if v.restorable and v.can_resume)
    if not archive.pointers or not (newest := newest_group(groups)):
        return archive.pointers
    last = newest[0]
    margin = copy_time(last) if last.time is None else 0
    in_view = archive.pointed_in == last.place and archive.pointed_at + margin >= (
        last.saved_at or 0
    )
    return archive.pointers if in_view and not _may_mean_a_lost_save(versions, archive) else ()


def _may_mean_a_lost_save(versions: Sequence[Version], archive: ArchiveView) -> bool:
    """Pointers are stored first, so the save of that name may be one that never followed."""
    last_of_name = {v.name: v for v in versions if v.status == "complete"}
    known = {version.id for version in versions}
    reports = (each for each in archive.folders if each.place == archive.pointed_in)
    named = (last_of_name[name] for name in archive.pointers if name in last_of_name)
    is_stored = all(version.has_manifest for version in named)
    return not (is_stored and all(known >= report.versions for report in reports))


def pointers_in_force(
    versions: Sequence[Version], archive: ArchiveView, disk: DiskView | None, known: History
) -> tuple[str, ...]:
    if disk is None or (disk.only and not disk.pointers):
        had = {version.id for version in known.versions if version.can_resume}
        has_new_saves = any(version.can_resume and version.id not in had for version in versions)
        as_before = tuple(v.name for v in known.latest if v.name in known.pointers)
        return archived_pointers(versions, archive) if has_new_saves or not as_before else as_before
    own = _own_pointers(versions, disk)
    archived = newest_group([v] for v in versions if v.restorable and v.can_resume)
    if not archived:
        return own
    here = disk.here
    local = newest_group([v] for v in versions if v.id in here and v.can_resume)
    if local and not is_newer(archived[0], local[0]):
        return own
    return archived_pointers(versions, archive)  # the run went on beyond this folder


def _own_pointers(versions: Sequence[Version], disk: DiskView) -> tuple[str, ...]:
    """That `resume` has turned them away from a save is no decision against it."""
    names = tuple(pointer.target for pointer in disk.pointers)
    if not disk.named_before:
        return names
    in_sight = disk.here - disk.aside
    named = newest_arrival(v for v in versions if v.name in names and v.id in in_sight)
    before = (v for v in versions if v.id in disk.named_before and (v.arrival or 0) >= named)
    return tuple(version.name for version in before) or names


def rollback_in_force(
    versions: Sequence[Version], archive: ArchiveView, disk: DiskView | None
) -> Rollback | None:
    """A step restored to some other folder, say for evaluation, does not turn a job back."""
    for rollback in known_rollbacks(archive, disk):
        if disk is None or rollback.everywhere or rollback is disk.rollback:
            return rollback
        path = disk.place.path
        if rollback.path == path:
            return rollback
        own = [v for v in versions if v.can_resume and any(p.path == path for p, _ in v.presence)]
        newest = newest_group([version] for version in own)
        if not newest or newest[0].id in {version_id for _, version_id in rollback.versions}:
            return rollback
    return None


def rolled_back_to(versions: Sequence[Version], rollback: Rollback | None) -> Group:
    """The save that a rollback holds the run at, unless that is its newest anyway."""
    if rollback is None or not rollback.versions:
        return []

    def choose(rollback: Rollback | None) -> Group:
        return choose_latest(versions, lambda v: v.on_disk or v.restorable, rollback=rollback)

    target = choose(rollback)
    return target if target != choose(None) else []
