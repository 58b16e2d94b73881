"""The tables and views that SQL can name, and how DuckDB is told of them."""

import re
from collections.abc import Collection
from functools import cache
from pathlib import Path

FORMAT_FIELD = b"ckptflow.format_version"  # in the footer of each file
# Each with what one of its rows is. Checkpoints come first: a pass writes them last, so the
# tables that are read after them are at least as new.
TABLES = {
    "checkpoints": "a version of a checkpoint",
    "files": "a file of a version",
    "findings": "something that happened to a run, or is wrong with it",
    "metrics": "a metric of a version",
    "events": "something that ckptflow did",
    "starts": "a launch of a job, how it ended, and what its time went into",
    "names": "a name that a save has or had",
    "tensors": "a tensor of a version, or a layer of a very large model",
}
_START_COLUMNS = {
    "start_id": "VARCHAR",
    "number": "BIGINT",
    **dict.fromkeys(("parent_run", "parent_name"), "VARCHAR"),
    "parent_step": "BIGINT",
    **dict.fromkeys(("parent_version", "host", "user"), "VARCHAR"),
    **dict.fromkeys(("started_at", "ready_at", "kept_until", "ended_at"), "TIMESTAMPTZ"),
    "exit_status": "BIGINT",
    **dict.fromkeys(("ended_by", "made_by"), "VARCHAR"),
    "inferred": "BOOLEAN",
    **dict.fromkeys(("saves", "discarded_steps"), "BIGINT"),
    **dict.fromkeys(("waiting_seconds", "resuming_seconds", "training_seconds"), "DOUBLE"),
    **dict.fromkeys(("redone_seconds", "paused_seconds"), "DOUBLE"),
}
# The tables that follow from the archive's records, are never read back, and may have no file.
# In DuckDB's types, since a query needs them then too.
DERIVED = {
    "starts": _START_COLUMNS,
    "names": {
        **dict.fromkeys(("name", "checkpoint", "version"), "VARCHAR"),
        "step": "BIGINT",
        **dict.fromkeys(("named_at", "removed_at"), "TIMESTAMPTZ"),
        **dict.fromkeys(("user", "host"), "VARCHAR"),
    },
    "tensors": {
        "version": "VARCHAR",
        "step": "BIGINT",
        **dict.fromkeys(("tensor", "layer", "kind"), "VARCHAR"),
        "elements": "BIGINT",
        **dict.fromkeys(("norm", "max_abs"), "DOUBLE"),
        **dict.fromkeys(("nonfinite", "fingerprint"), "BIGINT"),
    },
}
VIEWS = {
    "runs": "a run",
    "attempts": "a stretch of a run between two step resets",
    "pauses": "a pause, once however many ranks or series saw it",
    "restarts": "a restart from an earlier step, and the time it cost",
}
_UNDER_THE_VIEWS = ("checkpoints", "findings", "starts")
_ASKS_WHAT_EXISTS = re.compile(
    r"\b(show|information_schema|duckdb_(tables|views|columns)|sqlite_\w+|pg_\w+)\b"
    r"|\bdescribe\s*;?\s*$|\bshow_tables"
)


def named_in(query: str) -> list[str]:
    """What a query may read. One name too many costs only time."""
    text = query.lower()
    if _ASKS_WHAT_EXISTS.search(text):
        return [*TABLES, *VIEWS]
    words = set(re.findall(r"\w+", re.sub(r"(?<=\))\s*as\s+\w+", "", text)))
    return [name for name in (*TABLES, *VIEWS) if name in words]


def tables_behind(names: Collection[str]) -> list[str]:
    has_view = any(name in VIEWS for name in names)
    return [name for name in TABLES if name in names or (has_view and name in _UNDER_THE_VIEWS)]


@cache
def _definitions() -> str:
    return Path(__file__).with_name("views.sql").read_text(encoding="utf-8")


def view_query(name: str) -> str:
    return f"{_definitions()} FROM _{name}"
