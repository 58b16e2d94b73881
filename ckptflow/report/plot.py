"""One chart. Matplotlib draws its marks as SVG; its words are HTML laid over them.

So the words keep their size on any screen, a name from a disk never meets matplotlib's markup,
and a chart takes milliseconds, where axes with text take a tenth of a second.
"""

import io
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from xml.etree import ElementTree

import matplotlib
import numpy as np
from matplotlib.backends.backend_svg import FigureCanvasSVG
from matplotlib.figure import Figure
from matplotlib.patches import PathPatch
from matplotlib.path import Path

from ckptflow.report import labels
from ckptflow.report.histories import Array
from ckptflow.report.scales import Scale, Tick

_WIDTH, _HEIGHT = 1000, 400  # of the SVG's own grid, which the page stretches
_MOST_WIDENED = 40
# Colours are names of the page's CSS variables, so that they follow its theme. Matplotlib draws
# all in this one.
_STAND_IN = "#010203"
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
    _marks: list[PathPatch] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.gutter = max(self.gutter, labels.gutter_for(self.y.ticks))
        for_labels = [((0, tick.at), (1, tick.at)) for tick in self.y_labels()]
        self._segments(np.array(for_labels), "grid", 1)

    def y_labels(self) -> list[Tick]:
        return labels.in_a_column(self.y.ticks, self.height)

    def x_labels(self) -> list[labels.Label]:
        return labels.in_a_row(self.x.ticks, self.gutter, evenly=True)

    def span_labels(self) -> list[labels.Label]:
        middles = [Tick((span.left + span.right) / 2, f"#{span.title}") for span in self.spans]
        return labels.in_a_row(sorted(middles), self.gutter, evenly=False)

    def _add(self, path: Path, colour: str, *, fill: bool = False, **style: Any) -> None:
        path.should_simplify = False
        style |= {"facecolor": _STAND_IN, "edgecolor": "none" if fill else _STAND_IN}
        patch = PathPatch(path, fill=fill, snap=False, joinstyle="round", **style)
        patch.set_gid(f"colour:{colour}")
        self._marks.append(patch)

    def _segments(self, ends: Array, colour: str, width: float, **style: Any) -> None:
        if len(ends):
            path = Path(ends.reshape(-1, 2), [Path.MOVETO, Path.LINETO] * len(ends))
            self._add(path, colour, linewidth=width, **style)

    def lines(self, stretches: list[tuple[Array, Array]], colour: str, width: float = 2) -> None:
        total = sum(len(x) for x, _ in stretches)
        paths = []
        for x, y in stretches:
            kept = _extremes(y, max(self.most_points * len(x) // total, 2))
            paths.append(Path(np.column_stack([self.x(x[kept]), self.y(y[kept])])))
        if paths:
            path = Path.make_compound_path(*paths)
            self._add(path, colour, linewidth=width)

    def dots(self, x: Array, y: Array, colour: str, size: float = 5) -> None:
        # A stroke of no length stays round when the SVG is stretched; a circle would not.
        points = _distinct(np.column_stack([self.x(x), self.y(y)]), self.most_points)
        self._segments(np.stack([points, points], axis=1), colour, size, capstyle="round")

    def mark_health(self, x: Array, y: Array, health: Array) -> None:
        """A ring on each sick save. One whose value is off the scale, or NaN, is at the edge."""
        places = np.column_stack([self.x(x), np.clip(np.nan_to_num(self.y(y), nan=1), 0, 1)])
        for sickness, colour in _RINGS.items():
            if len(points := _distinct(places[health == sickness], self.most_points)):
                ends = np.stack([points, points], axis=1)
                self._segments(ends, colour, 12, capstyle="round")
                self._segments(ends, "paper", 5, capstyle="round")
                self.rings.append(sickness)

    def drops(self, x0: Array, y0: Array, x1: Array, y1: Array, colour: str) -> None:
        ends = np.column_stack([self.x(x0), self.y(y0), self.x(x1), self.y(y1)])
        ends = _distinct(ends, self.most_points)
        self._segments(ends.reshape(-1, 2, 2), colour, 1.5, linestyle=(0, (3, 2)))

    def ticks(self, x: Array, y: float, colour: str, tall: int) -> None:
        """Upright marks. Those too close to tell apart become a bar, so no false gap appears."""
        places = np.sort(self.x(x[np.isfinite(x)]))
        if not len(places):
            return
        cuts = np.flatnonzero(np.diff(places) > max(3.5 / _WIDTH, 1 / self.most_points))
        lefts, rights = places[np.r_[0, cuts + 1]], places[np.r_[cuts, -1]]
        is_bar, half = rights - lefts > 1 / _WIDTH, tall / self.height / 2
        upright = [((at, y - half), (at, y + half)) for at in np.r_[lefts, rights[is_bar]]]
        bars = [((a, y), (b, y)) for a, b in zip(lefts[is_bar], rights[is_bar], strict=True)]
        self._segments(np.array(upright), colour, 3)
        self._segments(np.array(bars), colour, tall)

    def bars(self, lefts: Array, rights: Array, y: Array, colour: str, tall: float) -> None:
        """Each at least wide enough to see."""
        left, up = self.x(lefts), self.y(y)
        ends = np.column_stack([left, up, np.maximum(self.x(rights), left + 2 / _WIDTH), up])
        self._segments(_distinct(ends, self.most_points).reshape(-1, 2, 2), colour, tall)

    def rule(self, y: float) -> None:
        self._segments(np.array([((0, y), (1, y))]), "grid", 1)

    def bands(self, starts: Array, ends: Array, colour: str) -> None:
        """Each at least wide enough to see; those that touch become one."""
        covered = np.zeros(_WIDTH + 2, dtype=np.int8)
        lefts, rights = (np.clip(self.x(x) * _WIDTH, 0, _WIDTH).astype(int) for x in (starts, ends))
        if len(lefts) > _MOST_WIDENED:  # widening so many would overstate what they cover
            lefts, rights = lefts[rights - lefts > 1], rights[rights - lefts > 1]
        for left, right in zip(lefts, rights, strict=True):
            covered[max(min(left, right - 2), 0) + 1 : right + 1] = 1
        edges = np.flatnonzero(np.diff(covered)).reshape(-1, 2) / _WIDTH
        if boxes := [Path([(a, 0), (b, 0), (b, 1), (a, 1)]) for a, b in edges]:
            self._add(Path.make_compound_path(*boxes), colour, fill=True)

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
        """Only the paths: matplotlib's prologue, ids and styles would repeat in every chart."""
        figure = Figure(figsize=(_WIDTH / 72, _HEIGHT / 72), frameon=False)
        for mark in self._marks:
            mark.set_transform(figure.transFigure)
            figure.add_artist(mark)
        output = io.StringIO()
        FigureCanvasSVG(figure).print_svg(output)  # type: ignore[no-untyped-call]
        box = {"viewBox": f"0 0 {_WIDTH} {_HEIGHT}", "preserveAspectRatio": "none"}
        svg = ElementTree.Element("svg", box | {"aria-hidden": "true"})
        for group in ElementTree.fromstring(output.getvalue()).iterfind(".//{*}g"):
            colour = f"var(--{group.get('id', '').removeprefix('colour:')})"
            for path in group.iterfind("{*}path"):
                style = path.get("style", "").replace(_STAND_IN, colour)
                ElementTree.SubElement(svg, "path", style=style, d=_compact(path.get("d", "")))
        return ElementTree.tostring(svg, encoding="unicode")


def _compact(outline: str) -> str:
    """A path's commands, with one decimal to a number and no space to spare."""
    words = (word.partition(".") for word in outline.split())
    text = " ".join(whole + point + decimals[:1] for whole, point, decimals in words)
    return f" {text}".replace(" M ", "M").replace(" L ", "L")


def default_style() -> Any:
    """A context in which the user's matplotlibrc has no say."""
    drawing = ("figure.", "patch.", "path.", "lines.", "svg.")
    defaults: Any = {k: v for k, v in matplotlib.rcParamsDefault.items() if k.startswith(drawing)}
    return matplotlib.rc_context(defaults | {"text.usetex": False})


def _extremes(values: Array, most: int) -> Array:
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
