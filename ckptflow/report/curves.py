"""The runs' metrics, thinned, for the chart that the page's script draws of those chosen."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from ckptflow.catalog.rows import Row
from ckptflow.report.histories import Columns, Histories, where
from ckptflow.report.plot import extremes
from ckptflow.report.standing import step_word
from ckptflow.rules import ranking
from ckptflow.text import abridged, printable

_CURVES_IN_ALL, _POINTS_IN_ALL = 4000, 80_000
_MOST_METRICS, _MOST_POINTS = 200, 1000  # of a run, and of a curve
_LARGEST = 1e300


def curves_of(histories: Histories, runs: Sequence[Row]) -> dict[str, Any]:
    """A run's curves are by the metric's number: steps, values, and how many were left out."""
    tables = [histories.metrics_of(run) for run in runs]
    names = ranking.by_importance(name for table in tables for name in set(table["metric"]))
    numbers = {name: number for number, name in enumerate(names)}
    most = min(_CURVES_IN_ALL // max(len(runs), 1), _MOST_METRICS)
    own = [sorted(set(table["metric"]), key=numbers.__getitem__)[:most] for table in tables]
    points = min(_POINTS_IN_ALL // max(sum(map(len, own)), 1), _MOST_POINTS)
    used = {name for each in own for name in each}
    return {
        "metrics": {numbers[name]: abridged(printable(name), 120) for name in used},
        "units": list(map(step_word, runs)),
        "runs": [
            {numbers[name]: _curve(where(table, table["metric"] == name), points) for name in each}
            for table, each in zip(tables, own, strict=True)
        ],
    }


def _curve(rows: Columns, most: int) -> tuple[list[int], list[float], int]:
    """Of one series, without the steps that a restart undid."""
    rows = where(rows, rows["series"] == Counter(rows["series"]).most_common(1)[0][0])
    later = np.r_[np.minimum.accumulate(rows["step"][::-1])[::-1][1:], np.inf]
    rows = where(rows, rows["step"] < later)
    is_sound = (np.abs(rows["value"]) < _LARGEST) & (rows["health"] != "bad")
    steps, values = rows["step"][is_sound], rows["value"][is_sound]
    kept = extremes(values, most)
    rounded = [float(f"{value:.5g}") for value in values[kept]]
    return list(map(int, steps[kept])), rounded, int((~is_sound).sum())
