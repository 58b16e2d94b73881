"""Where a file keeps its tensors. Every format's headers come down to these records."""

import math
import re
from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from ckptflow.formats.common.damage import MIB, corrupt
from ckptflow.values.ranges import Region, open_stream
from ckptflow.values.sums import Sums

WIDTHS = {
    "float64": 8,
    "float32": 4,
    "bfloat16": 2,
    "float16": 2,
    **{f"float8_{kind}": 1 for kind in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz")},
    **{f"float8_{kind}": 1 for kind in ("e8m0fnu", "e4m3", "e3m4", "e4m3b11fnuz")},
}
MAX_NAME = 400
# NumPy cannot name bfloat16 in a file, and has no other type that it would write as two raw bytes.
_NUMPY_TYPES = {"f8": "float64", "f4": "float32", "f2": "float16", "V2": "bfloat16"}
_MAX_DIMENSIONS = 64

# variable: in a model, where a buffer may be too. master: a second copy of the weights, such as an
# optimizer's in fp32. statistic: not trained, but the model is useless without it. aside: it may
# hold anything.
Guess = Literal["parameter", "variable", "master", "optimizer", "statistic", "unknown", "aside"]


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


class Owner(NamedTuple):
    """What an optimizer of torch says of the parameter that some of its state belongs to."""

    number: int
    group: int
    name: str = ""


class Tensor(NamedTuple):
    name: str
    shape: tuple[int, ...]  # of the whole, if this is one rank's piece of it
    span: Span
    member: Member
    said: Guess | None = None  # by the file's own word
    is_leaf: bool = False  # of a tree of arrays as JAX has them, and not of a state dict
    owner: Owner | None = None


class Packed(NamedTuple):
    """A tensor whose bytes do not lie in its file as they are. Its span is within its own."""

    tensor: Tensor
    chunks: Callable[[], Iterable[bytes]]  # little-endian elements in any order, cut anywhere
    path: str = ""  # where its bytes are, if not in that file


class Array(NamedTuple):
    """What a file says of a dense tensor."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    is_swapped: bool = False  # big-endian
    said: Guess | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape) * WIDTHS[self.dtype]

    def at(self, start: int) -> Tensor:
        end = start + self.size
        span, member = Span(start, end, self.dtype), Member(start, end)
        return Tensor(self.name[:MAX_NAME], self.shape, span, member, self.said, not self.said)


@dataclass(slots=True)
class Layout:
    tensors: list[Tensor] = field(default_factory=list)  # of floating-point types, and not empty
    members: list[Member] = field(default_factory=list)  # those that have a CRC to check
    is_damaged: bool = False  # a zip's own headers are wrong
    unjudged: list[Member] = field(default_factory=list)  # tensors of other types, without a CRC
    packed: list[Packed] = field(default_factory=list)
    inner_files: Callable[[], dict[str, Region]] | None = None  # of a tar, or a zip of files
    failure: Exception | None = None  # why it has more tensors than these

    def add(self, array: Array, region: Region) -> None:
        if array.size != region.size:
            raise corrupt(f"the shape of tensor {array.name[:80]} does not fit its bytes")
        if region.is_plain and array.size and not array.is_swapped:
            self.tensors.append(array.at(region.start))
        else:
            self.add_packed(array, region.chunks)

    def add_packed(
        self, array: Array, chunks: Callable[[], Iterable[bytes]], path: str = ""
    ) -> None:
        def swapped() -> Generator[bytes]:
            import numpy as np

            stream = open_stream(chunks())
            while data := stream.read(MIB):
                width = WIDTHS[array.dtype]
                yield np.frombuffer(data, f"u{width}", len(data) // width).byteswap().tobytes()

        if array.size:
            self.packed.append(Packed(array.at(0), swapped if array.is_swapped else chunks, path))


def float_type(name: object) -> tuple[str, bool] | None:
    """From a name such as `<f4` or `bfloat16`: the type, and whether it is big-endian."""
    if not (isinstance(name, str) and (found := re.fullmatch(r"([<>|=]?)(\w+)", name))):
        return None
    dtype = _NUMPY_TYPES.get(found[2], found[2])
    return (dtype, found[1] == ">") if dtype in WIDTHS else None


def joined(name: str, key: str | int) -> str:
    last = str(key)[:MAX_NAME]
    return f"{name}.{last}"[:MAX_NAME] if name else last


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


class Counted(NamedTuple):
    """All that is kept of one file's numbers. Each tensor has its sums, its CRC and its holes."""

    tensors: list[tuple[Tensor, Sums, int, list[tuple[int, int]]]]
    is_damaged: bool = False
    lacks_tensors: bool = False  # the damage hides some
