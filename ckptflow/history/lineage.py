"""Which saves of a series a later one went on from, and which a restart gave up."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ckptflow.history.order import comparable_steps
from ckptflow.model.versions import Version


class Descent(NamedTuple):
    version: Version
    line: Sequence[Version]  # the saves that led to it, oldest first; valid until the next one
    given_up: Sequence[Version]  # of the same job, at its step or beyond


def descents(series: Sequence[Version]) -> Iterator[Descent]:
    line: list[Version] = []
    steps: list[int | None] = []
    for version, step in zip(series, comparable_steps(series), strict=True):
        if line and line[-1].job != version.job:
            line, steps = [], []
        given_up = []
        while line and (line[-1].save_key == version.save_key or _reaches(steps[-1], step)):
            steps.pop()
            given_up.append(line.pop())
        yield Descent(version, line, [v for v in given_up if v.save_key != version.save_key])
        line.append(version)
        steps.append(step)


def _reaches(earlier: int | None, step: int | None) -> bool:
    return earlier is not None and step is not None and earlier >= step


def line_of(series: Sequence[Version]) -> list[Version]:
    """The last save, after those that led to it."""
    line: Sequence[Version] = ()
    for descent in descents(series):
        line = descent.line
    return list(line)
