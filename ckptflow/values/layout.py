"""Where a file keeps its tensors. Every format's headers come down to these records."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ckptflow.formats.common.damage import corrupt

WIDTHS = {
    "float64": 8,
    "float32": 4,
    "bfloat16": 2,
    "float16": 2,
    **{f"float8_{kind}": 1 for kind in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz")},
}
_MAX_DIMENSIONS = 64


class UnreadError(Exception):
    """The file may be sound, but its values cannot be read. The cause follows the file's name."""


class Span(NamedTuple):
    """The bytes of a tensor. Tied tensors have equal spans."""

    start: int
    end: int
    dtype: str
    gaps: tuple[tuple[int, int], ...] = ()  # if it skips elements: strides and sizes, widest first

    @property
    def elements(self) -> int:
        if self.gaps:
            return math.prod(size for _, size in self.gaps)
        return (self.end - self.start) // WIDTHS[self.dtype]


class Member(NamedTuple):
    """Bytes that have one CRC-32: a member of a zip, or else a tensor's storage."""

    start: int
    end: int
    crc: int = 0  # what the file says it is; 0 if it does not


class Tensor(NamedTuple):
    name: str
    shape: tuple[int, ...]  # of the whole, if this is one rank's piece of it
    span: Span
    member: Member
    is_parameter: bool = False  # by the file's own word


@dataclass(slots=True)
class Layout:
    tensors: list[Tensor] = field(default_factory=list)  # of floating-point types, and not empty
    members: list[Member] = field(default_factory=list)  # those that have a CRC to check
    is_damaged: bool = False  # a zip's own headers are wrong
    unjudged: list[Member] = field(default_factory=list)  # tensors of other types, without a CRC


def as_sizes(value: object) -> tuple[int, ...]:
    if isinstance(value, tuple | list) and len(value) <= _MAX_DIMENSIONS:
        sizes = tuple(size for size in value if type(size) is int and 0 <= size < 1 << 63)
        if len(sizes) == len(value):
            return sizes
    raise corrupt("a tensor's shape is malformed")


def span_of(
    member: Member, dtype: str, offset: int, shape: Sequence[int], strides: Sequence[int]
) -> Span:
    """The elements that a view covers, each once and in whatever order."""
    steps: list[tuple[int, int]] = []
    for stride, size in sorted(zip(strides, shape, strict=True)):
        if size == 1 or stride == 0:
            continue
        inner, length = steps[-1] if steps else (0, 0)
        if inner and stride % inner == 0 and stride <= inner * length:  # touching or overlapping
            steps[-1] = (inner, length + (size - 1) * stride // inner)
        elif stride <= sum(step * (count - 1) for step, count in steps):
            raise UnreadError("a view's strides interleave")
        else:
            steps.append((stride, size))
    extent = 1 + sum(stride * (size - 1) for stride, size in steps)
    start = member.start + offset * WIDTHS[dtype]
    end = start + extent * WIDTHS[dtype]
    if offset < 0 or end > member.end:
        raise corrupt("a tensor lies outside its storage")
    is_dense = extent == math.prod(size for _, size in steps)
    return Span(start, end, dtype, () if is_dense else tuple(reversed(steps)))
