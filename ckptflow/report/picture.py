"""The picture of a run's norms by layer and step, as plain values for the template."""

import math
import re
from bisect import bisect_right
from itertools import groupby, takewhile
from typing import Any

from ckptflow.catalog.rows import Row
from ckptflow.model.command_lines import CommandLines
from ckptflow.report import labels
from ckptflow.report.layers import Layers
from ckptflow.report.scales import Tick
from ckptflow.report.standing import save_of
from ckptflow.text import count

FACTORS = (1.02, 1.1, 1.5, 3, 10)  # from which on a cell has each shade
_LIMITS = [math.log(factor) for factor in FACTORS]
_LONGEST_LABEL = 18
_MOST_TICKS = 10
_WORD = re.compile(r"[^./]*[./]|[^./]+")


def picture_of(layers: Layers, run: Row, commands: CommandLines) -> dict[str, Any]:
    saves, bands, moved, broke = layers
    names = _labels(bands)
    gutter = labels.gutter_for([Tick(0, name) for name in names])
    last = next(index for index, save in enumerate(saves) if save["is_compared"])
    steps = [save["step"] for save in saves]
    ticks = [
        Tick((index + 0.5) / len(saves), f"#{save['save'] + 1}" if step is None else f"{step:,}")
        for index, (save, step) in enumerate(zip(saves, steps, strict=True))
    ]
    said = [save_of(run, save["name"], save["step"]) for save in saves]
    ends = steps[0], steps[last]
    old, new = (f"{run['run']}@{end}" for end in ends)
    # RUN@STEP would mean another save if the step was saved again.
    can_be_named = moved and run["attempts"] == 1 and None not in ends
    return {
        "rows": [
            {"label": name, "moved_most": band["moved_most"], "norms": _norms(band, last)}
            for name, band in zip(names, bands, strict=True)
        ],
        "columns": len(saves),
        "caption": _caption(layers),
        "gutter": gutter,
        "ticks": labels.in_a_row(
            ticks[:: math.ceil(len(ticks) / _MOST_TICKS)], gutter, evenly=True
        ),
        "paths": _paths(bands),
        "factors": FACTORS,
        "first": said[0],
        "last": said[last],
        "is_compared": last > 0,
        "moved": moved,
        "broke": broke and broke | {"save": said[broke["place"]]},
        "diff": can_be_named and commands.line("diff", old, new),
    }


def _caption(layers: Layers) -> str:
    saves, total = layers.saves, sum(band["layers"] for band in layers.rows)
    parts = ["against the first save"]
    if saves[0]["saves"] > len(saves):
        parts.append(f"{len(saves)} of {count(saves[0]['saves'], 'save')}")
    if total > len(layers.rows):
        parts.append(f"{count(total, 'layer')}; a row shows the one that changed most")
    return "; ".join(parts)


def _labels(bands: list[Row]) -> list[str]:
    """Without what all begin with, such as `model.`, and short enough for a phone."""
    ends = [[_WORD.findall(band[end]) for end in ("first", "last")] for band in bands]
    skipped = _shared([words for pair in ends for words in pair])
    if skipped and any(first[skipped][0].isdigit() for first, _ in ends):
        skipped -= 1  # a bare number would say nothing

    def label(first: list[str], last: list[str]) -> str:
        text = "".join(first[skipped:])
        if first != last:
            text += "\N{EN DASH}" + "".join(last[_shared([first, last]) :])
        fits = len(text) <= _LONGEST_LABEL
        return text if fits else f"\N{HORIZONTAL ELLIPSIS}{text[1 - _LONGEST_LABEL :]}"

    return [label(*pair) for pair in ends]


def _shared(names: list[list[str]]) -> int:
    """How many words all begin with. Each keeps its last."""
    columns = zip(*(words[:-1] for words in names), strict=False)
    return sum(1 for _ in takewhile(lambda column: len(set(column)) == 1, columns))


def _norms(band: Row, last: int) -> str:
    norms = {place: norm for place, _, _, norm in band["cells"]}
    ends = (norms[place] for place in dict.fromkeys((0, last)) if place in norms)
    return " \N{RIGHTWARDS ARROW} ".join(f"{norm:.4g}" for norm in ends)


def _paths(bands: list[Row]) -> dict[str, str]:
    """By CSS class. The grid has a unit for each cell."""
    paths: dict[str, str] = {}
    for row, band in enumerate(bands):
        cells = enumerate(band["cells"])
        for (shade, _), alike in groupby(cells, lambda c: (_shade(*c[1][1:3]), c[1][0] - c[0])):
            if shade:
                places = [cell[0] for _, cell in alike]
                paths[shade] = f"{paths.get(shade, '')}M{places[0]} {row}h{len(places)}"
    return paths


def _shade(growth: float, is_sick: bool) -> str:
    level = bisect_right(_LIMITS, abs(growth))
    return "sick" if is_sick else f"{'up' if growth > 0 else 'down'} l{level}" if level else ""
