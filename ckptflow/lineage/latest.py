"""The latest: the newest good save on the branch of the last start that has saved."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from itertools import chain, takewhile
from typing import NamedTuple

from ckptflow.lineage.folders import steps_go_on
from ckptflow.lineage.grouping import is_regular
from ckptflow.lineage.inference import rival_in_a_tie
from ckptflow.lineage.order import is_other_model
from ckptflow.lineage.times import copy_time
from ckptflow.lineage.tree import Tree
from ckptflow.model.history import ArchiveView, Choice, DiskView, History
from ckptflow.model.nodes import WRITER
from ckptflow.model.saves import Available, Save
from ckptflow.model.starts import Start
from ckptflow.model.versions import Group, Version

_LEFT_BEHIND = 2  # later saves that did not move a pointer


class _Pointers(NamedTuple):
    names: Collection[str] = ()
    written_at: float = float("inf")
    here: Collection[str] = ()  # the versions beside them, if they are the folder's own


def choose_latest(
    history: History,
    archive: ArchiveView,
    disk: DiskView | None,
    available: Available,
    last_followed: Collection[str] = (),
) -> Choice:
    """For that folder, or for an empty one. `last_followed` are pointers that no scan shows now."""
    here = disk.here if disk else set()
    if all(row.checkpoint.listed for row in history.versions):
        names = history.pointers if disk else last_followed or archive.pointers
        listed = {v.rank: v for v in history.versions if v.name in names and v.sound}
        return Choice(list(listed.values()))
    tree = Tree(history)
    starts = _within_reach(tree, disk)
    tip = _tip_for(tree, starts, disk)

    def usable(saves: Iterator[Save], *, strict: bool = True) -> Iterator[Group]:
        held = (save for save in saves if strict or _is_all_here(save, here, available))
        return filter(None, (save.to_resume(available, here, strict=strict) for save in held))

    def others() -> Iterator[Save]:
        """Of the job's other branches, for when its own has nothing to give."""
        alike = [s for s in starts if tip is None or tree.jobs[s.id] == tree.jobs[tip.id]]
        alike.sort(key=lambda start: start.id not in tree.held_back)
        return (save for start in reversed(alike) for save in reversed(tree.saves[start.id]))

    def first_on(start: Start | None, then: Callable[[], Iterable[Save]]) -> Group:
        found = (usable(chain(tree.branch(start), then()), strict=s) for s in (True, False))
        return next(chain.from_iterable(found), [])

    newest = first_on(tip, others)
    # A rollback gives up the last save, and an older pointer is stale, even if it is out of reach.
    last = next(_ever_usable(tree.branch(tip)), newest)

    def back_to(target: Group) -> Choice:
        saves = {group[0].standing.save for group in (target, last) if group}
        return Choice(target, "newest" if target == newest and len(saves) < 2 else "rollback")

    if disk and (noted := next(usable(_noted_target(history, disk)), None)):
        return back_to(noted)
    writer = disk.report.writer if disk and disk.report else None
    if rollback := rollback_for(history, tip, writer, disk.place.path if disk and here else None):
        # What it gave up is no way out for as long as its target can be fetched.
        target = rollback.parent and history.version(rollback.parent.version)
        is_safe = target and target.restorable and target.can_resume
        return back_to(first_on(rollback, tuple if is_safe else others))
    if not (newest and tip):
        return Choice(newest)
    pointers = _pointers(history, archive, disk, last[0], last_followed)
    names = set(pointers.names) - _undone_targets(history, tip)
    if tree.held_back:  # the job that ignored its save has written the pointer too
        names -= {
            name for name, row in _last_of_name(history).items() if row.start in tree.held_back
        }
    reach = {start.id for start in starts if start.id not in tree.held_back}
    # A host writes its pointer before the save is whole, so a namesake elsewhere is not meant.
    elsewhere = (save for save in reversed(history.saves) if save.last.writer != WRITER)
    own_first = chain(tree.branch(tip), elsewhere) if names else ()
    named = (save for save in own_first if save.last.start in reach)
    named = (save for save in named if any(row.name in names for row in save.versions))
    groups = (_led_by(names, group, history, pointers.here) for group in usable(named))
    pointed = next(filter(None, groups), None)
    if pointed and not _is_left_behind(pointed[0], tree.branch(tip), pointers.written_at):
        return Choice(pointed, "pointer")
    start = tree.starts[newest[0].start]
    since = takewhile(lambda each: each != start, (each for each, _ in tree.stretches(tip)))
    is_open = start.is_tied and all(each.is_inferred for each in since)
    rest = (group[0] for group in usable(others())) if is_open else ()
    return Choice(newest, rival=rival_in_a_tie(start, newest[0], rest))


