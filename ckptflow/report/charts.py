"""The charts of one run."""

import textwrap
from collections import Counter
from itertools import pairwise

import numpy as np

from ckptflow.catalog.rows import Row
from ckptflow.model.advice import advice_for
from ckptflow.report import labels, scales
from ckptflow.report import standing as words
from ckptflow.report.histories import Array, Columns, RunHistory, where
from ckptflow.report.plot import Note, Plot, Span
from ckptflow.rules import ranking
from ckptflow.text import count

# Colours are names of the page's CSS variables.
_ATTEMPT_COLOURS = ("first", "second", "third")
_COLOURS = {style: f"{style}-mark" for style in ("error", "warning", "info", "good")}
_PAUSE, _OTHER_SERIES = "pause", "axis"
_SPENT_COLOURS = {
    "training": "good-mark",
    "redone": "error-mark",
    "waiting": "warning-mark",
    "resuming": "first",
}
_START, _ALL_STARTS = 20, 320  # pixels for one, and at most for all
_MOST_NOTES = 4
_MOST_ATTEMPTS = 60  # more than this are drawn as one line
_MOST_DESCRIBED = 8  # attempts in the legend
_MOST_METRICS = 8
_MOST_KINDS = 12
_LANE, _LANE_LINE = 22, 16  # pixels for its marks, and for each line of its heading
_LARGEST = 1e300  # a scale up to this can still be computed
_DOTTED = 60  # a line of up to this many saves shows each


def _colour(attempt: int) -> str:
    return _ATTEMPT_COLOURS[(attempt - 1) % len(_ATTEMPT_COLOURS)]


def _draw_by_attempt(plot: Plot, x: Array, y: Array, attempts: Array) -> None:
    cuts = np.flatnonzero(np.diff(attempts)) + 1
    if len(cuts) >= _MOST_ATTEMPTS:
        plot.lines([(x, y)], _colour(1), 1)
        return
    stretches = list(zip(np.split(x, cuts), np.split(y, cuts), strict=True))
    colours = [_colour(attempt) for attempt in attempts[np.r_[0, cuts]]]
    for colour in dict.fromkeys(colours):
        own = [stretch for stretch, c in zip(stretches, colours, strict=True) if c == colour]
        plot.lines(own, colour)
        if dotted := [each for each in own if len(x) <= _DOTTED or len(each[0]) == 1]:
            across, up = np.hstack(dotted)
            plot.dots(across, up, colour, 6)


def _label_pauses(plot: Plot, pauses: Columns, longest: slice) -> None:
    """The longest ones, clear of the line: inside a wide band, beside a narrow one."""
    for index in np.argsort(-pauses["lost_seconds"])[longest]:
        lost, end = pauses["lost_seconds"][index], pauses["time"][index]
        left, right = np.clip(plot.x([end - lost, end]), 0, 1)
        line = float(plot.y(pauses["step"][index]))
        up = min(max(line - 0.25 if line > 0.5 else line + 0.25, 0.1), 0.9)
        across, anchor = (left, 1.0) if left > 0.5 else (right, 0.0)
        if right - left > 0.12:
            across, anchor = (left + right) / 2, 0.5
        text = f"{pauses['word'][index]} {words.duration(lost)}"
        plot.note(Note(float(across), up, text, "warning", anchor))


