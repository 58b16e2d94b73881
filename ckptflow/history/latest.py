"""Which checkpoint to resume from."""

from collections.abc import Callable, Collection, Container, Iterable, Sequence
from functools import reduce
from itertools import chain, pairwise

from ckptflow.formats.keras import is_weights_file
from ckptflow.formats.rules import is_last_name
from ckptflow.history.mixed_saves import without_their_parts
from ckptflow.history.parts import SaveParts, lacking_a_part
from ckptflow.history.rollbacks import is_saved_since
from ckptflow.history.times import copy_time
from ckptflow.model.history import Rollback
from ckptflow.model.nodes import WRITER
from ckptflow.model.versions import Group, Version, by_family, by_series, fullest_versions


def choose_latest(
    versions: Sequence[Version],
    available: Callable[[Version], bool],
    pointers: Collection[str] = (),
    rollback: Rollback | None = None,
    here: Container[str] = (),
) -> Group:
    """`versions` is a run's history in order; only `available` ones can be chosen."""
    if all(version.save.listed for version in versions):
        named = {v.save.rank: v for v in versions if v.name in pointers and v.status == "listed"}
        return list(named.values())
    groups = resumable_groups(versions, available, here)
    if rollback and not has_ended(rollback, versions):
        if target := _target_of(rollback, groups, versions):
            return target
        if not rollback.versions:  # they may still name what was undone
            step = next((row.save.step for row in newest_group(groups)), None)
            pointers = {v.name for v in versions if v.save.step == step is not None} & {*pointers}
    pointed = [group for group in groups if any(version.name in pointers for version in group)]
    # A name means the version on disk, unless another folder has saved under it since.
    writers = {version.writer for version in newest_group(pointed)}
    on_disk = [group for group in pointed if group[0].on_disk and group[0].writer in writers]
    return newest_group(on_disk or pointed or groups)


def has_ended(rollback: Rollback, versions: Sequence[Version]) -> bool:
    """Whether the run has gone on: an export, or one rank's file, is no save to resume from."""
    since = {version.id for version in versions if is_saved_since(version, rollback)}
    groups = resumable_groups(versions, lambda version: True) if since else []
    return any(all(version.id in since for version in group) for group in groups)


def rollback_target(
    rollback: Rollback | None,
    versions: Sequence[Version],
    available: Callable[[Version], bool],
    here: Container[str] = (),
) -> Group:
    """The save at which a rollback holds the run, if it still does."""
    if rollback is None or has_ended(rollback, versions):
        return []
    return _target_of(rollback, resumable_groups(versions, available, here), versions)


def resumable_groups(
    versions: Sequence[Version], available: Callable[[Version], bool], here: Container[str] = ()
) -> list[Group]:
    """Each save from which the run can go on, once."""
    usable = fullest_versions((v for v in versions if v.can_resume and available(v)), here)
    ids = {version.id for version in usable}
    ids -= without_their_parts(versions, available)
    # If all lack a part, it may be none. One that lies there cut short leaves no doubt.
    if ids <= (lacking := lacking_a_part(versions, available)):
        parts = SaveParts(versions)
        lacking = {v.id for v in usable if v.id in lacking and parts.is_cut_short(v)}
    ids -= lacking
    return whole_groups(versions, lambda version: version.id in ids)


def whole_groups(versions: Sequence[Version], usable: Callable[[Version], bool]) -> list[Group]:
    """The usable saves, in order within each series, less those that some rank lacks."""
    groups = [[version] for version in versions if version.save.rank is None and usable(version)]
    for family in by_family(versions).values():
        groups += _across_ranks(family, usable)
    return groups


def expected_ranks(family: Sequence[Version]) -> range:
    """Less the highest ones if they are off the disk and the first has saved twice without them."""
    last_saves = {version.save.rank or 0: version for version in family if version.sound}
    ranks = sorted({version.save.rank or 0 for version in family})
    on_disk = {version.save.rank for version in family if version.on_disk}
    firsts = [v for v in family if v.save.rank == ranks[0] and v.status == "complete"][-2:]
    while len(firsts) == 2 and ranks[-1] not in on_disk and ranks[-1] != ranks[0]:
        last = last_saves.get(ranks[-1])
        if last and any(_same_or_before(first, last) for first in firsts):
            break
        ranks.pop()
    return range(ranks[0], ranks[-1] + 1)


