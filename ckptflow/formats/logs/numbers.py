"""Numbers as people and spreadsheets write them."""

import re
import unicodedata
from collections.abc import Iterable
from contextlib import suppress
from typing import Literal

from ckptflow.text import parse_whole

Mark = Literal[".", ","] | None  # the decimal one
BLANKS = frozenset({"", "na", "n/a", "#n/a", "<na>", "null", "none", "-", "--", "\N{EN DASH}", "—"})
_EITHER = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_WITH: dict[Mark, re.Pattern[str]] = {
    ".": re.compile(r"[-+]?(?:\d*|[1-9]\d{0,2}(?:,\d{3})+)(?:\.\d*)?(?:[eE].+)?"),
    ",": re.compile(r"[-+]?(?:\d*|[1-9]\d{0,2}(?:\.\d{3})+)(?:,\d*)?(?:[eE].+)?"),
}


class UnclearError(ValueError):
    """Its one separator may as well be that of thousands."""


def _bare(cell: str) -> str:
    """Without a sign of percent, and the separators of thousands that can be nothing else."""
    text = unicodedata.normalize("NFKC", cell).replace("\N{MINUS SIGN}", "-")
    text = text.strip().removesuffix("%").strip().lstrip("'")
    return re.sub(r"(?<=\d)[\s'\N{RIGHT SINGLE QUOTATION MARK}](?=\d{3}(?!\d))", "", text)


def _marks_of(text: str) -> list[Mark]:
    return [mark for mark, form in _WITH.items() if form.fullmatch(text)]


def mark_in(cells: Iterable[str]) -> Mark:
    """If some show it, and none another."""
    readings = (_marks_of(_bare(cell)) for cell in cells if len(cell) < 100)
    marks = {each[0] for each in readings if len(each) == 1}
    return marks.pop() if len(marks) == 1 else None


def number(cell: str, mark: Mark) -> float:
    """61% is 0.61."""
    if mark == "." or "." not in cell:
        try:
            return float(cell)
        except ValueError:
            pass
    text = _bare(cell)
    if mark is None and _EITHER.fullmatch(text):
        raise UnclearError(cell)
    if not (marks := _marks_of(text)):
        raise ValueError(cell)
    is_comma = (mark if mark in marks else marks[0]) == ","
    text = text.replace(".", "").replace(",", ".") if is_comma else text.replace(",", "")
    return float(f"{text}e-2") if {"%", "\N{FULLWIDTH PERCENT SIGN}"} & {*cell} else float(text)


def whole(cell: str, mark: Mark) -> int:
    """Unless its column shows decimals, 1.000 is a thousand."""
    if cell.isdecimal():
        return int(cell)
    if mark is None and _EITHER.fullmatch(text := _bare(cell)):
        return int(re.sub("[.,]", "", text))
    with suppress(ValueError):
        if (value := number(cell, mark)).is_integer():
            return int(value)
    return parse_whole(cell)
