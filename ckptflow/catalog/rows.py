"""A query's result as Python values, without the import of pyarrow or a time zone library."""

from collections.abc import Iterable
from datetime import UTC
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from duckdb import DuckDBPyRelation as Relation

Row = dict[str, Any]
ZONED = "TIMESTAMP WITH TIME ZONE"


def unique_names(columns: Iterable[str]) -> list[str]:
    """A join can give two columns of one name, which one JSON object cannot hold."""
    names: list[str] = []
    for column in columns:
        name, number = column, 0
        while name in names:
            number += 1
            name = f"{column}_{number}"
        names.append(name)
    return names


def fetch_rows(result: "Relation") -> list[Row]:
    """Times are datetimes in UTC."""
    names, types = unique_names(result.columns), [str(each) for each in result.types]
    selected = (
        f"#{number}::{type_.replace(ZONED, 'TIMESTAMP' if type_ == ZONED else 'VARCHAR')}"
        if ZONED in type_
        else f"#{number}"
        for number, type_ in enumerate(types, 1)
    )
    rows = [
        dict(zip(names, values, strict=True))
        for values in result.project(", ".join(selected)).fetchall()
    ]
    for name in (name for name, type_ in zip(names, types, strict=True) if type_ == ZONED):
        for row in rows:
            if hasattr(row[name], "tzinfo"):
                row[name] = row[name].replace(tzinfo=UTC)
    return rows
