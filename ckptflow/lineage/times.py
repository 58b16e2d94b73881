"""When a save was made, and whether its mtimes tell that or only record a copy."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

from ckptflow.model.checkpoints import Checkpoint
from ckptflow.model.versions import TimeSource, Version, by_series

STEADY = 0.3  # seconds for which a save must stay unchanged, if nothing else vouches for it
_FASTEST_SAVE = 0.1  # seconds; nothing trains between two saves that are closer
_SLOW_COPY = 100e6  # bytes a second
_LONGEST_COPY = 120.0
_LONGEST_REST = 86400.0
_UNEVEN = 5  # times the next longest gap
_YEAR_3000 = 32503680000.0


def modified_at(save: Checkpoint) -> float | None:
    """The mtime of the weights that a resume needs. Files added later do not move it."""
    weights = [file.mtime_ns for file in save.files if file.role == "weights"]
    newest = max(weights or [file.mtime_ns for file in save.files], default=0)
    if len(weights) > 1:
        newest = _end_of_own_weights(save, sorted(weights))
    return _plausible(newest / 1e9) or _plausible(save.changed_at)


def _end_of_own_weights(save: Checkpoint, mtimes: list[int]) -> int:
    """Those written before the training state, or in one go with them; an export comes later."""
    optimizer = max((f.mtime_ns for f in save.files if f.role == "optimizer"), default=0)
    last = next((f.mtime_ns for f in save.files if f.path == save.written_last), 0)
    state_at = min(filter(None, (optimizer, last)), default=0)
    end = max((mtime for mtime in mtimes if mtime <= state_at), default=mtimes[0])
    for mtime in mtimes:
        if end < mtime <= end + writing_time(size_of(save)) * 1e9:
            end = mtime
    return end


def size_of(save: Checkpoint) -> int:
    return sum(file.size or 0 for file in save.files)


def last_activity(save: Checkpoint) -> float:
    newest = max((file.mtime_ns for file in save.files), default=0)
    return max(newest / 1e9, save.changed_at or 0)


def quiet_for(save: Checkpoint, now: float, unchanged_since: float) -> float:
    """How long nothing has been written. An mtime in the future cannot tell that."""
    if (activity := last_activity(save)) <= now:
        return now - activity
    return now - min(save.source_changed_at or now, unchanged_since, now)


def time_of(save: Checkpoint) -> tuple[float | None, TimeSource]:
    if recorded := _plausible(save.recorded_at):
        return recorded, "recorded"
    if not save.listed and (modified := modified_at(save)):
        return modified, "mtime"
    return None, "unknown"


def _plausible(time: float | None) -> float | None:
    # Whole microseconds, so that a time comes back from the catalog as it went in.
    return round(time * 1e6) / 1e6 if time is not None and 0 < time < _YEAR_3000 else None


def writing_time(size: int) -> float:
    return 1 + min(size / _SLOW_COPY, _LONGEST_COPY)


def copy_time(version: Version) -> float:
    """How far apart one copy can leave the mtimes of this checkpoint and its neighbour."""
    return writing_time(version.size or 0)


def find_copies(arrivals: Sequence[Version], known: Sequence[Version]) -> list[Version]:
    """Of saves that appeared together, those whose mtimes are a copy's or a checkout's."""
    times = {v.id: time for v in arrivals if v.on_disk and (time := modified_at(v.checkpoint))}
    ordered = sorted((v for v in arrivals if v.id in times), key=lambda v: (times[v.id], v.name))
    ordered = [version for version in ordered if version.status != "broken"]
    in_text_order = _in_text_order([v for v in ordered if v.step is not None])
    copied: list[Version] = []
    every_series = by_series(ordered).values()
    for series in every_series:
        in_text_order += _in_text_order(series)
        copied += _too_close(series, times)
        positions = [v.checkpoint.position for v in series if v.checkpoint.position is not None]
        if positions != sorted(positions):
            copied += series
    if _in_one_go([times[version.id] for version in in_text_order], known):
        copied += in_text_order
    if moments := [times[version.id] for version in copied]:
        # A save with no neighbour in its series, such as the final model, came with the others.
        start, end = min(moments), max(moments)
        alone = (series[0] for series in every_series if len(series) == 1)
        copied += [v for v in alone if start - copy_time(v) < times[v.id] < end + copy_time(v)]
    return [version for version in copied if version.time_source == "mtime"]


def _in_one_go(moments: list[float], known: Sequence[Version]) -> bool:
    """A copy neither rests nor has the trainer save in the middle of it."""
    *others, longest = sorted(b - a for a, b in pairwise(sorted(set(moments)))) or [0]
    pace = max(_UNEVEN * max(others, default=_LONGEST_REST), _LONGEST_COPY)
    if not moments or longest > min(pace, _LONGEST_REST):
        return False
    start, end = min(moments), max(moments)
    return not any(version.time and start < version.time < end for version in known)


def progress_of(save: Checkpoint) -> tuple[float, int, int]:
    """In a name such as `epoch1_iter50`, the step may start anew with each epoch."""
    epoch = save.epoch if save.epoch and "{epoch}" in save.series and "{step}" in save.series else 0
    return epoch, -1 if save.step is None else save.step, save.revision


def _contradicts_steps(versions: Sequence[Version]) -> bool:
    numbered = [version.checkpoint for version in versions if version.step is not None]
    return any(
        a.step_kind == b.step_kind
        and (a.step or 0, a.revision) > (b.step or 0, b.revision)
        and (a.series != b.series or progress_of(a) > progress_of(b))
        for a, b in pairwise(numbered)
        if a.rank == b.rank
    )


def _in_text_order(versions: Sequence[Version]) -> list[Version]:
    """The leading saves, if they were written in the order of their names against their steps."""
    end = next(
        (i + 1 for i, (a, b) in enumerate(pairwise(versions)) if a.name > b.name), len(versions)
    )
    copy, rest = versions[:end], versions[end:]
    highest = max((version.step or 0 for version in copy), default=0)
    went_on = not rest or (rest[0].step or 0) > highest
    return list(copy) if went_on and _contradicts_steps(copy) else []


def _too_close(series: Sequence[Version], times: dict[str, float]) -> Iterator[Version]:
    bursts = [list(series[:1])]
    for before, after in pairwise(series):
        apart = times[after.id] - times[before.id]
        if apart < _FASTEST_SAVE:
            yield from (before, after)
        if apart < copy_time(after):
            bursts[-1].append(after)
        else:
            bursts.append([after])
    for burst in bursts:
        if _contradicts_steps(burst):
            yield from burst


def rest_needed(save: Checkpoint, quiet: float) -> float:
    """For one that cannot be checked. Files that were all written in one go need only be closed."""
    times = sorted(file.mtime_ns / 1e9 for file in save.files)
    gap = max((b - a for a, b in pairwise(times)), default=0)
    return min(quiet, max(STEADY, 2 * gap)) if save.is_unknown else quiet
