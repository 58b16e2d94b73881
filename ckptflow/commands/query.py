"""`query`: SQL over the catalog."""

import math
import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from ckptflow.catalog.reader import Catalog
from ckptflow.catalog.rows import ZONED, fetch_rows, unique_names
from ckptflow.catalog.views import named_in
from ckptflow.settings import Settings

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection as Connection
    from duckdb import DuckDBPyRelation as Relation

# Python values under distinct names; text in full; or text with reals and times cut for reading.
Cells = Literal["values", "exact", "rounded"]

_NUMBER = re.compile(r"[A-Z]*INT(EGER)?|FLOAT|DOUBLE|DECIMAL\([\d, ]+\)")
_COLUMNS = """
    SELECT table_name AS "table", column_name AS "column", data_type AS type
    FROM information_schema.columns ORDER BY table_name, ordinal_position
"""


@dataclass(frozen=True, slots=True)
class Answer:
    names: list[str]  # none for a statement that gives no result
    numeric: list[bool]
    rows: list[tuple[Any, ...]]


def query(settings: Settings, sql: str | None = None, cells: Cells = "values") -> Answer:
    """Without SQL, every table's columns and their types."""
    statement = _COLUMNS if sql is None else sql

    def answer(connection: "Connection") -> Answer:
        result = connection.sql(statement)
        if result is None:
            return Answer([], [], [])
        numeric = [bool(_NUMBER.fullmatch(str(type_))) for type_ in result.types]
        if cells != "values":
            return Answer(result.columns, numeric, _texts(result, exact=cells == "exact"))
        rows = [tuple(row.values()) for row in fetch_rows(result)]
        return Answer(unique_names(result.columns), numeric, rows)

    return Catalog(settings.catalog_location, settings=settings).read(named_in(statement), answer)


def _texts(result: "Relation", exact: bool) -> list[tuple[Any, ...]]:
    types = [str(each) for each in result.types]
    time = "%Y-%m-%dT%H:%M:%S.%fZ" if exact else "%Y-%m-%d %H:%M:%SZ"
    selected = [
        f"strftime(#{number}::TIMESTAMP, '{time}')" if type_ == ZONED else f"#{number}::VARCHAR"
        for number, type_ in enumerate(types, 1)
    ]
    rows = result.project(", ".join(selected)).fetchall()
    if not exact and any(real := [type_ in ("FLOAT", "DOUBLE") for type_ in types]):
        rows = [
            tuple(_rounded(v) if v and is_real else v for v, is_real in zip(row, real, strict=True))
            for row in rows
        ]
    return rows


def _rounded(text: str) -> str:
    value = float(text)
    return f"{value:.0f}" if math.isfinite(value) and 1e5 <= abs(value) < 1e18 else f"{value:.6g}"
