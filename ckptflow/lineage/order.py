"""The order of a run's saves: by start, and within a start by step. It follows from the records."""

import heapq
import re
from collections.abc import Iterable, Sequence
from functools import cmp_to_key
from itertools import pairwise

from ckptflow.formats.keras import is_weights_file
from ckptflow.formats.rules import is_last_name
from ckptflow.lineage.times import copy_time, progress_of
from ckptflow.model.starts import Start
from ckptflow.model.versions import Version

_OTHER_MODEL = 1.2  # times the size of the weights


def in_order(versions: Iterable[Version], starts: Sequence[Start]) -> list[Version]:
    """`starts` are in order, and each version names one of them."""
    found: dict[str, dict[object, list[Version]]] = {start.id: {} for start in starts}
    for row in versions:
        scale = row.series, row.checkpoint.step_kind, row.step is None
        found[row.start].setdefault(scale, []).append(row)
    ordered: list[Version] = []
    for series in found.values():
        # From the newest back, so that a stray time among the old saves changes no choice.
        backwards = [_in_series_order(rows)[::-1] for rows in series.values()]
        ordered += [*heapq.merge(*backwards, key=cmp_to_key(_compare), reverse=True)][::-1]
    return ordered


def _compare(a: Version, b: Version) -> int:
    return 1 if is_later(a, b) else -1


def _in_series_order(rows: list[Version]) -> list[Version]:
    rows.sort(key=_place_in_series)
    if rows[0].checkpoint.epoch is not None and any(
        steps_ahead(*two) is None for two in pairwise(rows)
    ):
        rows.sort(key=lambda row: (row.arrival, row.time or 0))
    return rows


def _place_in_series(row: Version) -> tuple[object, ...]:
    by_step = progress_of(row.checkpoint)[:2] if not is_best(row) or "{" in row.series else ()
    version = row.id != row.save_key, row.archived_at or float("inf"), row.id
    return *by_step, row.arrival, row.time or 0, row.checkpoint.revision, row.name, *version


def is_best(row: Version) -> bool:
    """Such a file is written now and then, and may hold any earlier step."""
    return "best" in row.name.lower()


def steps_ahead(a: Version, b: Version) -> float | None:
    """Only its sign counts. None if their numbers do not count the same thing."""
    ours, theirs = a.checkpoint, b.checkpoint
    if ours.step is None or theirs.step is None:
        return None
    if (ours.family or ours.series) != (theirs.family or theirs.series):
        return ours.step - theirs.step if ours.step_kind == theirs.step_kind != "unknown" else None
    if ours.step_kind != theirs.step_kind:  # one's files hold the step, and names only count
        return (_numbers_in(a) > _numbers_in(b)) - (_numbers_in(a) < _numbers_in(b)) or None
    if by_name := progress_of(ours)[0] - progress_of(theirs)[0]:
        return by_name
    by_step = ours.step - theirs.step
    by_epoch = (
        ours.epoch - theirs.epoch if ours.epoch is not None and theirs.epoch is not None else 0
    )
    # One of the two counts anew, as a step does with each epoch.
    return None if by_step * by_epoch < 0 else by_step or by_epoch


def _numbers_in(row: Version) -> list[int]:
    return [int(number) for number in re.findall("[0-9]{1,18}", row.name)]


def comparable_steps(series: Sequence[Version]) -> list[int | None]:
    """A series' steps. Where files hold the step and names only count, a name's number is none."""
    if len({version.checkpoint.step_kind for version in series}) > 1 and any(
        v.checkpoint.step_kind == "step" and v.step not in _numbers_in(v) for v in series
    ):
        return [v.step if v.checkpoint.step_kind == "step" else None for v in series]
    return [version.step for version in series]


def is_later(a: Version, b: Version) -> bool:
    """For two checkpoints of one start, which has one clock."""
    if ahead := steps_ahead(a, b):
        return ahead > 0
    kinds = {a.checkpoint.step_kind, b.checkpoint.step_kind}
    has_steps = None not in (a.step, b.step) and (len(kinds) == 1 or "epoch" not in kinds)
    by_step = (a.step or 0) - (b.step or 0) if has_steps else 0
    seen_later = a.arrival - b.arrival
    if seen_later and (by_step * seen_later > 0 or a.is_ahead() or b.is_ahead()):
        return seen_later > 0
    if is_plainly_later(a, b) or is_plainly_later(b, a):
        return is_plainly_later(a, b)
    if seen_later and not by_step and a.time is None is b.time:
        return seen_later > 0
    return by_step > 0 if by_step else _preference(a) > _preference(b)


def is_plainly_later(a: Version, b: Version) -> bool:
    """By more than one copy could have left between them."""
    if a.trusted_time is None or b.saved_at is None or b.is_ahead():
        return False
    if a.time_source == b.time_source == "recorded":
        return a.trusted_time > b.saved_at
    # A lone file right after a copy, such as a stale last.ckpt, is the tail of that copy.
    margin = 10 * copy_time(a) if b.time is None else copy_time(a)
    return a.trusted_time - b.saved_at > max(margin, copy_time(b))


def _preference(row: Version) -> tuple[object, ...]:
    save = row.checkpoint
    return (
        save.resumable is True,
        save.revision,
        is_last_name(save.name),
        save.step is not None,
        not is_weights_file(save.name),  # Keras' `load_model` takes only the other
        [-ord(char) for char in save.series],
    )


def is_other_model(a: Version, b: Version) -> bool:
    sizes = [
        sum(f.size or 0 for f in row.checkpoint.files if f.role == "weights") for row in (a, b)
    ]
    return max(sizes) > _OTHER_MODEL * min(sizes)
