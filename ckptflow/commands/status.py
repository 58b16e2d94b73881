"""`status`: how every run stands, or one run in full."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from ckptflow.catalog.reader import open_catalog
from ckptflow.catalog.rows import Row, fetch_rows
from ckptflow.errors import UsageError
from ckptflow.report.standing import WHEREABOUTS, by_urgency, standing
from ckptflow.settings import Settings

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection as Connection

_CHECKPOINTS = f"""
    SELECT *, {WHEREABOUTS} AS whereabouts FROM checkpoints
    -- Series take turns by time, but each keeps its own order whatever the clock did.
    ORDER BY max(saved_at) FILTER (time_source != 'copied') OVER (
        PARTITION BY series ORDER BY sequence
    ) NULLS FIRST, attempt, step, series, sequence
"""
_OPEN_FINDINGS = "FROM findings WHERE resolved_at IS NULL ORDER BY occurred_at, step, kind"


@dataclass(frozen=True, slots=True)
class Status:
    """Rows of the catalog's tables and views. All but `runs` are empty unless a run was named."""

    runs: list[Row]  # each with its `state`, the most urgent first
    attempts: list[Row] = field(default_factory=list)
    checkpoints: list[Row] = field(default_factory=list)
    findings: list[Row] = field(default_factory=list)  # the open ones


def status(settings: Settings, run: str | None = None) -> Status:
    catalog = open_catalog(settings.catalog_location, s3_timeout=settings.s3_timeout)
    if run is None:
        return Status(catalog.read(["runs"], _runs))
    run = run.rstrip("/")
    found = catalog.read(["runs", "attempts"], _in_full, run=run, load=True)
    if not found.runs:
        raise UsageError(f"The run {run!r} has no checkpoint and no finding yet.")
    return found


def _runs(connection: "Connection") -> list[Row]:
    runs = by_urgency(fetch_rows(connection.sql("FROM runs")))
    return [run | {"state": standing(run).label} for run in runs]


def _in_full(connection: "Connection") -> Status:
    queries = ("FROM attempts", _CHECKPOINTS, _OPEN_FINDINGS)
    return Status(_runs(connection), *(fetch_rows(connection.sql(query)) for query in queries))
