"""Which columns of a table, or keys of a record, say whose values the others are."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import lru_cache

from ckptflow.formats.logs.numbers import BLANKS, Mark, UnclearError, number, whole
from ckptflow.model.logs import Address, Entry, Kind, Omissions, Style

_COUNT = r"(?: (?:no|nr|num|number|count))?"
# For each role, its spellings from the most telling down. They are matched against `_words`.
_ROLES = {
    "step": (
        r"(?:\w+ )?global ?steps?",
        rf"(?:(?:train|training|trainer|current|checkpoint|ckpt|num) )?steps?{_COUNT}",
        rf"iter(?:ation)?s?{_COUNT}|itr|(?:num )?updates?",
    ),
    "epoch": (rf"(?:(?:train|training|trainer|current) )?epochs?{_COUNT}",),
    "checkpoint": (r"(?:checkpoint|ckpt|save)(?: (?:name|path|file|dir|folder))?",),
    "version": ("version",),
    "attempt": ("attempt",),
    "run": (r"run(?: name)?",),
    "time": (r"wall ?time|time ?stamp|time",),
}
_MAY_NAME_A_SAVE = r"model(?: (?:name|path))?|name|path|file(?: ?name)?"
_QUALIFIER = r"split|phase|mode|data ?set|task|benchmark|metric(?: name)?|tag|key"
_NO_METRIC = r"|(?i:date)|_.*|Unnamed: \d+|.*__(?:MIN|MAX)|.* - _step"
_SETTING = r"(?i)(?:\w*args|config|cfg|h?params|settings)/"  # `args/steps` is no row's step
_UNIX_TIMES = 1e9, 4e9

_NO_NUMBER = "that is text, or no number"
_UNCLEAR = "the separator may be a decimal one or that of thousands. Write it like 1234 or 1.2340"
_NO_STEP = "the row's step, epoch or attempt is missing or is no whole number"
_TWICE = "several columns have that name"


@lru_cache(maxsize=4096)
def _words(name: str) -> str:
    return re.sub(r"[\W_]+", " ", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()).strip()


@lru_cache(maxsize=4096)
def _role_of(name: str) -> tuple[str, int] | None:
    """With its rank among the spellings. That of a nested key comes after all others."""
    if re.match(_SETTING, name):
        return None
    for depth, part in enumerate((name, name.rpartition("/")[2])):
        for role, spellings in _ROLES.items():
            for rank, spelling in enumerate(spellings):
                if len(part) < 100 and re.fullmatch(spelling, _words(part)):
                    return role, rank + 10 * depth + 20 * name.startswith("_")
    return None


def roles_in(names: Sequence[str]) -> dict[str, int]:
    """The place of each role's column. Empty if none can name a save."""
    found = [(role, at) for at, name in enumerate(names) if (role := _role_of(name.strip()))]
    roles = {role: at for (role, _), at in sorted(found, reverse=True)}
    if roles.keys() & {"step", "epoch", "checkpoint"}:
        return roles
    others = (at for at, name in enumerate(names) if re.fullmatch(_MAY_NAME_A_SAVE, _words(name)))
    return next((roles | {"checkpoint": at} for at in others), {})


