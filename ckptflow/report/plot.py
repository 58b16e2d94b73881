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

from ckptflow.report.histories import Array
from ckptflow.report.scales import Scale

_WIDTH, _HEIGHT = 1000, 400  # of the SVG's own grid, which the page stretches
_MOST_WIDENED = 40
_GRID = "#e8ebef"
_WIDE, _NARROW = 900, 270  # pixels of a full-width chart on a desktop and on a phone
_LETTER, _LINE = 7.2, 19  # pixels


class Note(NamedTuple):
    """Words at a place between 0 and 1."""

    x: float
    y: float
    text: str
    style: str
    anchor: float  # the share of the text that lies left of x
    wide_only: bool = False


class Span(NamedTuple):
    """A heading above a stretch of a chart."""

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
    notes: list[Note] = field(default_factory=list)
    spans: list[Span] = field(default_factory=list)
    _marks: list[PathPatch] = field(default_factory=list)

    def __post_init__(self) -> None:
        across = [((0, tick.at), (1, tick.at)) for tick in self.y.ticks]
        self._segments(np.array(across), _GRID, 1)

    def _add(self, path: Path, **style: Any) -> None:
        path.should_simplify = False
        self._marks.append(PathPatch(path, snap=False, joinstyle="round", **style))

    def _segments(self, ends: Array, colour: str, width: float, **style: Any) -> None:
        if len(ends):
            path = Path(ends.reshape(-1, 2), [Path.MOVETO, Path.LINETO] * len(ends))
            self._add(path, edgecolor=colour, linewidth=width, fill=False, **style)

    def lines(self, stretches: list[tuple[Array, Array]], colour: str, width: float = 2) -> None:
        total = sum(len(x) for x, _ in stretches)
        paths = []
        for x, y in stretches:
            kept = _extremes(y, max(self.most_points * len(x) // total, 2))
            paths.append(Path(np.column_stack([self.x(x[kept]), self.y(y[kept])])))
        if paths:
            path = Path.make_compound_path(*paths)
            self._add(path, edgecolor=colour, linewidth=width, fill=False)

    def dots(self, x: Array, y: Array, colour: str, size: float = 5) -> None:
        # A stroke of no length stays round when the SVG is stretched; a circle would not.
        points = _distinct(np.column_stack([self.x(x), self.y(y)]), self.most_points)
        self._segments(np.stack([points, points], axis=1), colour, size, capstyle="round")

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

    def rule(self, y: float) -> None:
        self._segments(np.array([((0, y), (1, y))]), _GRID, 1)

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
            self._add(Path.make_compound_path(*boxes), facecolor=colour, edgecolor="none")

    def note(self, note: Note) -> None:
        """Move it a little if it would cover an earlier one; failing that, leave it out."""
        moves = (0, -1.1 * _LINE / self.height, 1.1 * _LINE / self.height)
        for moved in (note._replace(y=note.y + by) for by in moves if 0 < note.y + by < 1):
            if not any(
                self._collide(moved, other, _WIDE if note.wide_only or other.wide_only else _NARROW)
                for other in self.notes
            ):
                self.notes.append(moved)
                return

    def _collide(self, a: Note, b: Note, pixels: int) -> bool:
        def extent(note: Note) -> tuple[float, float]:
            width = len(note.text) * _LETTER + 8
            left = note.x * pixels - note.anchor * width
            return left, left + width

        (a_left, a_right), (b_left, b_right) = extent(a), extent(b)
        return abs(a.y - b.y) * self.height < _LINE and a_left < b_right and b_left < a_right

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
        for path in ElementTree.fromstring(output.getvalue()).iterfind(".//{*}path"):
            ElementTree.SubElement(svg, "path", path.attrib, d=_compact(path.get("d", "")))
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
