"""The rows of a file of metrics, as they are written there, and what was left out of them."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Literal, NamedTuple

from ckptflow.text import abridged, some

Kind = Literal[
    "table",
    "json",
    "events",
    "keras_events",
    "trainer_events",  # of the Hugging Face Trainer
    "chart",  # TensorBoard's export
    "wandb",  # by W&B's own step
    "lightning",  # by `trainer/global_step`, which Lightning gives to W&B
]
_SHOWN = 6


class Style(NamedTuple):
    """What a file's form tells of its writer, and so of how it counts."""

    kind: Kind
    lightning_signs: int = 0  # of its CSVLogger: the file's name, and the order of the columns
    has_keras_columns: bool = False


class Address(NamedTuple):
    """What a row says of its save, besides a number."""

    checkpoint: str | None = None
    version: str | None = None
    attempt: int | None = None


class Entry(NamedTuple):
    values: Mapping[str, float]
    style: Style
    step: int | None = None
    epoch: float | None = None
    time: float | None = None
    address: Address | None = None
    run: str | None = None


class Log(NamedTuple):
    path: str
    written_at: float
    entries: Iterable[Entry]  # read as they are asked for, once


class Omission(NamedTuple):
    why: str  # reads on from "Not joined: ..., since"
    metrics: tuple[str, ...]
    rows: tuple[str, ...]  # the first few, and then "more"

    def __str__(self) -> str:
        what = " at ".join(filter(None, (some(self.metrics, _SHOWN), ", ".join(self.rows))))
        return f"Not joined: {what}, since {self.why}."


class Omissions:
    """By their cause. Their size does not grow with the rows."""

    def __init__(self) -> None:
        self._found: dict[str, tuple[dict[str, None], dict[str, None]]] = {}

    def add(self, why: str, metrics: Iterable[str] = (), row: str | None = None) -> None:
        names, rows = self._found.setdefault(why, ({}, {}))
        names.update(dict.fromkeys(abridged(name, 80) for name in metrics))
        if row and row not in rows:
            rows[abridged(row, 300) if len(rows) < _SHOWN else "and more"] = None

    def __iter__(self) -> Iterator[Omission]:
        return (Omission(why, (*names,), (*rows,)) for why, (names, rows) in self._found.items())
