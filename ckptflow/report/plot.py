"""One chart. Its marks are SVG paths, and its words are HTML laid over them.

So the words keep their size on any screen. Colours are names of the page's CSS variables, so that
they follow its theme.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ckptflow.report import labels
from ckptflow.report.histories import Array
from ckptflow.report.scales import Scale, Tick

_WIDTH, _HEIGHT = 1000, 400  # of the SVG's own grid, which the page stretches
_MOST_WIDENED = 40
_ROUND, _DASHED = "stroke-linecap:round", "stroke-dasharray:4.5,3"
_RINGS = {"suspect": "warning-mark", "bad": "error-mark"}


class Note(NamedTuple):
    """Words at a place between 0 and 1."""

    x: float
    y: float
    text: str
    style: str
    anchor: float  # the share of the text that lies left of x
    hidden: str = ""  # CSS classes, for the screens on which there is no room for it


class Span(NamedTuple):
    """A stretch of a chart, with its line in the legend if it has a text."""

    left: float
    right: float
    title: str
    text: str
    colour: str


@dataclass
class Plot:
    title: str
    caption: str
    x: Scale
    y: Scale
    height: int  # pixels
    most_points: int
    gutter: int = 0  # pixels left of the chart, if its own labels need fewer
    notes: list[Note] = field(default_factory=list)
    spans: list[Span] = field(default_factory=list)
    lanes: list[Tick] = field(default_factory=list)  # headings, by their height
    rings: list[str] = field(default_factory=list)  # the healths that are marked
    keys: dict[str, str] = field(default_factory=dict)  # what each colour of its bars means
    _paths: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.gutter = max(self.gutter, labels.gutter_for(self.y.ticks))
        self._stroke([(0, tick.at, 1, tick.at) for tick in self.y_labels()], "grid", 1)

    def y_labels(self) -> list[Tick]:
        return labels.in_a_column(self.y.ticks, self.height)

    def x_labels(self) -> list[labels.Label]:
        return labels.in_a_row(self.x.ticks, self.gutter, evenly=True)

    def span_labels(self) -> list[labels.Label]:
        middles = [Tick((span.left + span.right) / 2, f"#{span.title}") for span in self.spans]
        return labels.in_a_row(sorted(middles), self.gutter, evenly=False)

    def _add(self, outlines: Iterable[ArrayLike], style: str) -> None:
        """Each outline is the x and y of one point after another, between 0 and 1."""
        commands = ""
        for outline in outlines:
            points = np.reshape(outline, (-1, 2)) * (_WIDTH, -_HEIGHT) + (0, _HEIGHT)
            commands += "M" + "L".join(f"{x:g} {y:g}" for x, y in points.round(1).tolist())
        if commands:
            self._paths.append(f'<path style="{style}" d="{commands}"/>')

    def _stroke(
        self, outlines: Iterable[ArrayLike], colour: str, width: float, style: str = ""
    ) -> None:
        self._add(outlines, f"fill:none;stroke:var(--{colour});stroke-width:{width:g};{style}")

    def lines(self, stretches: list[tuple[Array, Array]], colour: str, width: float = 2) -> None:
        total, outlines = sum(len(x) for x, _ in stretches), []
        for x, y in stretches:
            kept = extremes(y, max(self.most_points * len(x) // total, 2))
            outlines.append(np.column_stack([self.x(x[kept]), self.y(y[kept])]))
        self._stroke(outlines, colour, width)

    def dots(self, x: Array, y: Array, colour: str, size: float = 5) -> None:
        # A stroke of no length stays round when the SVG is stretched; a circle would not.
        points = _distinct(np.column_stack([self.x(x), self.y(y)]), self.most_points)
        self._stroke(np.tile(points, 2), colour, size, _ROUND)

    def mark_health(self, x: Array, y: Array, health: Array) -> None:
        """A ring on each sick save. One whose value is off the scale, or NaN, is at the edge."""
        places = np.column_stack([self.x(x), np.clip(np.nan_to_num(self.y(y), nan=1), 0, 1)])
        for sickness, colour in _RINGS.items():
            if len(points := _distinct(places[health == sickness], self.most_points)):
                self._stroke(np.tile(points, 2), colour, 12, _ROUND)
                self._stroke(np.tile(points, 2), "paper", 5, _ROUND)
                self.rings.append(sickness)

    def drops(self, x0: Array, y0: Array, x1: Array, y1: Array, colour: str) -> None:
        ends = np.column_stack([self.x(x0), self.y(y0), self.x(x1), self.y(y1)])
        self._stroke(_distinct(ends, self.most_points), colour, 1.5, _DASHED)

    def ticks(self, x: Array, y: float, colour: str, tall: int) -> None:
        """Upright marks on a rule. Those too close to tell apart become a bar, with no gaps."""
        self._stroke([(0, y, 1, y)], "grid", 1)
        places = np.sort(self.x(x[np.isfinite(x)]))
        if not len(places):
            return
        cuts = np.flatnonzero(np.diff(places) > max(3.5 / _WIDTH, 1 / self.most_points))
        lefts, rights = places[np.r_[0, cuts + 1]], places[np.r_[cuts, -1]]
        is_bar, half = rights - lefts > 1 / _WIDTH, tall / self.height / 2
        upright = [(at, y - half, at, y + half) for at in np.r_[lefts, rights[is_bar]]]
        bars = [(a, y, b, y) for a, b in zip(lefts[is_bar], rights[is_bar], strict=True)]
        self._stroke(upright, colour, 3)
        self._stroke(bars, colour, tall)

    def bars(self, lefts: Array, rights: Array, y: Array, colour: str, tall: float) -> None:
        """Each at least wide enough to see."""
        left, up = self.x(lefts), self.y(y)
        ends = np.column_stack([left, up, np.maximum(self.x(rights), left + 2 / _WIDTH), up])
        self._stroke(_distinct(ends, self.most_points), colour, tall)

    def bands(self, starts: Array, ends: Array, colour: str) -> None:
        """Each at least wide enough to see; those that touch become one."""
        covered = np.zeros(_WIDTH + 2, dtype=np.int8)
        lefts, rights = (np.clip(self.x(x) * _WIDTH, 0, _WIDTH).astype(int) for x in (starts, ends))
        if len(lefts) > _MOST_WIDENED:  # widening so many would overstate what they cover
            lefts, rights = lefts[rights - lefts > 1], rights[rights - lefts > 1]
        for left, right in zip(lefts, rights, strict=True):
            covered[max(min(left, right - 2), 0) + 1 : right + 1] = 1
        edges = np.flatnonzero(np.diff(covered)).reshape(-1, 2) / _WIDTH
        self._add([(a, 0, b, 0, b, 1, a, 1) for a, b in edges], f"fill:var(--{colour})")

    def note(self, note: Note) -> None:
        """Move it a little if it would cover an earlier one; where that fails, leave it out."""
        charts, width = labels.chart_widths(self.gutter), labels.width_of(note.text, bold=True)
        note = note._replace(anchor=labels.anchored(note.x, note.anchor, width, charts["s"]))
        line = 1.1 * labels.LINE / self.height
        up = min(max(note.y, line / 2), 1 - line / 2)
        heights = [y for y in (up, up - line, up + line) if line / 2 <= y <= 1 - line / 2]
        crowded = {y: self._crowded(note._replace(y=y), charts) for y in heights}
        best = min(heights, key=lambda y: len(crowded[y]))
        if len(crowded[best]) < len(charts):
            self.notes.append(note._replace(y=best, hidden=labels.hidden_on(crowded[best])))

    def _crowded(self, note: Note, charts: dict[str, int]) -> list[str]:
        """The screens on which it would cover another."""

        def extent(each: Note, pixels: int) -> tuple[float, float]:
            width = labels.width_of(each.text, bold=True)
            left = each.x * pixels - each.anchor * width
            return left, left + width

        def collide(other: Note, least: int) -> bool:
            # On a wider chart the two move apart, unless they have to pass each other first.
            first, second = sorted((note, other), key=lambda each: each.x)
            return extent(first, least)[1] > extent(second, least)[0]

        near = [each for each in self.notes if abs(each.y - note.y) * self.height < labels.LINE]
        return [s for s, pixels in charts.items() if any(collide(each, pixels) for each in near)]

    def svg(self) -> str:
        box = f'viewBox="0 0 {_WIDTH} {_HEIGHT}" preserveAspectRatio="none"'
        return f'<svg {box} aria-hidden="true">{"".join(self._paths)}</svg>'


def extremes(values: Array, most: int) -> Array:
    """The indexes that keep a line's shape: its ends, and each stretch's lowest and highest."""
    if len(values) <= most:
        return np.arange(len(values))
    length = -(-len(values) // max(most // 2, 1))
    stretches = np.pad(values, (0, -len(values) % length), "edge").reshape(-1, length)
    starts = np.arange(len(stretches)) * length
    found = [starts + stretches.argmin(1), starts + stretches.argmax(1), [0, len(values) - 1]]
    return np.unique(np.concatenate(found))


def _distinct(points: Array, most: int) -> Array:
    """One point per cell of the finest grid that leaves few enough, so outliers stay."""
    points = points[np.isfinite(points).all(axis=1)]
    cells = float(_WIDTH)
    while len(points) > most:
        grid = np.round(np.clip(points, 0, 1) * cells).astype(np.int64)
        keys = grid @ (_WIDTH + 1) ** np.arange(points.shape[1])
        points, cells = points[np.unique(keys, return_index=True)[1]], cells / 1.5
    return points
