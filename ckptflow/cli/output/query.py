"""What `query` prints: a table, CSV or JSON, or the catalog's contents."""

import csv
import math
import re
import sys
from collections.abc import Iterator, Sequence
from decimal import Decimal
from itertools import zip_longest
from typing import TYPE_CHECKING, Any, NamedTuple

from ckptflow.catalog.examples import EXAMPLES
from ckptflow.catalog.reader import Catalog
from ckptflow.catalog.rows import ZONED, fetch_rows
from ckptflow.catalog.views import TABLES, VIEWS, named_in
from ckptflow.cli.output import columns
from ckptflow.cli.output.terminal import print_json, styled
from ckptflow.text import count, printable

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection as Connection

_NARROWEST_TEXT = 20
_NUMBER = re.compile(r"[A-Z]*INT(EGER)?|FLOAT|DOUBLE|DECIMAL\([\d, ]+\)")
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


class Texts(NamedTuple):
    names: list[str]
    numeric: list[bool]
    rows: list[tuple[str | None, ...]]


def print_result(catalog: Catalog, query: str, format: str) -> None:
    if format == "json":
        print_json(catalog.read(named_in(query), lambda db: _as_json(db, query)))
    elif texts := catalog.read(named_in(query), lambda db: _as_texts(db, query, format == "csv")):
        (_print_csv if format == "csv" else _print_table)(texts)


def _as_json(connection: "Connection", query: str) -> list[Any]:
    result = connection.sql(query)
    return [] if result is None else [_json_value(row) for row in fetch_rows(result)]


def _json_value(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _json_value(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_json_value(each) for each in value]
    if isinstance(value, Decimal):
        return float(value)
    return value.hex() if isinstance(value, bytes) else value


def _as_texts(connection: "Connection", query: str, exact: bool) -> Texts | None:
    result = connection.sql(query)
    if result is None:
        return None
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
    return Texts(result.columns, [bool(_NUMBER.fullmatch(type_)) for type_ in types], rows)


def _rounded(text: str) -> str:
    value = float(text)
    return f"{value:.0f}" if math.isfinite(value) and 1e5 <= abs(value) < 1e18 else f"{value:.6g}"


def _inert(text: str | None) -> str | None:
    """A spreadsheet runs a cell that starts like a formula, even a quoted one."""
    if text and sys.stdout.isatty():
        text = printable(text)
    return f"'{text}" if text and text.startswith(_FORMULA_STARTS) else text


class _UnixLines:
    """csv quotes a carriage return only if its line terminator holds one."""

    def write(self, line: str) -> None:
        sys.stdout.write(line[:-2] + "\n")


def _print_csv(texts: Texts) -> None:
    writer = csv.writer(_UnixLines())
    writer.writerow(map(_inert, texts.names))
    writer.writerows(
        [
            cell if numeric else _inert(cell)
            for cell, numeric in zip(row, texts.numeric, strict=True)
        ]
        for row in texts.rows
    )


def _print_table(texts: Texts) -> None:
    if texts.names == ["explain_key", "explain_value"]:
        for _, plan in texts.rows:
            print("\n".join(map(printable, (plan or "").splitlines())))
        return
    names = [printable(name) for name in texts.names]
    rows = [["NULL" if cell is None else printable(cell) for cell in row] for row in texts.rows]
    room = columns.terminal_width()
    if widths := _fit(columns.natural_widths([names, *rows]), texts.numeric, room):
        for line in _lines(names, widths, texts.numeric):
            print(styled(line, "title"))
        print(columns.GAP.join("-" * width for width in widths))
        for row in rows:
            print("\n".join(_lines(row, widths, texts.numeric)))
    else:
        _print_records(names, rows, room or 80)
    if sys.stdout.isatty():
        print(styled(count(len(rows), "row"), "info"))


def _fit(widths: list[int], numeric: list[bool], room: int | None) -> list[int] | None:
    """Narrow the widest text until the table fits; None if it cannot."""
    if room is None:
        return widths
    for limit in range(min(max(widths), room), _NARROWEST_TEXT - 1, -1):
        narrowed = [w if whole else min(w, limit) for w, whole in zip(widths, numeric, strict=True)]
        if columns.total_width(narrowed) <= room:
            return narrowed
    return widths if columns.total_width(widths) <= room else None


def _lines(cells: Sequence[str], widths: list[int], numeric: list[bool]) -> Iterator[str]:
    for parts in zip_longest(*map(columns.wrapped, cells, widths), fillvalue=""):
        yield columns.GAP.join(map(columns.padded, parts, widths, numeric)).rstrip()


def _print_records(names: list[str], rows: list[list[str]], room: int) -> None:
    names = [columns.shortened(name, room // 2) for name in names]
    widest = max(map(columns.width_of, names))
    for number, row in enumerate(rows, 1):
        print(styled(f"-- row {number:,} ".ljust(room, "-"), "title"))
        for name, cell in zip(names, row, strict=True):
            print(columns.hanging(columns.padded(name, widest) + columns.GAP, cell, room))


def print_contents(catalog: Catalog, format: str) -> None:
    """The tables, their columns and some questions to ask."""
    listing = """
        SELECT table_name AS "table", column_name AS "column", data_type AS type
        FROM information_schema.columns ORDER BY table_name, ordinal_position
    """
    if format != "table":
        print_result(catalog, listing, format)
        return
    found = catalog.read(named_in(listing), lambda db: db.sql(listing).fetchall())
    room = min(columns.terminal_width() or 80, 100)
    for name, meaning in (VIEWS | TABLES).items():
        print(f"{styled(name, 'title')}: each row is {meaning}")
        names = ", ".join(printable(column) for table, column, _ in found if table == name)
        print(columns.hanging("  ", names, room))
    for question, query in EXAMPLES.items():
        print(f"\n{styled(question, 'title')}")
        print(f'  ckptflow query "{query}"'.replace("\n", "\n    "))
    print('\n`ckptflow query "DESCRIBE runs"` gives the types. Times are in UTC.')
