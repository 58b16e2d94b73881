"""The rows of a run's list of checkpoints: the newest, and those that people look for."""

import numpy as np

from ckptflow.catalog.rows import Row
from ckptflow.report.histories import RunHistory, where
from ckptflow.report.standing import EXTREMES, marks_of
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


def bests(history: RunHistory, most: int) -> list[Row]:
    """The best save for each metric. Both ends, where nothing says which is the good one."""
    every, leaders = history.checkpoints, {row["metric"]: row for row in history.leaders}
    places = {version: index for index, version in enumerate(every["version"])} if leaders else {}
    names = sorted(ranking.by_importance(leaders), key=lambda name: not leaders[name]["mode"])
    found = []
    for row in (leaders[name] for name in names[:most]):
        modes = [row["mode"]] if row["mode"] else ["max", "min"]
        is_flat = row["min_value"] == row["max_value"]
        for mode in modes[:1] if is_flat else modes:
            at = places[row[mode]]
            found.append(
                {
                    "metric": row["metric"],
                    "has_two": not (row["mode"] or is_flat),
                    "end": "no other value" if is_flat else EXTREMES[mode],
                    "value": figure(row[f"{mode}_value"]),
                    "step": int(every["step"][at]) if np.isfinite(every["step"][at]) else None,
                }
                | {name: every[name][at] for name in ("name", "whereabouts")}
            )
    return found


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
