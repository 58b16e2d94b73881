"""The rows that the suite sees: one frame for all the series that changed."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from ckptflow.formats.rules import moves_on
from ckptflow.history.health import nonfinite_metrics
from ckptflow.history.order import comparable_steps
from ckptflow.model.versions import Version

# A run's name and the rows of one of its series, in order.
Series = tuple[str, list[Version]]
METRIC_PREFIX = "metric."


def _tensor_bytes(row: Version) -> int:
    if row.status != "complete":
        return 0
    dropped = (file for file, _ in row.slimming.dropped) if row.slimming else ()
    own = (file for file in (*row.save.files, *dropped) if not moves_on(row.save, file))
    return sum(file.size or 0 for file in own if file.role in ("weights", "optimizer"))


def build_frame(series: Sequence[Series], *, for_users: bool) -> pd.DataFrame:
    """`for_users` adds the catalog's columns and one per metric."""
    rows = [row for _, versions in series for row in versions]
    frame = pd.DataFrame(
        {
            "series_id": np.repeat(np.arange(len(series)), [len(each) for _, each in series]),
            "sound": np.array([row.sound for row in rows], dtype=bool),
            "attempt": np.array([row.attempt for row in rows], dtype=int),
            "step": np.array(
                [n for _, each in series for n in comparable_steps(each)], dtype=float
            ),
            "time": np.array([row.time for row in rows], dtype=float),
            "tensor_bytes": np.array(list(map(_tensor_bytes, rows)), dtype=float),
            "nonfinite": pd.Series(list(map(nonfinite_metrics, rows)), dtype=object),
            "given_up": np.array([row.diagnosis.given_up for row in rows], dtype=bool),
            "sickness": pd.Series([row.diagnosis.kind for row in rows], dtype=object),
            "stretch": pd.Series([row.diagnosis.finding for row in rows], dtype=object),
        }
    )
    if not for_users:
        return frame
    import pyarrow as pa

    from ckptflow.catalog.tables import checkpoints_table

    catalog = pa.concat_tables(checkpoints_table(*each) for each in series).to_pandas()
    catalog = catalog.drop(columns=frame.columns, errors="ignore")
    metrics = pd.DataFrame([dict(row.save.metrics) for row in rows], index=frame.index)
    return pd.concat([frame, catalog, metrics.add_prefix(METRIC_PREFIX)], axis=1)
