"""Sentences that are wrapped for a terminal, and left whole for a pipe."""

import os
import sys
from functools import cache
from typing import TYPE_CHECKING

from ckptflow.text import printable

if TYPE_CHECKING:
    from rich.console import Console


def terminal_width() -> int | None:
    """None where the output is no terminal and COLUMNS is not set."""
    if (columns := os.environ.get("COLUMNS", "")).isdecimal() and int(columns):
        return int(columns)
    try:
        return os.get_terminal_size(sys.stdout.fileno()).columns or 80
    except (OSError, ValueError):
        return None


@cache
def console() -> "Console":
    """It only lays out. rich is imported late, since `--json` and most commands need none."""
    from rich.console import Console

    return Console(width=sys.maxsize, height=1, color_system=None)


def width_of(text: str) -> int:
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)


def wrapped(text: str, width: int | None) -> list[str]:
    if not width or width_of(text) <= width:
        return [text]
    from rich.text import Text

    return [line.plain.rstrip(" ") for line in Text(text).wrap(console(), width)]


def hanging(head: str, text: str, width: int | None) -> str:
    """`text` wrapped to the right of `head`."""
    indent = width_of(head)
    return head + ("\n" + " " * indent).join(wrapped(text, width and max(width - indent, 10)))


def print_command(purpose: str, command: str, indent: str = "") -> None:
    """The command has a line to itself, which is never broken, so that it can be pasted."""
    print(hanging(indent, printable(f"{purpose}:"), terminal_width()))
    print(f"{indent}  {command}")
