"""Markdown in which names from a disk stay text."""

import html
import re
from collections.abc import Sequence

from ckptflow.text import abridged, printable

_ROWS_SHOWN = 200
# Markup, and what turns plain text into a link.
_SPECIAL = re.compile(r"[\\`*\[\]|~$@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.", re.IGNORECASE)


def as_markdown(value: object) -> str:
    text = "" if value is None else abridged(printable(str(value)))
    return _SPECIAL.sub(r"\\\g<0>", html.escape(text, quote=False))


def table(title: str, columns: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    """A section with the first rows; nothing if there are none."""
    if not rows:
        return ""
    lines = [columns, ["---"] * len(columns), *(map(as_markdown, r) for r in rows[:_ROWS_SHOWN])]
    text = "".join(f"| {' | '.join(cells)} |\n" for cells in lines)
    return _section(title, text, len(rows))


def bullets(title: str, items: Sequence[tuple[str, object]]) -> str:
    """Like `table`, for a label and a sentence each: the UI does not wrap a table's cells."""
    lines = (f"- **{as_markdown(a)}**: {as_markdown(b)}\n" for a, b in items[:_ROWS_SHOWN])
    return _section(title, "".join(lines), len(items)) if items else ""


def _section(title: str, text: str, total: int) -> str:
    rest = f"\nAnd {total - _ROWS_SHOWN:,} more.\n" if total > _ROWS_SHOWN else ""
    return f"### {title}\n\n{text}{rest}\n"
