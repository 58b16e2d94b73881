"""Boils the sums of every tensor of a save down to its `Values`."""

import math
import re
import sys
from collections.abc import Iterable, Sequence
from itertools import groupby

from zlib_ng.zlib_ng import crc32

from ckptflow.formats.common.decoding import escape_non_utf8
from ckptflow.model.checkpoints import FileEntry
from ckptflow.model.tensors import packed
from ckptflow.model.values import NO_FLOATS, Flaw, Shards, TensorKind, Values
from ckptflow.values.figures import Measured, figures_of
from ckptflow.values.judging import pattern_of
from ckptflow.values.kinds import guess, kinds_of
from ckptflow.values.layout import WIDTHS, Counted, Guess, Span, Tensor
from ckptflow.values.owners import owners_of

_FLAWS: dict[TensorKind, int] = {"parameter": 3, "optimizer": 3, "frozen": 3, "unsure": 8}
_NAMED_FILES = 8
_WEIGHT_SHARDS, _OPTIMIZER_SHARDS = 32, 256
_NAME_LENGTH = 100
# Of several names for one tensor, the earliest guess here stands.
_PRECEDENCE = ("parameter", "variable", "master", "statistic", "unknown", "optimizer", "aside")
# DeepSpeed and FSDP keep their own copy of the weights beside the one that is exported.
_ENGINE_COPY = re.compile(r"model_states\.pt$|pytorch_model_fsdp")
_AVERAGED_COPY = re.compile(r"(?i)(?:^|[./_-])ema(?:[./_-]|$)|ExponentialMovingAverage")
_TIED = re.compile(r"(?i)embed|wte|shared|head|output|decoder\.weight")


def measured(tallies: Sequence[tuple[FileEntry, Counted]]) -> list[Measured]:
    """Every tensor once, however many names it has."""
    found: list[tuple[FileEntry, Tensor, Guess]] = []
    facts = []
    for file, tally in tallies:
        best: dict[Span, tuple[int, Guess]] = {}
        guesses = enumerate(guess(file, tensor) for tensor, *_ in tally.tensors)
        for index, guessed in sorted(guesses, key=lambda each: _PRECEDENCE.index(each[1])):
            best.setdefault(tally.tensors[index][0].span, (index, guessed))
        for span in sorted(best, key=lambda span: (span.start, -span.end)):
            tensor, *fact = tally.tensors[best[span][0]]
            found.append((file, tensor, best[span][1]))
            facts.append((*fact, tally))
    rows = zip(found, kinds_of(found), facts, strict=True)
    return [_allow_for_masks(Measured._make((*what, kind, *fact, ""))) for what, kind, fact in rows]


def _allow_for_masks(each: Measured) -> Measured:
    """A bias, or a table of transitions, forbids a choice with minus infinity."""
    if each.guess == "variable" and each.kind and each.sums.inf and not each.sums.nan:
        return each._replace(kind="unsure")  # it may as well be a bound or a record
    masks = each.sums.inf and not (each.sums.nan or each.sums.plus_inf)
    if masks and each.kind == "parameter" and not each.tensor.name.endswith(("weight", "kernel")):
        return each._replace(kind="frozen")
    return each


def _with_owners(tensors: list[Measured]) -> list[Measured]:
    if not any(each.tensor.owner for each in tensors):
        return tensors
    # Storages lie in a file in the order in which its pickle names them.
    trained = _one_copy([each for each in tensors if each.kind == "parameter"])
    owners = owners_of([each[:2] for each in tensors], [each[:2] for each in trained])
    return [each._replace(of=of) if of else each for each, of in zip(tensors, owners, strict=True)]