class Charts:
    """Those with `self._x` share one horizontal axis: time, or else the order of the saves."""

    def __init__(self, history: RunHistory, most_points: int) -> None:
        self._history, self._most_points = history, most_points
        self._unit = words.step_word(history.summary)
        rows = history.checkpoints
        in_main = rows["series"] == history.summary["main_series"]
        timed = np.isfinite(rows["time"])
        self.by_time = timed[in_main].sum() >= max(in_main.sum() / 2, 2)
        self.untimed = int((~timed).sum()) if self.by_time else 0
        self._rows = rows | {"x": rows["time"] if self.by_time else rows["sequence"] + 1.0}
        placed = np.isfinite(self._rows["x"])
        self._saves = where(self._rows, in_main & placed & rows["is_save"])
        self._steps = where(self._saves, np.isfinite(self._saves["step"]))
        places = self._rows["x"][placed] if placed.any() else np.ones(1)
        self._bars = _bars_of(history.starts)
        if self.by_time:
            places = np.r_[places, self._bars["waiting"], self._bars["stopped"]]
        self._x = scales.times(places) if self.by_time else scales.linear(places, whole=True)
        self._gutter = labels.gutter_for([scales.Tick(0, "10 min")])

    def _plot(self, title: str, caption: str, y: scales.Scale, height: int) -> Plot:
        return Plot(title, caption, self._x, y, height, self._most_points, self._gutter)

    def along_the_run(self) -> list[Plot]:
        plots = [self._progress(), self._starts(), self._intervals()]
        plots += [self._finding_lanes(), self._place_lanes()]
        return [plot for plot in plots if plot]

    def _progress(self) -> Plot | None:
        saves, pauses = self._steps, self._history.pauses
        if len(saves["step"]) < 2:
            return None
        others = self._other_series()
        steps = np.concatenate([saves["step"], *(step for _, step in others)])
        y = scales.linear(steps, whole=True, from_zero=0 <= steps.min() < steps.max() / 2)
        caption = f"{self._unit} against time (UTC)"
        if not self.by_time:
            caption = f"{self._unit} against the order of the saves, whose times are unknown"
        plot = self._plot("Progress", caption + "; other series in grey" * bool(others), y, 230)
        self._gutter = plot.gutter  # so that the charts below line up with this one
        if self.by_time:
            plot.bands(pauses["time"] - pauses["lost_seconds"], pauses["time"], _PAUSE)
            _label_pauses(plot, pauses, slice(1))  # the longest gets its place first
        plot.lines(others, _OTHER_SERIES, 1.5)
        self._mark_resets(plot)
        _draw_by_attempt(plot, saves["x"], saves["step"], saves["attempt"])
        numbered = where(self._rows, np.isfinite(self._rows["step"]) & self._rows["is_save"])
        plot.mark_health(numbered["x"], numbered["step"], numbered["health"])
        if self.by_time:
            _label_pauses(plot, pauses, slice(1, _MOST_NOTES))
        plot.spans = self._attempt_headings()
        return plot

    def _other_series(self) -> list[tuple[Array, Array]]:
        """One rank of each of the largest other series."""
        rows = self._rows
        usable = rows["is_save"] & np.isfinite(rows["x"] + rows["step"])
        usable &= rows["track"] != self._steps["track"][0]
        one_each = dict(zip(rows["track"][usable], rows["series"][usable], strict=True))
        largest = Counter(rows["track"][usable]).most_common(3 * self.by_time)
        chosen = [usable & (rows["series"] == one_each[track]) for track, _ in largest]
        return [(rows["x"][each], rows["step"][each]) for each in chosen if each.sum() > 1]

    def _mark_resets(self, plot: Plot) -> None:
        x, step = self._steps["x"], self._steps["step"]
        last = np.flatnonzero(np.diff(self._steps["attempt"]))
        began = {each["attempt"]: each["start_step"] for each in self._history.attempts}
        plot.drops(x[last], step[last], x[last + 1], step[last + 1], _COLOURS["error"])
        for index in last[np.argsort(step[last + 1] - step[last])][:_MOST_NOTES]:
            across = float(plot.x(x[index : index + 2].mean()))
            up = float(plot.y(step[index : index + 2].mean()))
            text = f"reset to {step[index + 1]:,.0f}"
            if step[index + 1] > step[index]:  # only the start's record shows that it went back
                text = f"from {began[self._steps['attempt'][index + 1]]:,}"
            plot.note(Note(across, up, text, "error", anchor=1.05 if across > 0.5 else -0.05))

    def _attempt_headings(self) -> list[Span]:
        spans, before, attempts = [], None, self._history.attempts
        described = {each["attempt"] for each in (*attempts[:1], *attempts[1 - _MOST_DESCRIBED :])}
        for attempt in attempts if 1 < len(attempts) <= _MOST_ATTEMPTS else ():
            own = where(self._steps, self._steps["attempt"] == attempt["attempt"])
            if len(own["x"]):
                left, right = self._x([own["x"].min(), own["x"].max()])
                pace = _pace(own) if self.by_time else None
                text = _describe(attempt, pace and before and pace / before)
                number = attempt["attempt"]
                text = text if number in described else ""
                spans.append(Span(left, right, str(number), text, _colour(number)))
                before = pace
        return spans

    def _starts(self) -> Plot | None:
        bars = self._bars
        if not len(numbers := bars["number"]):
            return None
        x = self._x if self.by_time else scales.times(np.r_[bars["waiting"], bars["stopped"]])
        rows, caption = numbers[-1], "a row for each; a dashed line leads from its parent save"
        ticks = [scales.Tick((rows + 0.5 - n) / rows, f"{n:.0f}") for n in numbers[::-1]]
        y, height = scales.Scale(0, rows, ticks=ticks), int(min(_START * rows, _ALL_STARTS))
        plot = Plot("Starts", caption, x, y, height, self._most_points, self._gutter)
        up = rows + 0.5 - numbers
        for part, until in pairwise(("waiting", "resuming", "training", "redone", "stopped")):
            if (shown := bars[until] - bars[part] > 0.001).any():
                colour, tall = _SPENT_COLOURS[part], max(0.5 * height / rows, 1)
                tall = min(tall, 3) if part == "waiting" else tall
                plot.bars(bars[part][shown], bars[until][shown], up[shown], colour, tall)
                plot.keys[colour] = words.SPENT_ON[part]
        saved, above = np.clip(bars["parent_time"], x.low, x.high), bars["parent_number"]
        plot.drops(saved, rows + 0.5 - above, bars["resuming"], up, "ink")
        plot.dots(saved, rows + 0.5 - above, "ink")
        return plot

    def _intervals(self) -> Plot | None:
        saves, pauses = self._saves, self._history.pauses
        seconds = np.diff(saves["time"])
        usable = (seconds > 0) & (np.diff(saves["attempt"]) == 0)
        if not self.by_time or usable.sum() < 2:
            return None
        ends, seconds = where(saves, np.r_[False, usable]), seconds[usable]
        caption = "a dot per save, on a logarithmic scale"
        plot = self._plot("Time between saves", caption, scales.durations(seconds), 120)
        plot.bands(pauses["time"] - pauses["lost_seconds"], pauses["time"], _PAUSE)
        for number, colour in enumerate(_ATTEMPT_COLOURS):
            own = (ends["attempt"] - 1) % len(_ATTEMPT_COLOURS) == number
            plot.dots(ends["x"][own], seconds[own], colour, 6 if len(seconds) <= _DOTTED else 4)
        pauses = where(pauses, pauses["word"] == "paused")
        paused = set(zip(pauses["attempt"], pauses["step"], strict=True))
        late = np.array(
            [each in paused for each in zip(ends["attempt"], ends["step"], strict=True)]
        )
        plot.dots(ends["x"][late], seconds[late], _COLOURS["warning"], 7)
        return plot

    def _lanes(self, title: str, caption: str, lanes: list[tuple[str, str, Array]]) -> Plot | None:
        if not lanes:
            return None
        letters = labels.letters_on_a_phone(self._gutter)
        lines = [len(textwrap.wrap(label, letters)) for label, _, _ in lanes]
        tops = np.cumsum([_LANE + _LANE_LINE * each for each in lines])
        plot = self._plot(title, caption, scales.Scale(), int(tops[-1]))
        for (label, style, x), below in zip(lanes, tops, strict=True):
            bottom, unit = 1 - below / plot.height, 1 / plot.height
            plot.ticks(x, bottom + 9 * unit, _COLOURS[style], tall=12)
            plot.lanes.append(scales.Tick(bottom + 17 * unit, label))
        return plot

    def _place_lanes(self) -> Plot | None:
        lanes = []
        for place, (style, _) in words.PLACES.items():
            if len(x := self._rows["x"][self._rows["whereabouts"] == place]):
                lanes.append((f"{place.capitalize()}: {len(x):,}", style, x))
        caption = "a mark per checkpoint" + " in the order of its series" * (not self.by_time)
        return self._lanes("Where the checkpoints live", caption, lanes)

    def _finding_lanes(self) -> Plot | None:
        kinds = words.by_kind(each for each in self._history.findings if each["is_open"])
        places = dict(zip(self._rows["version"], self._rows["x"], strict=True)) if kinds else {}
        lanes = []
        for kind, findings in list(kinds.items())[:_MOST_KINDS]:
            x = np.array([places.get(finding["version"], np.nan) for finding in findings])
            if np.isfinite(x).any():
                severity = findings[0]["severity"]
                style = severity if severity in _COLOURS else "warning"
                lanes.append((f"{advice_for(kind).title}: {len(x):,}", style, x))
        return self._lanes("When the findings occurred", "a mark per finding", lanes)

    def by_step(self) -> tuple[list[Plot], list[str]]:
        """Small charts of the metrics and the size; and the metrics that got none."""
        every, plots = self._history.metrics, []
        plottable = Counter(every["metric"][np.abs(every["value"]) < _LARGEST])
        rows_of = Counter(every["metric"])
        names = ranking.by_importance(name for name in plottable if rows_of[name] > 1)
        for name in names[:_MOST_METRICS]:
            rows = where(every, every["metric"] == name)
            series = Counter(rows["series"][np.abs(rows["value"]) < _LARGEST]).most_common(1)[0][0]
            rows = where(rows, rows["series"] == series)
            plots.append(self._small(name, rows, rows["value"], _metric_scale(rows)))
        saves = where(self._steps, self._steps["size"] > 0)
        if len(saves["size"]) > 1:
            plots.append(self._small("Size", saves, saves["size"], scales.sizes(saves["size"])))
        return plots, names[_MOST_METRICS:]

    def _small(self, title: str, rows: Columns, values: Array, y: scales.Scale) -> Plot:
        x = scales.linear(rows["step"], whole=True)
        plot = Plot(title, f"by {self._unit}", x, y, 100, self._most_points // 3)
        inside = (y.low <= values) & (values <= y.high)
        _draw_by_attempt(plot, rows["step"][inside], values[inside], rows["attempt"][inside])
        plot.mark_health(rows["step"], np.clip(values, y.low, y.high), rows["health"])
        return plot


def _bars_of(starts: list[Row]) -> Columns:
    """For each start that has figures, when each part of its time began."""

    def column(name: str) -> Array:
        return np.array([each[name] for each in starts if each["kept_until"]], dtype=float)

    ready, ran = column("ready"), ("training_seconds", "redone_seconds", "paused_seconds")
    began = ready - column("resuming_seconds")
    return {name: column(name) for name in ("number", "parent_number", "parent_time")} | {
        "waiting": began - column("waiting_seconds"),
        "resuming": began,
        "training": ready,
        "redone": column("kept_until"),
        "stopped": ready + sum(map(column, ran)),
    }


def _metric_scale(rows: Columns) -> scales.Scale:
    """Without the bad saves, whose values would flatten the line of all others."""
    plottable = np.abs(rows["value"]) < _LARGEST
    sound = plottable & (rows["health"] != "bad")
    return scales.linear(rows["value"][sound if sound.sum() > 1 else plottable])


def _pace(saves: Columns) -> float | None:
    """The usual seconds a step."""
    seconds, steps = np.diff(saves["time"]), np.diff(saves["step"])
    moved = (seconds > 0) & (steps > 0)
    return float(np.median(seconds[moved] / steps[moved])) if moved.sum() > 1 else None


def _describe(attempt: Row, slowdown: float | None) -> str:
    if not attempt["cadence_seconds"]:
        return count(attempt["saves"], "save")
    text = f"a save every {words.duration(attempt['cadence_seconds'])}"
    if slowdown and (factor := max(slowdown, 1 / slowdown)) >= 1.2:
        text += f", {factor:.1f}\N{MULTIPLICATION SIGN} {'slower' if slowdown > 1 else 'faster'}"
    return text
