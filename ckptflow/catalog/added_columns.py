"""Columns that the first release did not write. A query finds them in its files too."""

# By table, with their types. The last of each is the newest.
ADDED = {
    "checkpoints": {
        "arrival": "BIGINT",
        "first_seen": "TIMESTAMPTZ",
        "outvoted": "BOOLEAN",
        "job": "BIGINT",
        **dict.fromkeys(("writer", "save_id", "health", "health_reason"), "VARCHAR"),
        "parameter_count": "BIGINT",
        "parameter_norm": "DOUBLE",
        "tensor_summary": "VARCHAR",
        "compressed": "BOOLEAN",
        "stored_bytes": "BIGINT",
        "inherited_bytes": "BIGINT",
        "slimmed_at": "TIMESTAMPTZ",
        "start_id": "VARCHAR",
    },
    "files": {"dropped": "BOOLEAN"},
    "metrics": {"mode": "VARCHAR"},
    "findings": {"acknowledged_at": "TIMESTAMPTZ"},
}
_IF_ABSENT = {
    "compressed": "false",
    "stored_bytes": "if(archive_uri IS NULL, NULL, size_bytes)",
    "inherited_bytes": "if(archive_uri IS NULL, NULL, 0)",
    "dropped": "false",
}


def with_added_columns(table: str, query: str, schemas: list[bytes]) -> str:
    """`schemas` are those of the files that the query reads, in Arrow's encoding."""
    columns = ADDED.get(table, {})
    if not columns or all([*columns][-1].encode() in schema for schema in schemas):
        return query
    nulls = ", ".join(f"NULL::{kind} AS {name}" for name, kind in columns.items())
    query = f"FROM ({query} UNION ALL BY NAME SELECT {nulls} WHERE false)"
    filled = [f"coalesce({n}, {value}) AS {n}" for n, value in _IF_ABSENT.items() if n in columns]
    return f"SELECT * REPLACE ({', '.join(filled)}) {query}" if filled else query
