"""CSV, as loggers and spreadsheets write it."""

import csv
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice

from ckptflow.formats.common.damage import corrupt
from ckptflow.formats.logs.columns import Columns, roles_in
from ckptflow.formats.logs.numbers import Mark, mark_in
from ckptflow.model.logs import Entry, Omissions

_SEPARATORS = ",;\t|: "
_TITLE_ROWS = 50
_SAMPLE = 200  # lines, which show how numbers are written
_PRINTED = 9  # characters, from which on a number was not typed

_UNEVEN = "the row has more cells than the header. Quote the cells that hold the separator"
_TORN = "the last line may be cut short. If it is whole, end it with a line break"


def read_table(
    lines: Iterator[str], name: str, omissions: Omissions, *, needs_key: bool, may_grow: bool
) -> Iterator[Entry]:
    head = list(islice(lines, _SAMPLE))
    if not any(map(str.strip, head)):
        raise corrupt("is empty")
    separator, top = _find_header(head, needs_key)
    header, *sample = _rows(head[top:], separator)
    marks = _marks(header, sample, separator)
    columns = Columns(header, name, "table", omissions, marks)
    is_ended, before = True, list[str]()

    def noting_the_end() -> Iterator[str]:
        nonlocal is_ended
        for line in chain(head[top:], lines):
            is_ended = line.endswith("\n")
            yield line

    reader = csv.reader(noting_the_end(), delimiter=separator, skipinitialspace=True)
    try:
        for cells in islice(reader, 1, None):
            line, lacking = top + reader.line_num, len(columns.names) - len(cells)
            if not is_ended and (lacking > 0 or _is_cut(cells, [*sample[:-1], before], may_grow)):
                omissions.add(_TORN, row=f"{name}:{line}")
            elif _is_header(cells):  # a second table, or a logger that began again
                marks = _marks(cells, [], separator) | (marks if cells == header else {})
                columns = Columns(cells, name, "table", omissions, marks)
            elif lacking < 0 and any(cells[lacking:]):
                omissions.add(_UNEVEN, row=f"{name}:{line}")
            elif entry := columns.entry(cells + [""] * lacking, line):
                before = cells
                yield entry
    except csv.Error as error:
        raise corrupt(f"is no CSV from line {top + reader.line_num} on: {error}") from None


def _rows(lines: Iterable[str], separator: str) -> list[list[str]]:
    try:
        return list(csv.reader(lines, delimiter=separator, skipinitialspace=True))
    except csv.Error as error:
        raise corrupt(f"is no CSV: {error}") from None


def _is_header(cells: Sequence[str]) -> bool:
    for cell in cells:
        if cell[-1:].isdigit() and not cell[:1].isalpha():
            return False
    return sum(map(bool, cells)) > 1 and bool(roles_in(cells).keys() & {"step", "epoch"})


def _find_header(head: Sequence[str], needs_key: bool) -> tuple[str, int]:
    """The separator, and the first line that names a save's column and has rows to match."""
    first = head[:_TITLE_ROWS]
    for separator in _SEPARATORS:
        rows = [next(iter(_rows([line], separator)), []) for line in first]
        found = [at for at, row in enumerate(rows) if sum(map(bool, row)) > 1 and roles_in(row)]
        for at in found:
            below = next((n for n in range(at + 1, len(rows)) if any(rows[n])), None)
            if below not in found and (separator != " " or len(rows[below or at]) == len(rows[at])):
                return separator, at
    if needs_key or not (filled := [at for at, line in enumerate(first) if line.strip()]):
        raise corrupt(
            "has no header with a step, epoch or checkpoint column and a metric. Add one or, "
            "if the file is about one save, name that as RUN@STEP"
        )
    return max(_SEPARATORS[:3], key=first[filled[0]].count), filled[0]


def _marks(header: Sequence[str], rows: list[list[str]], separator: str) -> dict[int, Mark]:
    """A column that does not show its own has that of the others. That of steps has none."""
    own = [mark_in(row[at] for row in rows if row[at:]) for at in range(len(header))]
    shown = set(filter(None, own))
    usual: Mark = shown.pop() if len(shown) == 1 else None
    steps = roles_in(header).get("step")
    # Where commas separate, a bare number's point is the decimal one. Text and steps say nothing.
    cells = (cell for row in rows for at, cell in enumerate(row) if at != steps)
    has_no_commas = not any("," in cell and not any(map(str.isalpha, cell)) for cell in cells)
    usual = usual or ("." if separator != ";" and has_no_commas else None)
    return {at: mark or (None if at == steps else usual) for at, mark in enumerate(own)}


def _is_cut(cells: Sequence[str], earlier: Iterable[Sequence[str]], may_grow: bool) -> bool:
    """For a last line without a line break, which is also how some spreadsheets end a file."""
    at = len(cells) - 1
    shortest = min((len(row[at]) for row in earlier if any(row[at : at + 1])), default=0)
    is_number = cells[at].lstrip("+-")[:1].isdigit()
    return is_number and len(cells[at]) < shortest and (may_grow or shortest >= _PRINTED)
