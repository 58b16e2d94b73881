"""From values to places between 0 and 1, with round ticks."""

from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, NamedTuple

import numpy as np
from matplotlib import dates, ticker

from ckptflow.report.histories import Array
from ckptflow.text import human_size

_DURATIONS = {
    "0.1 s": 0.1,
    "1 s": 1,
    "10 s": 10,
    "1 min": 60,
    "10 min": 600,
    "1 h": 3600,
    "6 h": 21600,
    "1 day": 86400,
    "1 week": 604800,
    "1 year": 31557600,
}


class Tick(NamedTuple):
    at: float
    text: str


@dataclass
class Scale:
    low: float = 0.0
    high: float = 1.0
    logarithmic: bool = False
    ticks: list[Tick] = field(default_factory=list)

    def __call__(self, values: Any) -> Array:
        low, high, values = self.low, self.high, np.asarray(values, float)
        if self.logarithmic:
            low, high, values = np.log(low), np.log(high), np.log(values)
        return np.asarray((values - low) / (high - low))

    def with_ticks(self, values: Any, texts: list[str]) -> "Scale":
        ticks = map(Tick, self(values).tolist(), texts)
        self.ticks = [tick for tick in ticks if -1e-9 <= tick.at <= 1 + 1e-9]
        return self


def _padded(low: float, high: float, share: float, least: float) -> Scale:
    margin = max((high - low) * share, (least - (high - low)) / 2)
    return Scale(low - margin, high + margin)


def _short(values: Array) -> list[str]:
    """With the fewest digits that still tell the ticks apart."""
    largest = np.abs(values).max()
    units = ((1e15, 1, ""), (1e9, 1e9, "G"), (1e6, 1e6, "M"), (1e4, 1e3, "k"), (0, 1, ""))
    _, size, unit = next(each for each in units if largest >= each[0])
    for digits in range(4, 13):
        texts = [f"{value / size:.{digits}g}{unit}" if value else "0" for value in values]
        if len(set(texts)) == len(texts):
            break
    return texts


def linear(
    values: Array,
    *,
    whole: bool = False,
    from_zero: bool = False,
    label: Callable[[Array], list[str]] = _short,
) -> Scale:
    low, high = float(values.min()), float(values.max())
    # A range that doubles can still divide, also around a single value.
    largest = max(abs(low), abs(high))
    least = max(largest * (0.2 if low == high and not whole else 1e-9), whole)
    least = least if largest > 1e-200 else 1
    scale = _padded(0 if from_zero else low, high, 0.06, least)
    if from_zero:
        scale.low = 0
    locator = ticker.MaxNLocator(
        5, steps=[1, 2, 5, 10], integer=whole, min_n_ticks=1 if whole else 2
    )
    ticks = np.asarray(locator.tick_values(scale.low, scale.high))
    return scale.with_ticks(ticks, label(ticks))


def sizes(values: Array) -> Scale:
    def label(ticks: Array) -> list[str]:
        return [human_size(tick).replace(".0 ", " ") if tick else "0" for tick in ticks]

    return linear(values, whole=True, from_zero=True, label=label)


def durations(seconds: Array) -> Scale:
    low, high = float(seconds.min()) / 1.6, float(seconds.max()) * 1.6
    marks = list(_DURATIONS.values())
    if sum(low <= mark <= high for mark in marks) < 2:
        low = max((mark for mark in marks if mark <= low), default=low)
        high = min((mark for mark in marks if mark >= high), default=high)
    return Scale(low, high, logarithmic=True).with_ticks(marks, list(_DURATIONS))


def times(seconds: Array) -> Scale:
    scale = _padded(float(seconds.min()), float(seconds.max()), 0.015, 4)
    locator: Any = dates.AutoDateLocator(UTC, minticks=3, maxticks=8)  # type: ignore[no-untyped-call]
    ends = (datetime.fromtimestamp(end, UTC) for end in (scale.low, scale.high))
    days = locator.tick_values(*ends)
    formatter: Any = dates.ConciseDateFormatter(  # type: ignore[no-untyped-call]
        locator,
        UTC,
        formats=["%Y", "%b", "%b %d", "%H:%M", "%H:%M", "%H:%M:%S"],
        zero_formats=["", "%Y", "%b %d", "%b %d", "%H:%M", "%H:%M:%S"],
        usetex=False,  # whatever the user's matplotlibrc says
    )
    moments = dates.num2date(days, UTC)  # type: ignore[no-untyped-call]
    return scale.with_ticks(
        [moment.timestamp() for moment in moments], formatter.format_ticks(days)
    )
