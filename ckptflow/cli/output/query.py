"""What `query` prints: a table, CSV or JSON, or the catalog's contents."""

import csv
import sys
import textwrap
from decimal import Decimal
from typing import Any

from ckptflow.catalog.views import TABLES, VIEWS
from ckptflow.cli.output import tables
from ckptflow.cli.output.prose import hanging, terminal_width
from ckptflow.cli.output.tables import Column
from ckptflow.cli.output.terminal import print_json, styled
from ckptflow.commands.query import Answer
from ckptflow.model.command_lines import CommandLines
from ckptflow.text import count, printable, without_controls

EXAMPLES = {
    "Where would each run resume?": "SELECT run, latest_step, latest_name FROM runs",
    "Which runs lost the most time?": (
        "SELECT run, down_hours, redone_hours, useful_share FROM runs "
        "ORDER BY down_hours + redone_hours DESC"
    ),
    "What is not yet safe?": "SELECT run, bytes_not_safe FROM runs WHERE not_safe > 0",
    "What is wrong now?": (
        "SELECT run, kind, name, message FROM findings "
        "WHERE severity = 'error' AND resolved_at IS NULL"
    ),
    "Which checkpoint has the lowest loss?": (
        "SELECT run, arg_min(name, value) AS name, min(value) AS loss "
        "FROM metrics WHERE metric = 'eval_loss' GROUP BY run"
    ),
}
_NARROWEST_TEXT = 20
_FORMULA_STARTS = tuple("=+-@\uff1d\uff0b\uff0d\uff20")  # and their full-width forms


def print_answer(answer: Answer, format: str) -> None:
    if format == "json":
        names = answer.names
        print_json([dict(zip(names, map(_json_value, row), strict=True)) for row in answer.rows])
    elif answer.names:
        (_print_csv if format == "csv" else _print_table)(answer)


def _json_value(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _json_value(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_json_value(each) for each in value]
    if isinstance(value, Decimal):
        return float(value)
    return value.hex() if isinstance(value, bytes) else value


def _inert(text: str | None) -> str | None:
    """A spreadsheet runs a cell that starts like a formula, even a quoted one."""
    if not text:
        return text
    mark = "'" if text[0] in "\t\r" or text.lstrip().startswith(_FORMULA_STARTS) else ""
    return mark + (printable(text) if sys.stdout.isatty() else without_controls(text))


def _print_csv(answer: Answer) -> None:
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(map(_inert, answer.names))
    writer.writerows(
        [
            cell if numeric else _inert(cell)
            for cell, numeric in zip(row, answer.numeric, strict=True)
        ]
        for row in answer.rows
    )


def _print_table(answer: Answer) -> None:
    if answer.names == ["explain_key", "explain_value"]:
        for _, plan in answer.rows:
            print("\n".join(map(printable, (plan or "").splitlines())))
        return
    table = [
        Column(printable(name), [_cell(row[place]) for row in answer.rows], right=numeric)
        for place, (name, numeric) in enumerate(zip(answer.names, answer.numeric, strict=True))
    ]
    room = terminal_width()
    if widths := _fit(tables.natural_widths(table), answer.numeric, room):
        tables.print_titles(table, widths)
        print(tables.GAP.join("-" * width for width in widths))
        for line in tables.lines_of(table, widths):
            print(line.rstrip())
    else:
        _print_records(table, room or 80)
    if sys.stdout.isatty():
        print(styled(count(len(answer.rows), "row"), "info"))


def _cell(text: str | None) -> str:
    return "NULL" if text is None else printable(text)


def _fit(widths: list[int], numeric: list[bool], room: int | None) -> list[int] | None:
    """Narrow the widest text until the table fits; None if it cannot."""
    if room is None:
        return widths
    for limit in range(min(max(widths), room), _NARROWEST_TEXT - 1, -1):
        narrowed = [w if whole else min(w, limit) for w, whole in zip(widths, numeric, strict=True)]
        if tables.total_width(narrowed) <= room:
            return narrowed
    return widths if tables.total_width(widths) <= room else None


def _print_records(table: list[Column], room: int) -> None:
    titles = [tables.shortened(column.title, room // 2) for column in table]
    names = list(tables.lines_of([Column("", titles, right=False)]))
    for number, row in enumerate(zip(*(column.cells for column in table), strict=True), 1):
        print(styled(f"-- row {number:,} ".ljust(room, "-"), "title"))
        for name, cell in zip(names, row, strict=True):
            print(hanging(name, cell, room))


def print_contents(listing: Answer, commands: CommandLines) -> None:
    """The tables, their columns and some questions to ask."""
    room = min(terminal_width() or 80, 100)
    for name, meaning in (VIEWS | TABLES).items():
        print(f"{styled(name, 'title')}: each row is {meaning}")
        names = ", ".join(printable(column) for table, column, _ in listing.rows if table == name)
        print(textwrap.fill(names, room, initial_indent="  ", subsequent_indent="  "))
    for question, query in EXAMPLES.items():
        print(f"\n{styled(question, 'title')}")
        print(f"  {commands.line('query', query)}")
    print("\nTimes are in UTC. To see the types:")
    print(f"  {commands.line('query', 'DESCRIBE runs')}")
