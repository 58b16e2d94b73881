"""What each of the custom expectations tests: the rows that fail, each with its explanation."""

from collections.abc import Iterable

import numpy as np
import pandas as pd

from ckptflow.expectations.pace import (
    SIDE,
    Array,
    alike,
    attempt_ids,
    local_median,
    measure,
    shifted,
)
from ckptflow.text import human_duration, human_size

_SMALLEST_CADENCE_CHANGE = 30.0  # seconds a save
_REGULAR_SHARE = 0.6  # of an attempt's intervals must have one stride for it to count as regular


def _failures(index: Array, messages: Iterable[str], lost: Array | None = None) -> pd.DataFrame:
    columns = {"message": list(messages), "lost_seconds": np.nan if lost is None else lost}
    return pd.DataFrame(columns, index=index)


def _falls(rows: pd.DataFrame, column: str) -> tuple[Array, Array, Array]:
    saves = rows[rows["sound"] & rows[column].notna()]
    values = saves[column].to_numpy(float)
    before = shifted(values, saves["series_id"].to_numpy(), 1)
    fell = values < before
    return saves.index.to_numpy()[fell], before[fell], values[fell]


def step_resets(rows: pd.DataFrame) -> pd.DataFrame:
    index, before, after = _falls(rows[~rows["given_up"]], "step")
    pairs = zip(before, after, strict=True)
    return _failures(index, (f"the step fell from {a:.0f} to {b:.0f}" for a, b in pairs))


def times_going_back(rows: pd.DataFrame) -> pd.DataFrame:
    index, before, after = _falls(rows, "time")
    return _failures(
        index, (f"its time is {human_duration(by)} before the last save's" for by in before - after)
    )


def pauses(rows: pd.DataFrame, gap_minimum: float, gap_factor: float) -> pd.DataFrame:
    intervals = measure(rows, gap_factor)
    paused = intervals.pauses(gap_minimum)
    took, due = intervals.seconds[paused], intervals.expected[paused]
    messages = (
        f"{human_duration(a)} since the last save, where {human_duration(b)} is usual: "
        f"{human_duration(a - b)} lost"
        for a, b in zip(took, due, strict=True)
    )
    return _failures(intervals.index[paused], messages, took - due)


def cadence_changes(
    rows: pd.DataFrame, cadence_factor: float, gap_minimum: float, gap_factor: float
) -> pd.DataFrame:
    intervals = measure(rows, gap_factor)
    usual = ~intervals.pauses(gap_minimum)
    pace, steps, series = intervals.pace[usual], intervals.steps[usual], intervals.series[usual]
    old, n_old = local_median(pace, series, range(1, SIDE + 1))
    new, n_new = local_median(pace, series, range(-SIDE + 1, 0))
    factor = np.maximum(cadence_factor, intervals.tolerance[usual])
    changed = (n_old >= 3) & (n_new >= 3) & ~alike(old, new, factor)
    changed &= np.abs(new - old) * steps >= _SMALLEST_CADENCE_CHANGE
    changed &= np.abs(np.log(pace / new)) < np.abs(np.log(pace / old))
    # The windows show one change for several rows; the first of them reports it.
    first = changed.copy()
    for by in range(1, SIDE):
        first &= shifted(changed.astype(float), series, by) != 1
    seconds, messages = intervals.seconds[usual], []
    bounds = np.flatnonzero(first | (shifted(series.astype(float), series, 1) != series))
    bounds = np.append(bounds, len(seconds))
    for at in np.flatnonzero(first):
        number = np.searchsorted(bounds, at)
        was = np.median(seconds[bounds[number - 1] : at])
        now = np.median(seconds[at : bounds[number + 1]])
        message = f"the cadence changed from {was:,.0f} s to {now:,.0f} s a save"
        if alike(was, now, 1.2):
            message = f"the pace changed from {old[at]:.3g} s to {new[at]:.3g} s a step"
        messages.append(message)
    return _failures(intervals.index[usual][first], messages)


def _most_common(values: Array, groups: Array) -> tuple[Array, Array]:
    """For each row, its group's most common value and how often that occurs."""
    pairs = pd.DataFrame({"group": groups, "value": values}).value_counts().reset_index()
    top = pairs.drop_duplicates("group").set_index("group").reindex(groups)
    return top["value"].to_numpy(float), top["count"].to_numpy(float)


def saves_off_stride(rows: pd.DataFrame) -> pd.DataFrame:
    saves = rows[rows["sound"] & rows["step"].notna()]
    attempt, step = attempt_ids(saves), saves["step"].to_numpy(float)
    covered = step - shifted(step, attempt, 1)
    moved = covered > 0
    index, attempt, step, covered = (a[moved] for a in (saves.index, attempt, step, covered))
    stride, count = _most_common(covered, attempt)
    regular = (count >= 3) & (count >= _REGULAR_SHARE * np.bincount(attempt)[attempt])
    same = {by: shifted(covered, attempt, by) == covered for by in (-2, -1, 1, 2)}
    new_stride = (same[1] & same[2]) | (same[1] & same[-1]) | (same[-1] & same[-2])
    # The save that returns to the grid after one or two odd ones is not off it.
    on_grid = (step % stride == 0) | (covered % stride == 0)
    for by in (2, 3):
        on_grid |= (step - shifted(step, attempt, by)) % stride == 0
    off = regular & ~on_grid & ~new_stride
    pairs = zip(step[off], stride[off], strict=True)
    return _failures(
        np.asarray(index[off]), (f"step {a:.0f} is off the stride of {b:.0f}" for a, b in pairs)
    )


def size_changes(rows: pd.DataFrame, size_change: float) -> pd.DataFrame:
    saves = rows[rows["tensor_bytes"] > 0]
    size, series = saves["tensor_bytes"].to_numpy(float), saves["series_id"].to_numpy()
    one, two = shifted(size, series, 1), shifted(size, series, 2)
    # The return to the usual size after one odd save is no second change.
    changed = (np.abs(size - one) > size_change * one) & ~(np.abs(size - two) <= size_change * two)
    messages = (
        f"weights and optimizer take {human_size(b)}, after {human_size(a)} in the last save"
        for a, b in zip(one[changed], size[changed], strict=True)
    )
    return _failures(saves.index.to_numpy()[changed], messages)


def nonfinite_metrics(rows: pd.DataFrame) -> pd.DataFrame:
    notes = rows.loc[~rows["given_up"], "nonfinite"].dropna()
    return _failures(notes.index.to_numpy(), notes)


def _stretches(rows: pd.DataFrame, kind: str) -> pd.DataFrame:
    firsts = rows.loc[rows["sickness"] == kind, "stretch"].dropna()
    return _failures(firsts.index.to_numpy(), firsts)


def bad_values(rows: pd.DataFrame) -> pd.DataFrame:
    return _stretches(rows, "bad_values")


def suspect_values(rows: pd.DataFrame) -> pd.DataFrame:
    return _stretches(rows, "suspect_values")


def loss_spikes(rows: pd.DataFrame) -> pd.DataFrame:
    return _stretches(rows, "loss_spike")
