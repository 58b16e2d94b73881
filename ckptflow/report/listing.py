"""The rows of a run's list of checkpoints: the newest, and those that people look for."""

import numpy as np

from ckptflow.catalog.rows import Row
from ckptflow.report.histories import RunHistory, where
from ckptflow.report.standing import marks_of
from ckptflow.rules import ranking
from ckptflow.text import figure

_MOST_PINNED = 5000  # more would not fit the page's size


def leading_metric(history: RunHistory) -> str | None:
    """The one by which the best is chosen; else a loss or a score, else any other."""
    if (best := history.summary["best"]) and best["metric"]:
        return str(best["metric"])
    names = ranking.by_importance(history.metrics["metric"])
    finite = set(history.metrics["metric"][np.isfinite(history.metrics["value"])])
    others = [name for name in names if name in finite and ranking.kind_of(name) == ranking.OTHER]
    return next(iter([*ranking.telling_metrics(names), *others]), None)


def rows(history: RunHistory, metric: str | None, most: int) -> list[Row]:
    """Newest first. Beyond the `most` newest come only those that have a mark."""
    every = history.checkpoints
    keys = (every["step"], every["attempt"], np.nan_to_num(every["time"]), every["is_latest"])
    every = where(every, np.lexsort((every["sequence"], *keys))[::-1])
    scored = where(history.metrics, history.metrics["metric"] == metric)
    values = dict(zip(scored["version"], scored["value"], strict=True))
    run = history.summary
    sought = (run["best"], run["last_good"], run["best"] and run["best"]["by_metric"])
    marked = np.flatnonzero(np.isin(every["version"], [each["version"] for each in sought if each]))
    pinned = np.flatnonzero(every["pinned"])[:_MOST_PINNED]
    listed = []
    for index in sorted({*range(min(most, len(every["name"]))), *marked, *pinned}):
        row = {name: column[index] for name, column in every.items()}
        for name in ("step", "size"):
            row[name] = int(row[name]) if np.isfinite(row[name]) else None
        row["marks"] = marks_of(row, run)
        row["value"] = figure(values.get(row["version"]))
        listed.append(row)
    return listed
