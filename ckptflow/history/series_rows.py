"""The rows that the judges see: an array for each column, over all the series that changed."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ckptflow.formats.rules import moves_on
from ckptflow.history.health import nonfinite_metrics
from ckptflow.lineage.order import comparable_steps
from ckptflow.model.versions import Version

Array = NDArray[Any]
Rows = Mapping[str, Array]


def _tensor_bytes(row: Version) -> int:
    if row.status != "complete":
        return 0
    dropped = (file for file, _ in row.slimming.dropped) if row.slimming else ()
    own = (file for file in (*row.save.files, *dropped) if not moves_on(row.save, file))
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
        "given_up": np.array([row.diagnosis.given_up for row in rows], dtype=bool),
        "sickness": np.array([row.diagnosis.kind for row in rows], dtype=object),
        "stretch": np.array([row.diagnosis.finding for row in rows], dtype=object),
    }


def sound_with(rows: Rows, *columns: str) -> Array:
    """The positions of the sound saves of which these are known."""
    known = [~np.isnan(rows[column]) for column in columns]
    return np.flatnonzero(np.logical_and.reduce([rows["sound"], *known]))
