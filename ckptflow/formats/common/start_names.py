"""The folders that some trainers make at each start, as Lightning does with `version_N`."""

import re
from collections.abc import Iterable

from ckptflow.formats.common.hints import without_ids
from ckptflow.formats.common.names import DATE

_COUNTER = r"(?i)(?:version|attempt|restart|retry)[-_]?\d+|v\d+[-_]\*"
_JOB_OR_LOGGER_ID = (
    r"(?<![a-z\d.])[1-9]\d{4,}(?![a-z\d.])|(?<![^/])(?=\w*\d[a-z])[a-z\d]{8}(?=/checkpoints)"
)
_TIME_BELOW_A_DATE = r"(?<=\*/)\d\d[-_:]\d\d[-_:]\d\d(?![^/])"  # as Hydra has it


def _masked(name: str) -> str:
    return re.sub(DATE, "*", name)


def shape_of(path: str) -> str:
    """The path without what changes from start to start: a counter, a date, an id, a job number."""
    names = [_masked(name) for name in path.split("/")]
    names = ["*" if re.fullmatch(_COUNTER, name) else without_ids(name) for name in names]
    return re.sub(f"{_JOB_OR_LOGGER_ID}|{_TIME_BELOW_A_DATE}", "*", "/".join(names))


def is_named_like_a_start(path: str) -> bool:
    return shape_of(path) != path


def shapes_of(paths: Iterable[str]) -> set[str]:
    """Beside a logger's id, eight other letters are one too, though they may lack a digit."""
    shapes = {shape_of(path) for path in paths}
    loose = {shape: re.sub(r"(?<![^/])[a-z\d]{8}(?=/checkpoints)", "*", shape) for shape in shapes}
    return {masked if masked in shapes else shape for shape, masked in loose.items()}


def are_alike(a: str, b: str) -> bool:
    """Whether two starts of one job could have made these two folders."""
    return a != b and len(shapes_of([a, b])) == 1


def counter_aside(path: str) -> str | None:
    """The path without its `version_N`, if it has one. Dates and ids may as well be experiments."""
    names = path.split("/")
    masked = ["*" if re.fullmatch(_COUNTER, _masked(name)) else name for name in names]
    return None if masked == names else "/".join(masked)


def numbers_in(path: str) -> list[int]:
    """By which such folders are in order. An id has none."""
    has_id = any(re.search(r"\d[a-z]", name) for name in _masked(path).split("/"))
    return [] if has_id else [int(each) for each in re.findall(r"[0-9]{1,18}", path)]


def is_hpc_name(name: str) -> bool:
    """Lightning saves that above those folders when Slurm preempts it, and prefers it to all."""
    return re.fullmatch(r"hpc_ckpt_\d+\.ckpt", name) is not None