def _is_all_here(save: Save, here: Collection[str], available: Available) -> bool:
    """Only a disk can show that a save which seems to lack a part is all that there was."""
    rows = [row for row in save.versions if row.status == "complete" and is_regular(row)]
    at_hand = {row.part for row in rows if available(row)}
    return any(v.id in here for v in save.versions) and all(v.part in at_hand for v in rows)


def _led_by(names: Collection[str], group: Group, history: History, here: Collection[str]) -> Group:
    """A name means the version on disk, unless another folder has saved under it since."""
    if (first := next((row for row in group if row.name in names), None)) is None:
        return []
    namesakes = (v for v in history.versions if (v.name, v.writer) == (first.name, first.writer))
    if first.id not in here and any(row.id in here and row.can_resume for row in namesakes):
        return []
    is_reused = any(v.name == first.name and v.arrival > first.arrival for v in history.versions)
    if is_reused and first.standing.is_left and first.id not in here:
        return []  # it means the later save of that name, though that was cut short
    if first.rank is not None:
        return group
    return [first, *(row for row in group if row is not first)]


def _ever_usable(saves: Iterator[Save]) -> Iterator[Group]:
    """Those that were deleted too, or retention would revive a pointer that they left behind."""
    return filter(None, (save.to_resume(lambda _: True) for save in saves))


def _is_left_behind(named: Version, branch: Iterator[Save], written_at: float) -> bool:
    steps, groups = set(), _ever_usable(branch)
    for first, *_ in takewhile(lambda group: group[0].standing.save > named.standing.save, groups):
        steps |= {first.step or first.id} if (first.trusted_time or 0) > written_at else set()
        if len(steps) >= _LEFT_BEHIND:
            return True
    return False


def _within_reach(tree: Tree, disk: DiskView | None) -> Sequence[Start]:
    """A folder resumes its own job, or a later one elsewhere that carried on from its steps."""
    history, jobs = tree.history, tree.jobs
    if disk is None or disk.report is None or len(set(jobs.values())) < 2:
        return history.starts
    here, tied = disk.here, [s for s in history.starts if s.parent or tree.has_saved(s)]
    own = [s.id for s in tied if s.writer == disk.report.writer]
    own = own or [s.last.start for s in history.saves if s.last.sound and s.last.id in here]
    own = own or [s.id for s in tied if s.place == disk.place]
    if not own:
        return history.starts
    reach = [jobs[own[-1]]]
    since = tree.starts[own[-1]].order
    places = {start.place for start in history.starts if jobs[start.id] == reach[0]}
    for start in (each for each in history.starts if each.order > since):
        if jobs[start.id] not in reach:
            before, after = (
                [row.checkpoint for row in history.versions if row.job == job and row.sound]
                for job in (reach[-1], jobs[start.id])
            )
            goes_on = start.is_stranger and start.place not in places and steps_go_on(before, after)
            reach += [jobs[start.id]] if goes_on or start.by == "rollback" else []
    return [start for start in history.starts if jobs[start.id] in reach]


def _tip_for(tree: Tree, starts: Sequence[Start], disk: DiskView | None) -> Start | None:
    """A folder whose job is still at work stays with its own saves."""
    tip, writer = tree.tip(starts), disk and disk.report and disk.report.writer
    own = tree.tip(start for start in starts if start.writer == writer)
    if not (tip and own) or any(s.by == "rollback" and s.order > own.order for s in starts):
        return tip
    ours, theirs = tree.saves[own.id][-1].last, tree.saves[tip.id][-1].last
    is_later = (ours.trusted_time or 0) > max(theirs.saved_at or 0, tip.started_at or 0)
    is_other = ours.part == theirs.part and is_other_model(ours, theirs)
    has_gone_on = ours.arrival > theirs.arrival and (is_later or is_other)
    return own if has_gone_on or any(each.writer == writer for each in tree.history.rivals) else tip


def _in_force(history: History, tip: Start | None) -> Iterator[Start]:
    """Those in force, the newest first. Only a later start that has saved ends one."""
    for start in reversed(history.starts):
        if start.by == "undo" or (tip and start.order <= tip.order):
            break
        if start.goes_back:
            yield start


