"""The rows that a save has in the table `tensors`."""

import math
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, get_args

from ckptflow.formats.common.decoding import escape_non_utf8
from ckptflow.model.checkpoints import FileEntry
from ckptflow.model.tensors import Figures, Kind, layer_of
from ckptflow.model.values import TensorKind
from ckptflow.values.layout import Counted, Guess, Tensor
from ckptflow.values.sums import Sums

MOST_ROWS = 4096
_OF_A_KIND = MOST_ROWS // len(get_args(Kind))
_KINDS: dict[object, Kind] = {"parameter": "parameter", "frozen": "parameter"}
_KINDS |= {"optimizer": "optimizer"}


class Measured(NamedTuple):
    file: FileEntry
    tensor: Tensor
    guess: Guess
    kind: TensorKind | None
    sums: Sums
    crc: int
    holes: Sequence[tuple[int, int]]
    tally: Counted  # that its span counts from
    of: str = ""  # the parameter whose optimizer state it is, if its name does not say

    @property
    def name(self) -> str:
        name = self.tensor.name or self.file.path.rpartition("/")[2]
        is_unclear = self.file.role == "optimizer" and "optim" not in name.lower()
        return f"optimizer.{name}" if is_unclear else name


def figures_of(tensors: Sequence[Measured]) -> list[Figures]:
    # Counters, and losses that are kept as tensors, are no part of a model.
    tensors = [each for each in tensors if each.kind or each.tensor.span.elements > 1]
    rows = [_row(each, at) for each, at in zip(tensors, _places(tensors), strict=True)]
    rows = _merged(rows, lambda row: row.tensor)
    if len(rows) > MOST_ROWS:
        kinds = ([row for row in rows if row.kind == kind] for kind in get_args(Kind))
        rows = [row for own in kinds for row in _fewer(own)]
    return [row._replace(norm=float(f"{row.norm:.7g}")) for row in rows]


def _row(each: Measured, place: str) -> Figures:
    name, sums = each.name, each.sums
    return Figures(
        escape_non_utf8(f"{place}{name}{f' of {each.of}' if each.of else ''}"),
        escape_non_utf8(layer_of(each.of or name)),
        _KINDS.get(each.kind, "other"),
        each.tensor.span.elements,
        math.sqrt(sums.squares),
        sums.peak,
        sums.nan + sums.inf,
        each.crc,
    )


def _places(tensors: Sequence[Measured]) -> list[str]:
    """What tells apart tensors of one name, as an actor's and a critic's, in every save alike."""
    paths: dict[str, set[str]] = {}
    for each in tensors:
        paths.setdefault(each.name, set()).add(_whole_in(each))
    places = {key: _differences(key) for key in {frozenset(own) for own in paths.values()}}
    by_name = {name: places[frozenset(own)] for name, own in paths.items()}
    return [by_name[each.name][_whole_in(each)] for each in tensors]


def _whole_in(each: Measured) -> str:
    """The ranks of a distributed checkpoint hold pieces of one tensor."""
    path = each.file.path
    return path.rpartition("/")[0] if path.endswith(".distcp") else path


def _differences(paths: frozenset[str]) -> dict[str, str]:
    """Without the folders and numbers that all have, which would hold the step."""
    if len(paths) == 1:
        return dict.fromkeys(paths, "")

    def in_all(pattern: str) -> set[str]:
        counts = Counter(each for path in paths for each in set(re.findall(pattern, path)))
        return {each for each, number in counts.items() if number == len(paths)}

    folders, numbers = in_all(r"[^/]+"), in_all(r"\d+")

    def rest(path: str) -> str:
        own = "/".join(part for part in path.split("/") if part not in folders)
        return re.sub(r"\d+", lambda found: "N" if found[0] in numbers else found[0], own)

    rests = {path: rest(path) for path in paths}
    is_clear = len(set(rests.values())) == len(paths)
    return {path: f"{own if is_clear else path}:" for path, own in rests.items()}


def _merged(rows: Iterable[Figures], name_of: Callable[[Figures], str]) -> list[Figures]:
    merged: dict[str, Figures] = {}
    for row in rows:
        if old := merged.get(name := name_of(row)):
            row = old._replace(
                elements=old.elements + row.elements,
                norm=min(math.hypot(old.norm, row.norm), sys.float_info.max),
                max_abs=max(old.max_abs, row.max_abs),
                nonfinite=old.nonfinite + row.nonfinite,
                fingerprint=(old.fingerprint * 1_000_003 + row.fingerprint) % 2**32,
            )
        merged[name] = row._replace(tensor=name)
    return list(merged.values())


def _fewer(rows: list[Figures]) -> list[Figures]:
    """By layer. If those are still too many, neighbouring layers share a row."""
    if len(rows) <= _OF_A_KIND:
        return rows
    ending = ".*" if rows[0].kind == "parameter" else f".* ({rows[0].kind})"
    layers = sorted({row.layer for row in rows}, key=lambda name: re.sub(r"\d+", _padded, name))
    size, names = math.ceil(len(layers) / _OF_A_KIND), dict[str, str]()
    for group in (layers[at : at + size] for at in range(0, len(layers), size)):
        names |= dict.fromkeys(group, " to ".join(dict.fromkeys((group[0], group[-1]))))
    rows = [row._replace(layer=names[row.layer]) for row in rows]
    return _merged(rows, lambda row: row.layer + ending)


def _padded(number: re.Match[str]) -> str:
    return number[0].zfill(12)
