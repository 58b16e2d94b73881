"""Each tensor's figures in a save, and how two saves differ in them."""

import base64
import binascii
import math
import re
import zlib
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from msgspec import DecodeError, msgpack

Kind = Literal["parameter", "optimizer", "other"]

_LARGEST = 16 << 20  # bytes, unpacked
_NUMBERED_LAYER = re.compile(r".*?(?:^|[./_])\d+(?=[./])")


class Figures(NamedTuple):
    """Of one tensor, or of a group of them. The norm and `max_abs` are of the finite values."""

    tensor: str
    layer: str
    kind: Kind
    elements: int
    norm: float
    max_abs: float
    nonfinite: int
    fingerprint: int  # 32 bits of its bytes


def layer_of(name: str) -> str:
    """`model.layers.3` for all that is in it. Without a number, the module."""
    if numbered := _NUMBERED_LAYER.match(name):
        return numbered[0]
    return re.sub(r"[./][^./]*$", "", name) or name


def packed(rows: Sequence[Figures]) -> str:
    """By column, so that the names take next to no room."""
    columns = [list(column) for column in zip(*rows, strict=True)]
    return base64.b64encode(zlib.compress(msgpack.encode(columns), 1)).decode() if rows else ""


_Columns = tuple[
    list[str], list[str], list[Kind], list[int], list[float], list[float], list[int], list[int]
]


def unpacked(text: str) -> list[Figures]:
    """None of them if it is damaged: nothing is chosen or deleted by these."""
    try:
        data = zlib.decompressobj().decompress(base64.b64decode(text), _LARGEST)
        rows = list(map(Figures._make, zip(*msgpack.decode(data, type=_Columns), strict=True)))
    except (binascii.Error, zlib.error, DecodeError, ValueError):
        return []
    return [row for row in rows if 0 <= row.elements | row.nonfinite | row.fingerprint < 1 << 63]


class Change(NamedTuple):
    """One of the two is None if only the other save has the tensor."""

    before: Figures | None
    after: Figures | None

    @property
    def figures(self) -> Figures:
        found = self.after or self.before
        assert found
        return found

    @property
    def of_norm(self) -> float:
        return (self.after.norm if self.after else 0) - (self.before.norm if self.before else 0)

    @property
    def of_nonfinite(self) -> int:
        return (self.after.nonfinite if self.after else 0) - (
            self.before.nonfinite if self.before else 0
        )

    @property
    def size(self) -> float:
        """The true norm of a tensor with a NaN is beyond any number."""
        return math.inf if self.of_nonfinite else abs(self.of_norm)


def changes(before: Iterable[Figures], after: Iterable[Figures]) -> list[Change]:
    """The largest change of norm first, and last the tensors that only one save has."""
    old, new = ({row.tensor: row for row in rows} for rows in (before, after))
    pairs = (Change(old.get(name), new.get(name)) for name in new | old)
    differing = [each for each in pairs if not _is_same(*each)]
    return sorted(differing, key=lambda each: (None in each, -each.size))


def _is_same(a: Figures | None, b: Figures | None) -> bool:
    if a is None or b is None or (a.elements, a.fingerprint) != (b.elements, b.fingerprint):
        return False
    # The last digit of a norm depends on the order in which its parts were added up.
    return math.isclose(a.norm, b.norm, rel_tol=1e-5)