def rollback_for(
    history: History, tip: Start | None, writer: str | None, path: str | None = None
) -> Start | None:
    """`path` is that of a folder with saves. Old formats tied a rollback to one such folder."""
    for start in _in_force(history, tip):
        is_for_path = start.by == "rollback" and path in (None, start.place.path)
        if start.writer in ("", writer) or is_for_path:
            return start
    return None


def rolled_back_at(history: History) -> float | None:
    """When the whole run was, if that is still in force."""
    if not any(start.goes_back for start in history.starts):
        return None
    start = rollback_for(history, Tree(history).tip(history.starts), None)
    return start.started_at if start else None


def rollback_targets(history: History) -> set[str]:
    """The versions that some folder would go back to."""
    if not any(start.goes_back for start in history.starts):
        return set()
    in_force = _in_force(history, Tree(history).tip(history.starts))
    newest = {start.writer: start.parent for start in reversed([*in_force])}
    return {parent.version for parent in newest.values() if parent}


def _undone_targets(history: History, tip: Start) -> set[str]:
    """A pointer file may still name one of them."""
    since = [start for start in history.starts if start.order > tip.order]
    return {start.parent.name for start in since if start.goes_back and start.parent}


def _noted_target(history: History, disk: DiskView) -> Iterator[Save]:
    """Of a rollback that only the folder knows of. Any save since ends it."""
    if (note := disk.rollback) is None:
        return
    decided = (s for s in history.starts if s.goes_back or s.by == "undo")
    if any((start.started_at or 0) >= note.at for start in decided):
        return
    launched = {s.id for s in history.starts if s.is_launch and (s.started_at or 0) >= note.at}
    if any(save.last.start in launched and save.counts for save in history.saves):
        return
    since = (s for s in history.saves if (s.last.saved_at or 0) > note.newest and s.counts)
    if any((save.last.checkpoint.source_changed_at or note.at) >= note.at for save in since):
        return
    # Without the archive a folder knows the names only, not the versions.
    name, version_id = note.versions[0]
    exact = history.version(version_id)
    for row in [exact] if exact else [v for v in history.versions if v.name == name][::-1]:
        yield history.save_of(row)


def _pointers(
    history: History,
    archive: ArchiveView,
    disk: DiskView | None,
    newest: Version,
    last_followed: Collection[str],
) -> _Pointers:
    """Those that were written in the folder where the newest save lies."""
    is_gone = not (disk and (disk.pointers or disk.here)) and archive.pointed_in == newest.place
    if is_gone and not newest.checkpoint.checkable:
        # Only the trainer's pointer can tell whether such a save was finished.
        return _Pointers(archive.pointers, archive.pointed_at)
    if disk and (disk.pointers or not disk.only) and _holds(disk, history.save_of(newest)):
        return _own_pointers(history, disk)
    if last_followed:
        return _Pointers(last_followed)
    margin = copy_time(newest) if newest.time is None else 0
    is_in_view = archive.pointed_at + margin >= (newest.saved_at or 0)
    is_in_view = is_in_view and archive.pointed_in == newest.place
    if not (is_in_view and archive.pointers) or _may_mean_another_save(history, archive, newest):
        return _Pointers()
    return _Pointers(archive.pointers)


def _holds(disk: DiskView, save: Save) -> bool:
    """Or was where it was saved."""
    writer, here = disk.report and disk.report.writer, disk.here
    return any(row.id in here or row.writer == writer for row in save.versions)


def _own_pointers(history: History, disk: DiskView) -> _Pointers:
    """That `resume` has turned them away from a save is no decision against it."""
    names = {pointer.target for pointer in disk.pointers}
    if disk.named_before:
        in_sight = disk.here - disk.aside
        rows = [row for row in history.versions if row.name in names and row.id in in_sight]
        named = max((row.arrival for row in rows), default=0)
        before = (v for v in history.versions if v.id in disk.named_before and v.arrival >= named)
        names = {row.name for row in before} or names
    return _Pointers(names, disk.pointed_at, disk.here)


def _may_mean_another_save(history: History, archive: ArchiveView, newest: Version) -> bool:
    """Another job's or, since pointers are stored first, one that never followed them."""
    last_of_name = _last_of_name(history)
    known = {version.id for version in history.versions}
    reports = (each for each in archive.folders if each.place == archive.pointed_in)
    named = (last_of_name[name] for name in archive.pointers if name in last_of_name)
    is_stored = all(row.has_manifest and row.job == newest.job for row in named)
    return not (is_stored and all(known >= report.versions for report in reports))


def _last_of_name(history: History) -> dict[str, Version]:
    return {row.name: row for row in history.versions if row.status == "complete"}
