"""Which checkpoints are one save, and which of them it cannot do without."""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple

from ckptflow.formats.common.names import parse_name
from ckptflow.formats.rules import is_last_name, is_saved_in_parts
from ckptflow.lineage.order import is_best
from ckptflow.lineage.times import progress_of
from ckptflow.model.nodes import WRITER
from ckptflow.model.versions import Standing, Version, by_family, rank_part

_SAVES_COMPARED = 3

Keys = Sequence[Sequence[object]]  # for each turn


def grouped(ordered: Sequence[Version], jobs: dict[str, int]) -> list[Version]:
    """With its turn, its save and its needs set on each. `jobs` has the job of each start."""
    has_sisters = any("/" in v.name and _is_a_part(v) for v in ordered)
    keys = [[*_keys_of(row, has_sisters)] for row in ordered]
    cut_short = _parts_cut_short(ordered, keys)
    ranks = {name: expected_ranks(rows) for name, rows in by_family(ordered).items()}
    ranks_named = cache(_ranks_named)
    had: dict[tuple[int, str], list[_Had]] = {}
    rows, nothing = list(ordered), frozenset[str]()
    for number, turns in enumerate(sorted(_saves_in(ordered, keys), key=max)):
        parts = {turn: row.part for turn in turns if _is_a_part(row := ordered[turn])}
        start = ordered[turns[0]].start
        has, job = frozenset(parts.values()), jobs[start]
        cut = nothing.union(*(cut_short[turn] for turn in parts)) if cut_short else nothing
        for turn in turns:
            row, needs, usual = ordered[turn], nothing, nothing
            lacked = row.lacked
            if turn in parts:
                lacked = lacked if row.has_manifest else tuple(sorted(cut - {row.part}))
                needs, usual = cut, _usual(had.get((job, row.part), ()), start).union(lacked)
            elif row.rank is not None:
                # A save that was put together from hosts' parts knows how many ranks it has.
                family, count = row.checkpoint.family or "", row.checkpoint.world_size
                first = ranks[family][0]
                own = range(first, first + count) if count and row.writer == WRITER else None
                needs = ranks_named(family, own or ranks[family])
            standing = Standing(turn, number, needs, usual)
            rows[turn] = row._replace(job=job, lacked=lacked, standing=standing)
        for part in {parts[turn] for turn in parts if ordered[turn].status == "complete"}:
            before = [each for each in had.get((job, part), ()) if each.only_for in ("", start)]
            is_whole = _usual(before, start) <= has
            before = [*before, _Had(has, "" if is_whole else start)]
            if is_whole:  # the job has gone on without what those lacked
                before = [_Had(each.parts, "") for each in before]
            had[job, part] = before[-_SAVES_COMPARED:]
    return rows


class _Had(NamedTuple):
    parts: frozenset[str]
    only_for: str  # a start; to the others, its last save may just have been cut short


def _usual(before: Sequence[_Had], start: str) -> frozenset[str]:
    known = [each.parts for each in before if each.only_for in ("", start)]
    return frozenset.intersection(*known or [frozenset()])


def _is_a_part(row: Version) -> bool:
    return row.rank is None and not row.checkpoint.listed and is_regular(row)


def _ranks_named(family: str, ranks: range) -> frozenset[str]:
    return frozenset(rank_part(family, rank) for rank in ranks[:100_000])


def _parts_cut_short(ordered: Sequence[Version], keys: Keys) -> list[set[str]]:
    """For each turn, unless there are none. They show too that the trainer writes those parts.

    Damage tells no start, so each counts for its step in that folder.
    """
    found: dict[object, set[str]] = {}
    for row, own in zip(ordered, keys, strict=True):
        for key in own if not row.sound and row.on_disk and _is_a_part(row) else ():
            found.setdefault((row.writer, key), set()).add(row.part)
    return [
        {part for key in own for part in found.get((row.writer, key), ())}
        for row, own in (zip(ordered, keys, strict=True) if found else ())
    ]


def is_regular(row: Version) -> bool:
    """A `best` or a `last` file shares a step with the others only now and then."""
    return not (is_best(row) or is_last_name(row.name))


def _saves_in(ordered: Sequence[Version], shared: Keys) -> Iterator[list[int]]:
    """The turns of each save's versions."""
    found: dict[object, list[int]] = {}
    steps: list[list[int]] = []
    for turn, row in enumerate(ordered):
        keys = [(row.name, row.save_key), *((row.start, key) for key in shared[turn])]
        if (together := next((found[key] for key in keys if key in found), None)) is None:
            steps.append(together := [])
        together.append(turn)
        for key in keys:
            found.setdefault(key, together)
    for turns in steps:
        yield from _told_apart(ordered, turns) if len(turns) > 1 else [turns]


def _keys_of(row: Version, has_sisters: bool) -> Iterator[tuple[object, ...]]:
    """The parts of a save share one of these. A step within a file may differ from its name's."""
    save, epoch = row.checkpoint, progress_of(row.checkpoint)[0]
    if save.rank is not None:
        yield epoch, save.family, save.step, "ranks"
    elif save.step is not None and ((in_parts := is_saved_in_parts(save)) or has_sisters):
        named = parse_name(save.name.rpartition("/")[2])
        if in_parts and named.step is not None:
            yield epoch, save.format, named.step, named.step_kind, "by name"
        if in_parts:
            yield epoch, save.format, save.step, save.step_kind
        if has_sisters and named.step is not None:
            yield epoch, named.step, "sisters"


def _told_apart(ordered: Sequence[Version], turns: list[int]) -> Iterator[list[int]]:
    """Of a step that was saved several times, the last of each part go together, and so on."""
    newer: dict[str, dict[str, int]] = {}
    saves: dict[int, list[int]] = {}
    rows = [ordered[turn] for turn in turns]
    for turn in reversed(turns):
        row, age = ordered[turn], 0
        if row.sound or _is_a_later_try(row, rows):
            own = newer.setdefault(row.part, {})
            age = own.setdefault(row.save_key, len(own))
        saves.setdefault(age, []).append(turn)
    return iter(saves.values())


def _is_a_later_try(cut_short: Version, rows: Sequence[Version]) -> bool:
    """Whether the save that was cut short over a part has written another, which it lacked."""
    before = [row.arrival for row in rows if row.part == cut_short.part and row.sound]
    others = (row for row in rows if row.sound and not row.has_manifest)
    return cut_short.on_disk and any(row.arrival > max(before) for row in others if before)


def expected_ranks(family: Sequence[Version]) -> range:
    """Less the highest ones if they are off the disk and the first has saved twice without them.

    Each rank's versions are in order.
    """
    last_saves = {version.rank or 0: version for version in family if version.sound}
    ranks = sorted({version.rank or 0 for version in family})
    on_disk = {version.rank for version in family if version.on_disk}
    firsts = [v for v in family if v.rank == ranks[0] and v.status == "complete"]
    while len(firsts) > 1 and ranks[-1] not in on_disk and ranks[-1] != ranks[0]:
        last = last_saves.get(ranks[-1])
        if last and any(_reaches(last, first) for first in firsts[-2:]):
            break
        ranks.pop()
    return range(ranks[0], ranks[-1] + 1)


def _reaches(a: Version, b: Version) -> bool:
    if a.start == b.start:
        return (a.step or 0) >= (b.step or 0)
    return a.arrival >= b.arrival and (a.saved_at or 0) >= (b.saved_at or 0)