def _same_or_before(a: Version, b: Version) -> bool:
    return (a.attempt, a.save.step or 0) <= (b.attempt, b.save.step or 0)


def _across_ranks(family: Sequence[Version], usable: Callable[[Version], bool]) -> list[Group]:
    ranks = expected_ranks(family)
    retired = sorted({v.save.rank or 0 for v in family if (v.save.rank or 0) > ranks[-1]})
    before: dict[str, float] = {}
    for series in by_series(family).values():
        before |= {b.id: a.time or 0 for a, b in pairwise(series)}
    at_step: dict[tuple[int | None, int | None], list[Version]] = {}
    for version in filter(usable, family):
        at_step.setdefault((version.save.rank, version.save.step), []).append(version)

    def belong_together(a: Version, b: Version) -> bool:
        """Not so if one rank went on saving after the other wrote its file, then restarted."""
        if a.attempt == b.attempt or a.time is None or b.time is None:
            return True
        return before.get(a.id, 0) <= b.time and before.get(b.id, 0) <= a.time

    groups = []
    for first in (v for v in family if v.save.rank == ranks[0] and usable(v)):
        group = [first]
        # A save that was put together from hosts' parts knows how many ranks it has.
        count = first.save.world_size if first.writer == WRITER else None
        needed = range(ranks[0], ranks[0] + count) if count else ranks
        for rank in chain(needed[1:], () if count else retired):
            options = at_step.get((rank, first.save.step), [])
            if not (options := [other for other in options if belong_together(first, other)]):
                if rank in needed:
                    break
                continue
            group.append(([v for v in options if v.attempt == first.attempt] or options)[-1])
        else:
            groups.append(group)
    return groups


def _target_of(rollback: Rollback, groups: list[Group], versions: Sequence[Version]) -> Group:
    wanted = dict(rollback.versions)
    saves = {version.save_key for version in versions if wanted.get(version.name) == version.id}
    named = [group for group in groups if all(version.name in wanted for version in group)]
    # Without the archive a folder knows the names only, not the versions.
    exact = [group for group in named if group[0].save_key in saves]
    return newest_group(exact or [group for group in named if group[0].on_disk])


def newest_group(groups: Iterable[Group]) -> Group:
    """The newest of saves that are in order within each series."""
    finalists = {group[0].save.series: group for group in groups}.values()
    if not finalists:
        return []
    return reduce(lambda best, group: group if is_newer(group[0], best[0]) else best, finalists)


def is_newer(a: Version, b: Version) -> bool:
    if a.save.series == b.save.series:
        return (a.sequence or 0) > (b.sequence or 0)
    steps_compare = None not in (a.save.step, b.save.step) and (
        a.save.step_kind == b.save.step_kind or "epoch" not in (a.save.step_kind, b.save.step_kind)
    )
    if a.job != b.job:
        return a.job > b.job
    if steps_compare and a.save.step != b.save.step and a.arrival != b.arrival:
        by_step = (a.save.step or 0) > (b.save.step or 0)
        if by_step == ((a.arrival or 0) > (b.arrival or 0)):
            return by_step  # whatever the times say
    if a.is_ahead() or b.is_ahead():
        if a.arrival != b.arrival and not (a.outvoted or b.outvoted):
            return (a.arrival or 0) > (b.arrival or 0)
    elif a.saved_at and b.saved_at:
        later, earlier = (a, b) if a.saved_at > b.saved_at else (b, a)
        recorded = a.time_source == b.time_source == "recorded"
        margin = 0 if recorded else max(copy_time(a), copy_time(b))
        # A copy is younger than the save that it copies, so what follows it is younger still.
        is_save = later.time is not None and not (earlier.time is None and _behind(later, earlier))
        if abs(a.saved_at - b.saved_at) > margin and is_save:
            return later is a
    return _tie_break(a, steps_compare) > _tie_break(b, steps_compare)


def _behind(later: Version, copy: Version) -> bool:
    """A lone file right after a copy, such as a stale last.ckpt, is the tail of that copy."""
    return (later.saved_at or 0) - (copy.saved_at or 0) < 10 * copy_time(later)


def _tie_break(version: Version, steps_compare: bool) -> tuple[float, ...]:
    save = version.save
    return (
        (save.step or 0) if steps_compare else 0,
        save.resumable is True,
        save.revision,
        is_last_name(save.name),
        save.step is not None,
        not is_weights_file(save.name),  # Keras' `load_model` takes only the other
    )
