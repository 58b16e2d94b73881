"""The rows of a run's list of checkpoints: the newest, and those that people look for."""

import math
from collections import defaultdict

import numpy as np

from ckptflow.catalog.rows import Row
from ckptflow.history.retention import default_mode
from ckptflow.report import metrics
from ckptflow.report.histories import Array, Columns, RunHistory, where

_MOST_PINNED = 5000  # more would not fit the page's size


def leading_metric(history: RunHistory) -> str | None:
    """A loss or a score, on held-out data if there is one."""
    names = metrics.by_importance(history.metrics["metric"])
    judging = [name for name in names if metrics.kind_of(name) <= metrics.SCORE]
    finite = set(history.metrics["metric"][np.isfinite(history.metrics["value"])])
    others = [name for name in names if name in finite and metrics.kind_of(name) == metrics.OTHER]
    return next(iter([*filter(metrics.is_held_out, judging), *judging, *others]), None)


def rows(history: RunHistory, metric: str | None, most: int) -> list[Row]:
    """Newest first. Beyond the `most` newest come only those that have a mark."""
    every = history.checkpoints
    keys = (every["step"], every["attempt"], np.nan_to_num(every["time"]), every["is_latest"])
    every = where(every, np.lexsort((every["sequence"], *keys))[::-1])
    scored = where(history.metrics, history.metrics["metric"] == metric)
    values = dict(zip(scored["version"], scored["value"], strict=True))
    marks = _marks(every, metric, np.array([values.get(v, np.nan) for v in every["version"]]))
    listed = []
    for index in sorted({*range(min(most, len(every["name"]))), *marks}):
        row = {name: column[index] for name, column in every.items()}
        for name in ("step", "size"):
            row[name] = int(row[name]) if np.isfinite(row[name]) else None
        row["marks"] = ["latest"] * bool(row["is_latest"]) + marks.get(index, [])
        row["value"] = _figure(values.get(row["version"]))
        listed.append(row)
    return listed


def _marks(every: Columns, metric: str | None, values: Array) -> dict[int, list[str]]:
    """By row. Only a save that can still be had is the best or the last good one."""
    usable = every["is_held"] & (every["health"] != "bad")
    good = np.flatnonzero(usable & (every["health"] != "suspect"))[:1]
    best = np.flatnonzero(usable & np.isfinite(values))
    if metric and metrics.kind_of(metric) <= metrics.SCORE:
        sign = 1 if default_mode(metric) == "min" else -1
        best = best[np.argsort(sign * values[best], kind="stable")[:1]]
    else:
        best = best[:0]
    found = {
        "last good": good[~every["is_latest"][good]],
        "best": best,
        "trainer's best": np.setdiff1d(_trainers_best(every, usable), best),
        "pinned": np.flatnonzero(every["pinned"])[:_MOST_PINNED],
    }
    marks = defaultdict(list)
    for mark, indexes in found.items():
        for index in indexes.tolist():
            marks[index].append(mark)
    return marks


def _trainers_best(every: Columns, usable: Array) -> Array:
    naming = where(every, np.flatnonzero(every["best"].astype(bool))[:1])
    named = np.isin(every["name"], naming["best"]) & np.isin(every["job"], naming["job"])
    return np.flatnonzero(usable & named)[:1]


def _figure(value: float | None) -> str:
    if value is None:
        return "-"
    if math.isfinite(value):
        return f"{value:.5g}"
    return "NaN" if math.isnan(value) else "-" * bool(value < 0) + "\N{INFINITY}"
