"""Markdown in which names from a disk stay text."""

import html
import re
from collections.abc import Sequence

from ckptflow.model.advice import Advised
from ckptflow.model.command_lines import HINT
from ckptflow.text import abridged, printable

_ROWS_SHOWN = 200
# Markup, and what turns plain text into a link.
_SPECIAL = re.compile(r"[\\`*\[\]|~$@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.", re.IGNORECASE)


def as_markdown(value: object) -> str:
    return _escaped("" if value is None else abridged(printable(str(value))))


def _sentence(value: object) -> str:
    """Its commands are never cut, and are shown as code."""
    text = printable(str(value))
    parts = HINT.split(text)
    return "".join(
        f"`{part}`" if index % 2 else _escaped(part if "ckptflow " in part else abridged(part))
        for index, part in enumerate(parts)
    )


def _escaped(text: str) -> str:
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
    lines = (f"- **{as_markdown(a)}**: {_sentence(b)}\n" for a, b in items[:_ROWS_SHOWN])
    return _section(title, "".join(lines), len(items)) if items else ""


def steps_to_take(title: str, items: Sequence[tuple[str, Advised]]) -> str:
    lines = []
    for label, (_, sentence, actions) in items[:_ROWS_SHOWN]:
        lines.append(f"**{as_markdown(label)}**: {as_markdown(sentence.replace('`', ''))}\n\n")
        lines += [f"{as_markdown(why)}:\n\n```sh\n{command}\n```\n\n" for why, command in actions]
    return _section(title, "".join(lines), len(items)) if items else ""


def _section(title: str, text: str, total: int) -> str:
    rest = f"\nAnd {total - _ROWS_SHOWN:,} more.\n" if total > _ROWS_SHOWN else ""
    return f"### {title}\n\n{text}{rest}\n"
