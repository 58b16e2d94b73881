"""Text in columns, measured in terminal cells. Cells must already be printable."""

import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from itertools import zip_longest
from typing import NamedTuple
from unicodedata import category, east_asian_width

from ckptflow.cli.output.terminal import styled
from ckptflow.text import printable

GAP = "  "
_NAME_ROOM = 30  # other columns give way until a name has this much
_HEAD_SHARES = (0.5, 0.7, 0.3, 0.9, 0.1)


class Column(NamedTuple):
    title: str
    cells: list[str]
    right: bool = True
    spare: int = 0  # the higher, the sooner it is left out for lack of room
    styles: Sequence[str] = ()  # one for each cell, or none
    least: int = 0  # if set, its cells are cut to this before any other column is left out


def terminal_width() -> int | None:
    """None where the output is no terminal and COLUMNS is not set."""
    if (columns := os.environ.get("COLUMNS", "")).isdecimal() and int(columns):
        return int(columns)
    try:
        return os.get_terminal_size(sys.stdout.fileno()).columns or 80
    except (OSError, ValueError):
        return None


def width_of(text: str) -> int:
    if text.isascii():
        return len(text)
    spacing = (char for char in text if category(char) not in ("Mn", "Me", "Cf"))
    return sum(1 + (east_asian_width(char) in "WF") for char in spacing)


def plan_width(cells: Iterable[str]) -> int:
    """Of a plan's column. One very long name does not push all the other lines aside."""
    return min(max(map(width_of, cells), default=0), 44)


def padded(text: str, width: int, right: bool = False) -> str:
    space = " " * (width - width_of(text))
    return space + text if right else text + space


def _fitting(text: str, width: int) -> int:
    """How many of its first characters fit; at least one."""
    end = min(len(text), width)
    while end > 1 and width_of(text[:end]) > width:
        end -= 1
    return max(end, 1)


def shortened(text: str, width: int, head_share: float = 0.5) -> str:
    if width_of(text) <= width:
        return text
    head = text[: _fitting(text, min(int((width - 2) * head_share), width - 4))]
    return f"{head}..{text[-_fitting(text[::-1], width - 2 - width_of(head)) :]}"


def all_shortened(texts: Sequence[str], width: int) -> list[str]:
    """Cut all at the place where the most of them stay distinct."""
    options = ([shortened(text, width, share) for text in texts] for share in _HEAD_SHARES)
    return max(options, key=lambda option: len(set(option)))


def wrapped(text: str, width: int | None) -> Iterator[str]:
    while width and width_of(text) > width:
        end = _fitting(text, width)
        if (space := text.rfind(" ", 0, end + 1)) > 0:
            end = space
        yield text[:end]
        text = text[end:].removeprefix(" ")
    yield text


def hanging(head: str, text: str, width: int | None) -> str:
    """`text` wrapped to the right of `head`."""
    indent = width_of(head)
    return head + ("\n" + " " * indent).join(wrapped(text, width and max(width - indent, 10)))


def natural_widths(table: Sequence[Column]) -> list[int]:
    return [max(map(width_of, [column.title, *column.cells])) for column in table]


def total_width(widths: Sequence[int]) -> int:
    return sum(widths) + len(GAP) * (len(widths) - 1)


def print_command(purpose: str, command: str, indent: str = "") -> None:
    """The command has a line to itself, which is never broken, so that it can be pasted."""
    print(hanging(indent, printable(f"{purpose}:"), terminal_width()))
    print(f"{indent}  {command}")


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
    name, *rest = natural_widths(table)
    if room:
        name = min(name, max(room - total_width([0, *rest]), 10))
    table = [table[0]._replace(cells=all_shortened(table[0].cells, name)), *table[1:]]
    print_table(table, [name, *rest], notes=notes)


def print_table(
    table: Sequence[Column],
    widths: Sequence[int],
    *,
    ruled: bool = False,
    notes: Sequence[str] = (),
) -> None:
    """Text that is wider than its column is wrapped."""
    room, rights = terminal_width(), [column.right for column in table]

    def lines(cells: Sequence[str]) -> Iterator[list[str]]:
        for parts in zip_longest(*map(wrapped, cells, widths), fillvalue=""):
            yield list(map(padded, parts, widths, rights))

    for line in lines([column.title for column in table]):
        print(styled(GAP.join(line).rstrip(), "title"))
    if ruled:
        print(GAP.join("-" * width for width in widths))
    styles = [(place, column.styles) for place, column in enumerate(table) if column.styles]
    for row, cells in enumerate(zip(*(column.cells for column in table), strict=True)):
        note = notes[row] if notes else ""
        is_beside = not room or total_width([*widths, width_of(note)]) <= room
        for line in lines(cells):
            for place, by_row in styles:
                text = line[place].strip()
                line[place] = line[place].replace(text, styled(text, by_row[row]), 1)
            print(GAP.join([*line, note if is_beside else ""]).rstrip())
        if note and not is_beside:
            for text in wrapped(note, max((room or 0) - 4, 10)):
                print(f"    {styled(text, 'info')}")
