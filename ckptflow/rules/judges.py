"""The checks of a series by its own history: the rows that fail, each with its explanation.

The default suite wraps each in an expectation. They need only NumPy, so every install has them.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from ckptflow.model.findings import Finding, finding_on
from ckptflow.model.versions import Version
from ckptflow.rules.pace import (
    SIDE,
    Array,
    Rows,
    alike,
    attempt_ids,
    local_median,
    measure,
    rows_of,
    shifted,
    sound_with,
)
from ckptflow.settings import Thresholds
from ckptflow.text import human_duration, human_size

THRESHOLDS = {"gap_minimum": 600.0, "gap_factor": 1.1, "cadence_factor": 1.5, "size_change": 0.2}
_SMALLEST_CADENCE_CHANGE = 30.0  # seconds a save
_REGULAR_SHARE = 0.6  # of an attempt's intervals must have one stride for it to count as regular


class Failure(NamedTuple):
    row: int
    message: str
    lost_seconds: float | None = None


def _failures(index: Array, messages: Iterable[str]) -> list[Failure]:
    return [Failure(*each) for each in zip(index.tolist(), messages, strict=True)]


def _falls(rows: Rows, column: str, saves: Array) -> tuple[Array, Array, Array]:
    values = rows[column][saves]
    before = shifted(values, rows["series_id"][saves], 1)
    fell = values < before
    return saves[fell], before[fell], values[fell]


def step_resets(rows: Rows) -> list[Failure]:
    saves = sound_with(rows, "step")
    index, before, after = _falls(rows, "step", saves[~rows["given_up"][saves]])
    pairs = zip(before, after, strict=True)
    return _failures(index, (f"the step fell from {a:.0f} to {b:.0f}" for a, b in pairs))


def times_going_back(rows: Rows) -> list[Failure]:
    index, before, after = _falls(rows, "time", sound_with(rows, "time"))
    return _failures(
        index, (f"its time is {human_duration(by)} before the last save's" for by in before - after)
    )


def pauses(rows: Rows, gap_minimum: float, gap_factor: float) -> list[Failure]:
    intervals = measure(rows, gap_factor)
    paused = intervals.pauses(gap_minimum)
    took, due = intervals.seconds[paused], intervals.expected[paused]
    messages = (
        f"{human_duration(a)} since the last save, where {human_duration(b)} is usual: "
        f"{human_duration(a - b)} lost"
        for a, b in zip(took, due, strict=True)
    )
    found = zip(intervals.index[paused].tolist(), messages, (took - due).tolist(), strict=True)
    return [Failure(*each) for each in found]


def cadence_changes(
    rows: Rows, cadence_factor: float, gap_minimum: float, gap_factor: float
) -> list[Failure]:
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
    pairs, counts = np.unique(np.stack([groups, values], axis=1), axis=0, return_counts=True)
    order = np.lexsort((-counts, pairs[:, 0]))
    top = order[np.searchsorted(pairs[order, 0], groups)]
    return pairs[top, 1], counts[top]


def saves_off_stride(rows: Rows) -> list[Failure]:
    saves = sound_with(rows, "step")
    attempt, step = attempt_ids(rows, saves), rows["step"][saves]
    covered = step - shifted(step, attempt, 1)
    moved = covered > 0
    index, attempt, step, covered = (a[moved] for a in (saves, attempt, step, covered))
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
    return _failures(index[off], (f"step {a:.0f} is off the stride of {b:.0f}" for a, b in pairs))


def size_changes(rows: Rows, size_change: float) -> list[Failure]:
    saves = np.flatnonzero(rows["tensor_bytes"] > 0)
    size, series = rows["tensor_bytes"][saves], rows["series_id"][saves]
    one, two = shifted(size, series, 1), shifted(size, series, 2)
    # The return to the usual size after one odd save is no second change.
    changed = (np.abs(size - one) > size_change * one) & ~(np.abs(size - two) <= size_change * two)
    messages = (
        f"weights and optimizer take {human_size(b)}, after {human_size(a)} in the last save"
        for a, b in zip(one[changed], size[changed], strict=True)
    )
    return _failures(saves[changed], messages)


def _noted(notes: Array, counts: Array) -> list[Failure]:
    return [Failure(row, notes[row]) for row in np.flatnonzero(counts).tolist() if notes[row]]


def nonfinite_metrics(rows: Rows) -> list[Failure]:
    return _noted(rows["nonfinite"], ~rows["given_up"])


def bad_values(rows: Rows) -> list[Failure]:
    return _noted(rows["stretch"], rows["sickness"] == "bad_values")


def suspect_values(rows: Rows) -> list[Failure]:
    return _noted(rows["stretch"], rows["sickness"] == "suspect_values")


def loss_spikes(rows: Rows) -> list[Failure]:
    return _noted(rows["stretch"], rows["sickness"] == "loss_spike")


class Judge(NamedTuple):
    failures: Callable[..., list[Failure]]
    thresholds: tuple[str, ...] = ()


# By the kind of the findings that their failures become.
JUDGES = {
    "step_reset": Judge(step_resets),
    "timestamp_gap": Judge(pauses, ("gap_minimum", "gap_factor")),
    "timestamp_backwards": Judge(times_going_back),
    "cadence_change": Judge(cadence_changes, ("cadence_factor", "gap_minimum", "gap_factor")),
    "off_cadence": Judge(saves_off_stride),
    "size_change": Judge(size_changes, ("size_change",)),
    "nonfinite_metric": Judge(nonfinite_metrics),
    "bad_values": Judge(bad_values),
    "suspect_values": Judge(suspect_values),
    "loss_spike": Judge(loss_spikes),
}


def findings_of(series: Sequence[Sequence[Version]], thresholds: Thresholds) -> list[list[Finding]]:
    rows, versions = rows_of(series), [row for each in series for row in each]
    given = THRESHOLDS | thresholds.given()
    findings: list[list[Finding]] = [[] for _ in series]
    for kind, judge in JUDGES.items():
        for row, message, lost in judge.failures(rows, *map(given.get, judge.thresholds)):
            finding = finding_on(versions[row], kind, message, "suite", lost)
            findings[rows["series_id"][row]].append(finding)
    return findings
