"""Tables, laid out by rich. Cells must already be printable, and are never read as markup."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import TYPE_CHECKING, Literal, NamedTuple

from ckptflow.cli.output.prose import console, terminal_width, width_of, wrapped
from ckptflow.cli.output.terminal import has_colour, styled

if TYPE_CHECKING:
    from rich.segment import Segments

GAP = "  "
_NAME_ROOM = 30  # other columns give way until a name has this much
_HEAD_SHARES = (0.5, 0.7, 0.3, 0.9, 0.1)
_ROWS_AT_ONCE = 200
_STYLES = {"error": "red", "warning": "yellow", "info": "dim", "good": "green"}


class Column(NamedTuple):
    title: str
    cells: Sequence[str]
    right: bool = True
    spare: int = 0  # the higher, the sooner it is left out for lack of room
    styles: Sequence[str] = ()  # one for each cell, or none
    least: int = 0  # if set, its cells are cut to this before any other column is left out


def natural_widths(table: Sequence[Column]) -> list[int]:
    return [max(map(width_of, [column.title, *column.cells])) for column in table]


def total_width(widths: Sequence[int]) -> int:
    return sum(widths) + len(GAP) * (len(widths) - 1)


def lines_of(table: Sequence[Column], widths: Sequence[int] = ()) -> Iterator[str]:
    """Without the titles. A gap follows each column, and a cell that is too wide is wrapped."""
    sized = list(zip(table, widths or natural_widths(table), strict=True))
    if terminal_width():
        return _laid_out(sized)
    # A pipe has nothing to wrap or colour and may get a million rows, at a tenth of rich's time.
    columns = (_aligned(column, width, column.cells) for column, width in sized)
    return (GAP.join(row) + GAP for row in zip(*columns, strict=True))


def _aligned(column: Column, width: int, cells: Iterable[str]) -> Iterator[str]:
    align = str.rjust if column.right else str.ljust
    return (align(text, width + len(text) - width_of(text)) for text in cells)


def _laid_out(sized: Sequence[tuple[Column, int]]) -> Iterator[str]:
    from rich.padding import Padding
    from rich.segment import Segment
    from rich.table import Table
    from rich.text import Text

    table = [column for column, _ in sized]
    too_wide = {row for c, w in sized for row, cell in enumerate(c.cells) if width_of(cell) > w}
    every_row = range(len(table[0].cells))
    for first in every_row[::_ROWS_AT_ONCE]:
        grid = Table.grid()
        for column, width in sized:
            side: Literal["left", "right"] = "right" if column.right else "left"
            grid.add_column(width=width + len(GAP), justify=side, overflow="fold")
        for wraps, group in groupby(every_row[first:][:_ROWS_AT_ONCE], too_wide.__contains__):
            if wraps:
                for row in group:
                    grid.add_row(*(Padding(Text(c.cells[row]), (0, len(GAP), 0, 0)) for c in table))
            else:
                rows = list(group)
                grid.add_row(*(_stacked(column, width, rows) for column, width in sized))
        for line in Segment.split_lines(console().render(grid)):
            yield "".join([style.render(text) if style else text for text, style, _ in line])


def _stacked(column: Column, width: int, rows: Sequence[int]) -> "Segments":
    """Cells of one line each as one tall cell, which rich lays out several times as fast."""
    from rich.segment import Segment, Segments
    from rich.style import Style

    parts, end, styles = list[Segment](), Segment.line(), column.styles if has_colour() else ()
    for row, text in zip(
        rows, _aligned(column, width, (column.cells[r] for r in rows)), strict=True
    ):
        parts += Segment(text, Style.parse(_STYLES[styles[row]]) if styles else None), end
    return Segments(parts)


def print_titles(table: Sequence[Column], widths: Sequence[int]) -> None:
    for line in lines_of([Column("", [each.title], each.right) for each in table], widths):
        print(styled(line.rstrip(), "title"))


def shortened(text: str, width: int, head_share: float = 0.5) -> str:
    if width_of(text) <= width:
        return text
    from rich.cells import set_cell_size

    head = set_cell_size(text, max(min(int((width - 2) * head_share), width - 4), 2)).rstrip(" ")
    tail = text[-max(width - 2 - width_of(head), 1) :]
    while tail and width_of(f"{head}..{tail}") > width:
        tail = tail[1:]
    return f"{head}..{tail}"


def _all_shortened(texts: Sequence[str], width: int) -> list[str]:
    """Cut all at the place where the most of them stay distinct."""
    options = ([shortened(text, width, share) for text in texts] for share in _HEAD_SHARES)
    return max(options, key=lambda option: len(set(option)))


def print_fitted(table: list[Column], notes: Sequence[str]) -> None:
    """The first column holds names. They are cut only for a terminal, never for a pipe.

    A row's note ends its line or, where the terminal has no room for that, goes below it.
    """
    room = terminal_width()

    def fits(table: list[Column], room: int) -> bool:
        name, *rest = natural_widths(table)
        return total_width([min(name, _NAME_ROOM), *rest]) <= room

    if room and not fits(table, room):
        table = [c._replace(cells=[each[: c.least or None] for each in c.cells]) for c in table]
    while (spare := max(table, key=lambda c: c.spare)).spare and not fits(table, room or 120):
        table = [column for column in table if column is not spare]
    if room:
        width = max(room - total_width([0, *natural_widths(table[1:])]), 10)
        table = [table[0]._replace(cells=_all_shortened(table[0].cells, width)), *table[1:]]
    widths = natural_widths(table)
    print_titles(table, widths)
    for row, line in enumerate(lines_of(table, widths)):
        note = notes[row] if notes else ""
        is_beside = not room or total_width([*widths, width_of(note)]) <= room
        print((line + note * is_beside).rstrip())
        for text in wrapped(note, max((room or 0) - 4, 10)) if note and not is_beside else ():
            print(f"    {styled(text, 'info')}")
