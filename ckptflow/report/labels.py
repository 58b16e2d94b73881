"""Where a chart's words go, so that none is cut off or covers another on any screen.

No script measures the text, so widths are estimated for a broad font.
"""

from collections.abc import Sequence
from typing import NamedTuple

from ckptflow.report.scales import Tick

# The least pixels of a figure in each class of screen. page.css has the same numbers.
WIDTHS = {"s": 278, "m": 520, "l": 820}
MARGIN = 8  # pixels right of a chart
LINE = 19
_LETTER, _BOLD_LETTER = 7.4, 8.2
_LEAST_GUTTER, _SMALL_LINE = 44, 16


class Label(NamedTuple):
    at: float
    text: str
    anchor: float  # the share of the text that lies left of `at`
    hidden: str  # CSS classes, for the screens on which there is no room for it


def width_of(text: str, bold: bool = False) -> float:
    return len(text) * (_BOLD_LETTER if bold else _LETTER) + 8


def gutter_for(ticks: Sequence[Tick]) -> int:
    return round(max([_LEAST_GUTTER, *(width_of(tick.text) for tick in ticks)]))


def chart_widths(gutter: int) -> dict[str, int]:
    return {screen: width - gutter - MARGIN for screen, width in WIDTHS.items()}


def letters_on_a_phone(gutter: int) -> int:
    return int(chart_widths(gutter)["s"] / _LETTER)


def anchored(at: float, anchor: float, width: float, pixels: int) -> float:
    """The nearest anchor that keeps the text within a chart of that many pixels."""
    return min(max(anchor, 1 - ((1 - at) * pixels + MARGIN) / width), (at * pixels + 4) / width)


def hidden_on(screens: Sequence[str]) -> str:
    return " ".join(f"not-{screen}" for screen in screens)


def in_a_row(ticks: Sequence[Tick], gutter: int, *, evenly: bool) -> list[Label]:
    """From left to right. Where they crowd, every so many stay, or else each that has room."""
    charts = chart_widths(gutter)
    widths = [width_of(tick.text) for tick in ticks]
    anchors = [anchored(t.at, 0.5, w, charts["s"]) for t, w in zip(ticks, widths, strict=True)]

    def with_room(indexes: range, pixels: int) -> list[int]:
        kept, end = [], -float("inf")
        for index in indexes:
            if (left := ticks[index].at * pixels - anchors[index] * widths[index]) >= end:
                kept.append(index)
                end = left + widths[index]
        return kept

    def fitting(pixels: int) -> list[int]:
        for stride in range(1, len(ticks) + 1):
            chosen = range(0, len(ticks), stride)
            if len(kept := with_room(chosen, pixels)) == len(chosen) or not evenly:
                return kept
        return []

    shown = {screen: fitting(pixels) for screen, pixels in charts.items()}
    return [
        Label(*tick, anchors[index], hidden_on([s for s in shown if index not in shown[s]]))
        for index, tick in enumerate(ticks)
    ]


def in_a_column(ticks: Sequence[Tick], height: int) -> list[Tick]:
    kept: list[Tick] = []
    for tick in ticks:
        if not kept or (tick.at - kept[-1].at) * height >= _SMALL_LINE:
            kept.append(tick)
    return kept