class Columns:
    def __init__(
        self,
        header: Sequence[str],
        file_name: str,
        kind: Kind,
        omissions: Omissions,
        marks: Mapping[int, Mark] | None = None,
    ) -> None:
        """Without `marks`, decimals follow a point."""
        names = self.names = [" ".join(name.split()) for name in header]
        self._file, self._omissions = file_name, omissions
        self._marks: Mapping[int, Mark] = marks or dict.fromkeys(range(len(names)), ".")
        self.roles = roles_in(names)
        self._style = _style(names, self.roles, file_name, kind)
        self._has_address = bool(self.roles.keys() & {"checkpoint", "version", "attempt"})
        rest = [
            (at, name)
            for at, name in enumerate(names)
            if at not in self.roles.values() and not re.fullmatch(_NO_METRIC, name)
            if (_role_of(name) or ("time",))[0] == "time"
        ]
        self._qualifiers = [at for at, name in rest if re.fullmatch(_QUALIFIER, _words(name))]
        metrics = {at: name for at, name in rest if at not in self._qualifiers}
        if self._style.kind == "chart":
            metrics = dict.fromkeys(metrics, _tag_of_chart(file_name))
        elif len(runs := {name.rpartition(" - ")[0] for name in metrics.values()}) == 1:
            prefix = f"{runs.pop()} - " if _is_wandb_chart(names) else ""
            metrics = {at: name.removeprefix(prefix) for at, name in metrics.items()}
        if twice := {name for name, times in Counter(metrics.values()).items() if times > 1}:
            omissions.add(_TWICE, sorted(twice))
        self._metrics = [(at, name) for at, name in metrics.items() if name not in twice]

    def entry(self, cells: Sequence[str], line: int) -> Entry | None:
        """There is a cell for each column. None if no value is in them."""
        values = {}
        for at, name in self._metrics:
            if cell := cells[at]:
                try:
                    values[name] = number(cell, self._marks[at])
                except ValueError as error:
                    if cell.strip().lower() not in BLANKS:
                        why = _UNCLEAR if isinstance(error, UnclearError) else _NO_NUMBER
                        self._omissions.add(why, [name], f"{self._file}:{line}")
        if not values:
            return None
        if self._qualifiers and (parts := [*filter(None, map(_text, self._of(cells)))]):
            values = {
                "/".join(parts if _words(name) in ("value", "score") else [*parts, name]): value
                for name, value in values.items()
            }
        try:
            return self._placed(values, cells)
        except ValueError:
            self._omissions.add(_NO_STEP, row=f"{self._file}:{line}")
            return None

    def _of(self, cells: Sequence[str]) -> list[str]:
        return [cells[at] for at in self._qualifiers]

    def _placed(self, values: dict[str, float], cells: Sequence[str]) -> Entry:
        roles = self.roles
        own = {role: text for role, at in roles.items() if (text := _text(cells[at]))}
        if roles and own.keys().isdisjoint(("step", "epoch", "checkpoint")):
            raise ValueError
        step = epoch = time = address = None
        if "step" in own and own["step"][0].isalpha() and own["step"][-1].isdigit():
            own.setdefault("checkpoint", own.pop("step"))
        if "step" in own:
            step = whole(own["step"], self._marks[roles["step"]])
        if "epoch" in own:
            epoch = number(own["epoch"], self._marks[roles["epoch"]] or ".")
        if "time" in own:
            time = _unix_time(own["time"])
        if self._has_address or "checkpoint" in own:
            attempt = whole(own["attempt"], None) if "attempt" in own else None
            address = Address(own.get("checkpoint"), own.get("version"), attempt)
            address = None if address == Address() else address
        return Entry(values, self._style, step, epoch, time, address, own.get("run"))


def _text(cell: str) -> str:
    return "" if (text := cell.strip()).lower() in BLANKS else text


def _unix_time(cell: str) -> float | None:
    if cell.replace(".", "", 1).isdecimal() and _UNIX_TIMES[0] < float(cell) < _UNIX_TIMES[1]:
        return float(cell)
    return None


def _is_wandb_chart(names: Sequence[str]) -> bool:
    return any(name.endswith(("__MIN", "__MAX")) for name in names)


def _tag_of_chart(file_name: str) -> str:
    """Its column is only called Value."""
    return file_name.rsplit(".", 1)[0].rpartition("-tag-")[2] or "Value"


def _style(names: Sequence[str], roles: Mapping[str, int], file_name: str, kind: Kind) -> Style:
    lower = [name.lower() for name in names if name]
    step = names[roles["step"]].lower() if "step" in roles else None
    if sorted(lower) == ["step", "value", "wall time"]:
        return Style("chart")
    if step == "trainer/global_step":
        return Style("lightning")
    if step == "_step" or (step == "step" and _is_wandb_chart(names)):
        return Style("wandb")
    if kind != "table":
        return Style(kind)
    if step == "step":
        is_sorted = lower == sorted(lower) or [*names] == sorted(names)
        return Style(kind, file_name.startswith("metrics") + is_sorted)
    # Keras sorts its columns, and may then add those of the validation.
    training = [name for name in lower[1:] if not name.startswith("val_")]
    is_keras = lower[:1] == ["epoch"] and "loss" in training and training == sorted(training)
    return Style(kind, has_keras_columns=is_keras and not step)
