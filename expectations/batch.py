"""The rows that the suite sees: one frame for all the series that changed."""

from collections.abc import Sequence

import pandas as pd

from ckptflow.pipeline.validate import Series
from ckptflow.rules.pace import rows_of

METRIC_PREFIX = "metric."


def build_frame(series: Sequence[Series], *, for_users: bool) -> pd.DataFrame:
    """`for_users` adds the catalog's columns and one per metric."""
    columns = rows_of([versions for _, versions in series]).items()
    frame = pd.DataFrame({name: pd.Series(each, dtype=each.dtype) for name, each in columns})
    if not for_users:
        return frame
    import pyarrow as pa

    from ckptflow.catalog.tables import checkpoints_table

    catalog = pa.concat_tables(checkpoints_table(*each) for each in series).to_pandas()
    catalog = catalog.drop(columns=frame.columns, errors="ignore")
    rows = [row for _, versions in series for row in versions]
    metrics = pd.DataFrame([dict(row.checkpoint.metrics) for row in rows], index=frame.index)
    return pd.concat([frame, catalog, metrics.add_prefix(METRIC_PREFIX)], axis=1)