def summarise(tallies: Sequence[tuple[FileEntry, Counted]], unread: str | None) -> Values:
    tensors = _with_owners(measured(tallies))
    weights = [each for each in tensors if each.kind in ("parameter", "frozen")]
    if guessed := not weights:
        weights = [each for each in tensors if each.kind and each.guess == "unknown"]
    state = [each for each in tensors if each.kind == "optimizer"]
    damaged = list(dict.fromkeys(_short(file.path) for file, tally in tallies if tally.is_damaged))
    if not weights and not state:
        unread = unread or NO_FLOATS
    # A part of the model would pass for a change of the whole.
    is_whole = not unread and not any(tally.lacks_tensors for _, tally in tallies)
    counted = _one_copy(weights) if is_whole else []
    squares = min(sum(each.sums.squares for each in counted), sys.float_info.max)
    # A model's other variables, such as the sums of a normaliser, may grow as they like.
    guessed |= 2 * sum(e.sums.squares for e in counted if e.guess == "variable") > squares
    flawed = [each for each in tensors if each.kind and (each.sums.nan or each.sums.inf)]
    has_norm = counted and all(each.kind != "parameter" for each in flawed)
    holes = [(index, *hole) for index, each in enumerate(weights) for hole in each.holes]
    exact = [each for each in weights if WIDTHS[each.tensor.span.dtype] >= 4]
    figures = figures_of(tensors) if is_whole else []
    return Values(
        unread=unread,
        parameters=sum(each.tensor.span.elements for each in counted) if counted else None,
        norm=float(f"{math.sqrt(squares):.6g}") if has_norm else None,
        guessed=guessed and bool(counted),
        nan_parameters=sum(each.sums.nan for each in counted),
        flaws=_flaws(flawed),
        flawed=len(flawed),
        crc_errors=tuple(damaged[:_NAMED_FILES]),
        holes=len(holes),
        hole_bytes=sum(length for *_, length in holes),
        # Roughly, since a longer header moves the tensors against the file's pages.
        holes_mark=_mark(n for index, offset, _ in holes for n in (index, offset >> 16)),
        weights_mark=_mark(each.crc for each in weights) if weights else None,
        optimizer_mark=_mark(each.crc for each in state) if state else None,
        weight_shards=_shards(exact if len(exact) == len(weights) else [], _WEIGHT_SHARDS),
        optimizer_shards=_shards(state, _OPTIMIZER_SHARDS),
        tensors=len(figures),
        figures=packed(figures),
    )


def _one_copy(weights: list[Measured]) -> list[Measured]:
    ranks = [_copy_rank(each) for each in weights]
    first = min(ranks, default=0)
    counted, twins = [], set()
    tally, reached = None, 0
    for each in (each for each, rank in zip(weights, ranks, strict=True) if rank == first):
        span = each.tensor.span
        if each.tally is not tally:
            tally, reached = each.tally, 0
        if span.end <= reached:  # a view into another parameter
            continue
        reached = reached if span.gaps else span.end
        # DCP writes tied weights under each of their names.
        if each.file.path.endswith(".distcp") and each.sums.nonzero and len(each.tensor.shape) == 2:
            twin = (each.tensor.shape, each.crc)
            if twin in twins:
                continue
            twins.update([twin] if _TIED.search(each.tensor.name) else [])
        counted.append(each)
    return counted


def _copy_rank(each: Measured) -> int:
    if each.guess == "master" or "zero_pp_rank" in each.file.path:
        return 2
    if _AVERAGED_COPY.search(each.tensor.name):
        return 3
    return 1 if _ENGINE_COPY.search(each.file.path) else 0


def _flaws(flawed: list[Measured]) -> tuple[Flaw, ...]:
    flaws: list[Flaw] = []
    for kind, limit in _FLAWS.items():
        groups: dict[str, list[Measured]] = {}
        for each in (each for each in flawed if each.kind == kind):
            groups.setdefault(pattern_of(_name(each)), []).append(each)
        listed = sorted(groups.values(), key=lambda group: not any(e.sums.nan for e in group))
        for group in listed[:limit]:
            nan, inf = sum(e.sums.nan for e in group), sum(e.sums.inf for e in group)
            flaws.append(Flaw(_name(group[0]), kind, len(group), nan, inf, _short(group[0].of)))
    return tuple(flaws)


def _shards(tensors: list[Measured], limit: int) -> Shards:
    files = [(path, list(group)) for path, group in groupby(tensors, lambda each: each.file.path)]
    files = [file for file in files if any(each.sums.nonzero for each in file[1])][:limit]
    return Shards(
        marks=tuple(_mark(each.crc for each in group) for _, group in files),
        names=tuple(_short(path) for path, _ in files[:_NAMED_FILES]),
    )


def _mark(numbers: Iterable[int]) -> int:
    return crc32(",".join(map(str, numbers)).encode())


def _name(each: Measured) -> str:
    return _short(each.name if each.tensor.name else each.file.path)


def _short(name: str) -> str:
    name = escape_non_utf8(name)
    return name if len(name) <= _NAME_LENGTH else "..." + name[3 - _NAME_LENGTH :]
