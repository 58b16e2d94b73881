"""The catalog's rows as the report needs them: read once, then taken a run at a time."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from ckptflow.catalog.reader import Catalog
from ckptflow.catalog.rows import Row
from ckptflow.model.command_lines import CommandLines
from ckptflow.report.freshness import Fresh, bring_up_to_date
from ckptflow.report.layers import Layers, read_layers
from ckptflow.report.overview import add_kin, leaders, run_rows
from ckptflow.report.standing import WHEREABOUTS

if TYPE_CHECKING:
    import pyarrow as pa
    from duckdb import DuckDBPyConnection as Connection

Array = NDArray[Any]
Columns = dict[str, Array]

# Numbers are doubles, so that a missing one is NaN. Times are in seconds since 1970.
_QUERIES = {
    "checkpoints": f"""
        SELECT run, series, name, version, attempt, sequence, is_latest, pinned,
            status, health, health_reason, from_parent,
            coalesce(family, series) AS track,
            step::DOUBLE AS step,
            size_bytes::DOUBLE AS size,
            epoch(saved_at) + if(time_source IN ('recorded', 'mtime'), 0, NULL) AS time,
            status IN ('complete', 'listed') AND NOT from_parent AS is_save,
            coalesce(archive_uri, if(on_disk, concat_ws(':', host, source_path), '')) AS address,
            {WHEREABOUTS} AS whereabouts
        FROM checkpoints ORDER BY run, series, sequence
    """,
    "metrics": """
        SELECT run, metric, version, series, attempt, health, value,
            coalesce(c.step, sequence)::DOUBLE AS step
        FROM metrics JOIN checkpoints c USING (run, version)
        WHERE value IS NOT NULL AND NOT from_parent
        ORDER BY run, metric, series, sequence
    """,
    "findings": """
        SELECT run, series, kind, severity, name, version, step, origin, message, lost_seconds,
            epoch(occurred_at) AS time, resolved_at IS NULL AS is_open
        FROM findings ORDER BY run, occurred_at, step, name
    """,
    "attempts": """
        SELECT * EXCLUDE (first_saved_at, last_saved_at) FROM attempts ORDER BY run, attempt
    """,
    "starts": """
        SELECT s.* EXCLUDE (started_at, ready_at, kept_until, ended_at),
            epoch(s.started_at) AS started, epoch(s.ready_at) AS ready,
            epoch(s.kept_until) AS kept_until,
            p.number AS parent_number, epoch(c.saved_at) AS parent_time
        FROM starts s
        LEFT JOIN checkpoints c ON c.run = s.parent_run AND c.version = s.parent_version
        LEFT JOIN starts p ON p.run = s.run AND p.start_id = c.start_id
        QUALIFY NOT bool_and(s.inferred) OVER (PARTITION BY s.run)
        ORDER BY s.run, s.number
    """,
    "pauses": """
        SELECT run, attempt, step, epoch(ended_at) AS time, lost_seconds, 'paused' AS word
        FROM pauses p
        -- Between two starts, their records know better.
        ANTI JOIN (FROM starts WHERE kept_until IS NOT NULL) s
            ON s.run = p.run AND s.ready_at > p.started_at AND s.ready_at <= p.ended_at
        UNION ALL
        SELECT run, attempt, step, epoch(started_at) + down_seconds, down_seconds, 'down'
        FROM restarts ANTI JOIN (FROM starts WHERE kept_until IS NOT NULL) USING (run)
        WHERE down_seconds >= 60
        UNION ALL
        SELECT run, 0, coalesce(parent_step, 0), epoch(ready_at),
            waiting_seconds + resuming_seconds AS down, 'down'
        FROM starts WHERE down >= 60 AND waiting_seconds > 0
        ORDER BY run, time
    """,
}


@dataclass(frozen=True)
class RunHistory:
    summary: Row  # its row of the view `runs`
    checkpoints: Columns
    metrics: Columns
    pauses: Columns  # and the time down before each restart
    findings: list[Row]
    attempts: list[Row]
    starts: list[Row]  # none if all are inferred
    leaders: list[Row]  # for each metric
    layers: Layers | None
    commands: CommandLines


class Histories:
    def __init__(
        self, commands: CommandLines, fresh: Mapping[str, Fresh], connection: "Connection"
    ) -> None:
        self.commands, self.runs = commands, run_rows(connection, commands, fresh)
        add_kin(connection, self.runs, fresh)
        self._leaders = leaders(connection, fresh)
        self.layers: Mapping[str, Layers] = {}
        self._tables = {name: connection.sql(q).to_arrow_table() for name, q in _QUERIES.items()}
        self._ranges = {name: _ranges(table) for name, table in self._tables.items()}

    @classmethod
    def read(cls, catalog: Catalog, most_runs: int = 1) -> "Histories":
        """With the layers of only the most urgent runs."""
        names = ["runs", "attempts", "pauses", "restarts", "metrics", "names"]
        fresh = bring_up_to_date(catalog, None)
        histories = catalog.read(names, partial(cls, catalog.commands, fresh), load=True)
        histories.layers = read_layers(catalog, [run["run"] for run in histories.runs[:most_runs]])
        return histories

    def _rows(self, name: str, summary: Row) -> "pa.Table":
        return self._tables[name].slice(*self._ranges[name].get(summary["run"], (0, 0)))

    def metrics_of(self, summary: Row) -> Columns:
        return _columns(self._rows("metrics", summary))

    def of(self, summary: Row) -> RunHistory:
        rows = {name: self._rows(name, summary) for name in self._tables}
        return RunHistory(
            summary,
            checkpoints=_columns(rows["checkpoints"]),
            metrics=_columns(rows["metrics"]),
            pauses=_columns(rows["pauses"]),
            findings=rows["findings"].to_pylist(),
            attempts=rows["attempts"].to_pylist(),
            starts=rows["starts"].to_pylist(),
            leaders=self._leaders.get(summary["run"], []),
            layers=self.layers.get(summary["run"]),
            commands=self.commands,
        )


def _ranges(table: "pa.Table") -> dict[str, tuple[int, int]]:
    """Each run's first row and number of rows, in a table that is sorted by run."""
    ranges, start = {}, 0
    for entry in table["run"].value_counts().to_pylist():
        ranges[entry["values"]] = start, entry["counts"]
        start += entry["counts"]
    return ranges


def _columns(table: "pa.Table") -> Columns:
    return {name: np.asarray(table[name]) for name in table.column_names[1:]}


def where(columns: Columns, chosen: Array) -> Columns:
    return {name: values[chosen] for name, values in columns.items()}
