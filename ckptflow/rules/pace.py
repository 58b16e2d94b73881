"""The rows that the judges see, and how long each interval between saves should have taken.

All series are judged at once, as arrays; rows are in order within each series.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ckptflow.formats.rules import moves_on
from ckptflow.lineage.order import comparable_steps
from ckptflow.model.versions import Version
from ckptflow.rules.health import nonfinite_metrics

Array = NDArray[Any]
Rows = Mapping[str, Array]


def _tensor_bytes(row: Version) -> int:
    if row.status != "complete" or row.is_copy:
        return 0
    dropped = (file for file, _ in row.slimming.dropped) if row.slimming else ()
    own = (file for file in (*row.checkpoint.files, *dropped) if not moves_on(row.checkpoint, file))
    return sum(file.size or 0 for file in own if file.role in ("weights", "optimizer"))


def rows_of(series: Sequence[Sequence[Version]]) -> Rows:
    rows = [row for versions in series for row in versions]
    return {
        "series_id": np.repeat(np.arange(len(series)), list(map(len, series))),
        "sound": np.array([row.sound for row in rows], dtype=bool),
        "attempt": np.array([row.attempt for row in rows], dtype=int),
        "step": np.array([n for each in series for n in comparable_steps(each)], dtype=float),
        "time": np.array([row.time for row in rows], dtype=float),
        "tensor_bytes": np.array(list(map(_tensor_bytes, rows)), dtype=float),
        "nonfinite": np.array(list(map(nonfinite_metrics, rows)), dtype=object),
        "given_up": np.array([row.diagnosis.given_up or row.is_copy for row in rows], dtype=bool),
        "sickness": np.array([row.diagnosis.kind for row in rows], dtype=object),
        "stretch": np.array([row.diagnosis.finding for row in rows], dtype=object),
    }


def sound_with(rows: Rows, *columns: str) -> Array:
    """The positions of the sound saves of which these are known."""
    known = [~np.isnan(rows[column]) for column in columns]
    return np.flatnonzero(np.logical_and.reduce([rows["sound"], *known]))


SIDE = 5  # intervals on each side that make up the local cadence
_LASTING = 3  # this many alike intervals in a row are a cadence, not pauses
_JITTER_SIGMAS = 5
_ALWAYS_A_PAUSE = 4.0  # times the cadence, however irregular the series is


def shifted(values: Array, groups: Array, by: int) -> Array:
    """The value `by` rows earlier (later, if negative) in the same group; else NaN."""
    result = np.full(len(values), np.nan)
    if 0 < abs(by) < len(values):
        here, there = slice(by, None), slice(None, -by)
        if by < 0:
            here, there = slice(None, by), slice(-by, None)
        result[here] = np.where(groups[here] == groups[there], values[there], np.nan)
    return result


def local_median(values: Array, groups: Array, offsets: range) -> tuple[Array, Array]:
    """The lower median of the rows at those offsets, so that one pause in two does not win."""
    window = np.empty((len(values), len(offsets)))
    for column, by in enumerate(offsets):
        window[:, column] = shifted(values, groups, by)
    window.sort(axis=1)
    counts = (~np.isnan(window)).sum(axis=1)
    return window[np.arange(len(values)), np.maximum(counts - 1, 0) // 2], counts


def _group_medians(values: Array, groups: Array) -> tuple[Array, Array]:
    """For each row, the median of its group's known values, or 0, and the group's size."""
    _, firsts, group, sizes = np.unique(
        groups, return_index=True, return_inverse=True, return_counts=True
    )
    ordered = np.nan_to_num(values[np.lexsort((values, groups))])  # NaN comes last
    known = np.bincount(group[~np.isnan(values)], minlength=len(sizes))
    lower, upper = (ordered[firsts + np.maximum(n, 0) // 2] for n in (known - 1, known))
    return ((lower + upper) / 2)[group], sizes[group]


def attempt_ids(rows: Rows, saves: Array) -> Array:
    series, attempt = rows["series_id"][saves], rows["attempt"][saves]
    starts = np.ones(len(saves), dtype=bool)
    starts[1:] = (series[1:] != series[:-1]) | (attempt[1:] != attempt[:-1])
    return np.cumsum(starts)


def alike(a: Array, b: Array, factor: Array | float) -> Array:
    return np.asarray((a <= b * factor) & (b <= a * factor))


@dataclass(frozen=True)
class Intervals:
    """An entry for each interval that moved forward in both step and time, within an attempt."""

    index: Array  # the row of the save that ends it
    series: Array
    attempt: Array
    seconds: Array
    steps: Array
    tolerance: Array  # how many times its cadence an interval of this attempt takes by chance
    expected: Array  # seconds; NaN if it has no neighbour

    @property
    def pace(self) -> Array:
        return np.asarray(self.seconds / self.steps)

    def pauses(self, minimum: float) -> Array:
        pace, group, tolerance = self.pace, self.attempt, self.tolerance
        near = {by: alike(pace, shifted(pace, group, by), tolerance) for by in (-2, -1, 1, 2)}
        lasting = (near[1] & near[2]) | (near[1] & near[-1]) | (near[-1] & near[-2])
        # Near either end of an attempt, two alike intervals may be the start of a cadence.
        at_an_end = np.isnan(shifted(pace, group, _LASTING)) | np.isnan(
            shifted(pace, group, -_LASTING)
        )
        lasting |= at_an_end & (near[1] | near[-1])
        # A trainer that saves by the clock is on time, however few steps it covered.
        on_time = np.zeros(len(pace), dtype=bool)
        for side in (1, -1):
            one, two = (shifted(self.seconds, group, side * by) for by in (1, 2))
            on_time |= alike(self.seconds, one, 1.1) & alike(self.seconds, two, 1.1)
        too_long = (self.seconds - self.expected >= minimum) & (
            self.seconds > self.expected * tolerance
        )
        return np.asarray(too_long & ~lasting & ~on_time)


def measure(rows: Rows, factor: float) -> Intervals:
    saves = sound_with(rows, "time", "step")
    attempt, time, step = attempt_ids(rows, saves), rows["time"][saves], rows["step"][saves]
    seconds, steps = time - shifted(time, attempt, 1), step - shifted(step, attempt, 1)
    # One wrong timestamp makes the interval on its other side look long.
    beside_a_jump = (shifted(seconds, attempt, 1) < 0) | (shifted(seconds, attempt, -1) < 0)
    usable = (seconds > 0) & (steps > 0) & ~beside_a_jump
    attempt, seconds, steps = attempt[usable], seconds[usable], steps[usable]
    pace = seconds / steps
    before, n_before = local_median(pace, attempt, range(1, SIDE + 1))
    after, n_after = local_median(pace, attempt, range(-SIDE, 0))
    # One or two intervals after this one may be pauses themselves.
    doubtful = (n_after < _LASTING) & ((n_before >= _LASTING) | ((n_before > 0) & (after > pace)))
    after = np.where(doubtful, np.nan, after)
    expected = np.fmax(before, after) * steps
    return Intervals(
        index=saves[usable],
        series=rows["series_id"][saves[usable]],
        attempt=attempt,
        seconds=seconds,
        steps=steps,
        tolerance=_tolerance(pace, before, after, attempt, factor),
        expected=expected,
    )


def _tolerance(pace: Array, before: Array, after: Array, attempt: Array, factor: float) -> Array:
    """Wider for an attempt that jitters, and for one too short to show how much it does."""
    sides = np.log(np.stack([np.where(np.isnan(before), after, before), after]))
    sides[1] = np.where(np.isnan(sides[1]), sides[0], sides[1])
    # Next to a change of cadence, the distance to the far side is no jitter.
    at_a_change = np.abs(sides[0] - sides[1]) > np.log(1.5)
    to_nearer = np.abs(np.log(pace) - sides).min(axis=0)
    to_both = np.abs(np.log(pace) - sides.mean(axis=0))
    off, count = _group_medians(np.where(at_a_change, to_nearer, to_both), attempt)
    sigma = 1.4826 * off
    jitter = np.exp(np.minimum(_JITTER_SIGMAS * sigma, np.log(_ALWAYS_A_PAUSE)))
    floor = 1 + np.minimum(4 / np.maximum(count, 1), 0.5)
    tolerance = np.where(count >= SIDE, np.maximum(jitter, floor), floor)
    return np.maximum(np.where(count <= 2, _ALWAYS_A_PAUSE, tolerance), factor)
