"""Two writers: two starts, in two folders, that both go on saving."""

import math
from bisect import bisect_right
from collections.abc import Callable, Sequence
from itertools import combinations, groupby, pairwise
from operator import attrgetter

from ckptflow.model.history import History
from ckptflow.model.saves import Save
from ckptflow.model.starts import Start
from ckptflow.model.versions import Version

_ACTIVE_FOLDERS = 16  # only the newest can be rivals
_SAVES_UNTIL_STOPPED = 3


def rivals_in(history: History) -> list[Start]:
    """The last start of each folder that saves into the run at the same time as another."""
    saved = {row.start for row in history.versions if row.status == "complete"}
    last = {start.writer: start for start in history.starts if start.id in saved}
    if len(last) < 2:
        return []
    rows = _whole(history.saves)
    rows = [row for row in rows if (row.first_seen or 0) > (history.finished_at or 0)]
    own: dict[str, list[Version]] = {}
    launched = {start.id: start.writer for start in history.starts if start.is_launch}
    for row in rows:  # a launch may have saved into a new folder below its own
        own.setdefault(launched.get(row.start, row.writer), []).append(row)
    active = [start for start in last.values() if start.writer in own and not start.end]
    active.sort(key=lambda start: own[start.writer][-1].arrival)
    active = [s for s in active[-_ACTIVE_FOLDERS:] if not _has_stopped(own[s.writer], rows)]
    rivals: dict[str, Start] = {}
    for pair in (each for each in combinations(active, 2) if each[0].place != each[1].place):
        writers = {start.writer for start in pair}
        starts = [start for start in history.starts if start.writer in writers]
        # What one had saved when the other went on from the run's saves was handed over.
        since: float = max(taken_over(start, history.version) for start in starts)
        a, b = ([v for v in own[start.writer] if not _has_left(start, v)] for start in pair)
        # A launch comes after all that it knew, unless they were rivals by then.
        for until in (*(s.seen for s in starts if s.is_launch), math.inf):
            if _overlap(_between(a, since, until), _between(b, since, until)):
                rivals |= {start.writer: start for start in pair}
                break
            since = max(since, until)
    return sorted(rivals.values(), key=attrgetter("place"))


def _between(rows: Sequence[Version], since: float, until: float) -> Sequence[Version]:
    first, last = (bisect_right(rows, at, key=attrgetter("arrival")) for at in (since, until))
    return rows[first:last]


def _has_left(start: Start, row: Version) -> bool:
    """Whether it went on from before that save, which an earlier start of its folder had made."""
    step = start.parent.step if start.parent else None
    return (
        row.arrival <= start.seen and row.start != start.id and (row.step or 0) > (step or math.inf)
    )


def taken_over(start: Start, version: Callable[[str], Version | None]) -> int:
    """The arrival up to which it knew other folders' saves, if it went on from one of them."""
    parent = version(start.parent.version) if start.parent else None
    if parent is None or parent.writer == start.writer:
        return 0
    return parent.arrival if start.is_inferred else start.seen


def has_outlasted(
    saves: Sequence[Save], other: Start, others: Sequence[Save], finished_at: float | None
) -> bool:
    """Whether these went on beside a later start, and after it."""
    if saves[-1].last.arrival <= others[-1].last.arrival:
        return False
    ours, theirs = _whole(saves), _whole(others)
    # What a dead host had not uploaded arrives late too, but all at once.
    if not theirs or len({row.arrival for row in ours if row.arrival > theirs[0].arrival}) < 2:
        return False
    is_finished = (finished_at or 0) >= (theirs[-1].first_seen or 0)
    return bool(other.end) or is_finished or _has_stopped(theirs, ours)


def _whole(saves: Sequence[Save]) -> list[Version]:
    rows = (save.last for save in saves if save.last.status == "complete")
    return sorted(rows, key=attrgetter("arrival"))


def _overlap(a: Sequence[Version], b: Sequence[Version]) -> bool:
    """Whether they were saved at the same time, or seen in turns."""

    def in_this(name: str) -> bool:
        xs, ys = ([x for x in map(attrgetter(name), rows) if x is not None] for rows in (a, b))
        return bool(xs and ys) and min(xs) <= max(ys) and min(ys) <= max(xs)

    turns = len([*groupby(v.writer for v in sorted([*a, *b], key=attrgetter("arrival")))])
    is_at_once = in_this("time") and (turns == 3 or in_this("checkpoint.step"))
    return bool(a and b) and (turns >= 4 or is_at_once)


def _has_stopped(own: Sequence[Version], saves: Sequence[Version]) -> bool:
    """Whether others have saved several times since, for several of its own intervals."""
    later = [row for row in saves if row.arrival > own[-1].arrival]
    if len({row.arrival for row in later}) < _SAVES_UNTIL_STOPPED:
        return False
    # Each span is measured on one folder's clock.
    times = [row.saved_at or 0 for row in own[-10:]]
    interval = max((b - a for a, b in pairwise(times)), default=0)
    since = [row.saved_at or 0 for row in later if row.writer == later[-1].writer]
    return max(since) - min(since) >= _SAVES_UNTIL_STOPPED * interval
