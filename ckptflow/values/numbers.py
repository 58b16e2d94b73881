"""Arithmetic on raw bytes. The only module here that needs NumPy, so it is imported late.

Every pass is one NumPy call over a chunk that is still in the cache, and releases the GIL.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ckptflow.values.layout import WIDTHS, Span
from ckptflow.values.sums import PAGE, Sums

# Short enough for float32 sums to be accurate, and for BLAS to start no threads. And NumPy holds
# the interpreter lock for 500 rows or fewer, however long they are.
_ROW = 256
_largest = np.maximum.reduce


class _Type(NamedTuple):
    mantissa: int  # bits
    bias: int
    largest: int  # the bits of the largest finite number
    has_infinity: bool = True  # it follows `largest`; all beyond is NaN
    nan_is_minus_zero: bool = False


_TYPES = {
    "float64": _Type(52, 1023, 0x7FEF_FFFF_FFFF_FFFF),
    "float32": _Type(23, 127, 0x7F7F_FFFF),
    "bfloat16": _Type(7, 127, 0x7F7F),
    "float16": _Type(10, 15, 0x7BFF),
    "float8_e5m2": _Type(2, 15, 0x7B),
    "float8_e4m3fn": _Type(3, 7, 0x7E, has_infinity=False),
    "float8_e5m2fnuz": _Type(2, 16, 0x7F, has_infinity=False, nan_is_minus_zero=True),
    "float8_e4m3fnuz": _Type(3, 8, 0x7F, has_infinity=False, nan_is_minus_zero=True),
    "float8_e4m3b11fnuz": _Type(3, 11, 0x7F, has_infinity=False, nan_is_minus_zero=True),
    "float8_e4m3": _Type(3, 7, 0x77),
    "float8_e3m4": _Type(4, 3, 0x6F),
}


def measure(data: memoryview, span: Span, first: int) -> Sums:
    """Of whole elements, the first of which is number `first` of the span."""
    width = WIDTHS[span.dtype]
    bits = np.frombuffer(data, f"<u{width}")
    if span.gaps:
        bits = bits[_covered(span, first, len(bits))]
    elif not bits.flags.aligned:
        bits = bits.copy()
    if not len(bits):
        return Sums()
    if span.dtype == "float8_e8m0fnu":
        return _measure_scales(bits)
    kind, sign = _TYPES[span.dtype], 1 << (8 * width - 1)
    peak, nan, inf, plus_inf = _peak(bits, sign), 0, 0, False
    if peak > kind.largest or (kind.nan_is_minus_zero and bits.view("i1").min() == -sign):
        magnitudes = bits & (sign - 1)
        flawed = bits == sign if kind.nan_is_minus_zero else magnitudes > kind.largest
        inf = int(np.count_nonzero(magnitudes == kind.largest + 1)) if kind.has_infinity else 0
        nan = int(np.count_nonzero(flawed)) - inf
        plus_inf = inf > 0 and bool((bits == kind.largest + 1).any())
        bits = bits[~flawed]
        peak = _peak(bits, sign) if len(bits) else 0
    largest, squares = _value(peak, kind), 0.0
    with np.errstate(all="ignore"):
        if 1e-15 < largest < 1e15:
            squares = _squares(bits, kind)
        elif largest:  # their squares are out of float32's range
            squares = _dot(_floats(bits, kind).astype(np.float64))
    return Sums(nan, inf, squares, bool(peak or nan or inf), plus_inf, largest)


def _peak(bits: NDArray[Any], sign: int) -> int:
    """The bits of the largest magnitude. A second moment has no sign, which spares a pass."""
    top = int(_largest(bits))
    return top if top < sign else max(top - sign, int(_largest(bits.view(f"<i{bits.itemsize}"))))


def _value(magnitude: int, kind: _Type) -> float:
    exponent, fraction = divmod(magnitude, 1 << kind.mantissa)
    whole = fraction + (1 << kind.mantissa if exponent else 0)
    return math.ldexp(whole, max(exponent, 1) - kind.bias - kind.mantissa)


def _measure_scales(bits: NDArray[Any]) -> Sums:
    """Powers of two, without a sign, a zero or an infinity."""
    counts = np.bincount(bits, minlength=256)
    squares = float((counts[:255] * 4.0 ** np.arange(-127, 128)).sum())
    peak = max(2.0 ** (np.flatnonzero(counts[:255]) - 127), default=0.0)
    return Sums(nan=int(counts[255]), squares=squares, nonzero=True, peak=float(peak))


def _covered(span: Span, first: int, count: int) -> NDArray[np.bool_]:
    rest = np.arange(first, first + count)
    covered = np.ones(count, np.bool_)
    for stride, size in span.gaps:
        index, rest = np.divmod(rest, stride)
        covered &= index < size
    covered &= rest == 0
    return covered


def _squares(bits: NDArray[Any], kind: _Type) -> float:
    if bits.itemsize == 2 and kind.bias == 127 and len(bits) % 2 == 0 and bits.ctypes.data % 4 == 0:
        # A bfloat16 is the upper half of a float32. Taking them in pairs spares a widening cast.
        pairs = bits.view("<u4")
        halves = pairs << 16
        low = _dot(halves.view(np.float32))
        return low + _dot(np.bitwise_and(pairs, 0xFFFF_0000, out=halves).view(np.float32))
    return _dot(_floats(bits, kind))


def _floats(bits: NDArray[Any], kind: _Type) -> NDArray[Any]:
    """Signs may be lost. Shifting and scaling is several times faster than NumPy's own float16."""
    if bits.itemsize >= 4:
        return bits.view(f"<f{bits.itemsize}")
    magnitudes = bits & ((1 << (8 * bits.itemsize - 1)) - 1)
    floats: NDArray[Any] = np.left_shift(magnitudes, 23 - kind.mantissa, dtype="u4").view("f4")
    if kind.bias != 127:
        floats *= 2.0 ** (127 - kind.bias)
    return floats


def _dot(floats: NDArray[Any]) -> float:
    whole = len(floats) - len(floats) % _ROW
    rows, rest = floats[:whole].reshape(-1, _ROW), floats[whole:]
    total = float((rows[:, None] @ rows[:, :, None]).sum(dtype=np.float64)) if whole else 0.0
    return total + (float(np.dot(rest, rest)) if len(rest) else 0.0)


def zero_runs(chunk: bytes) -> list[list[int]]:
    """The start and end of each run of whole pages that hold only zeros."""
    pages = np.frombuffer(chunk, np.uint64, len(chunk) // PAGE * PAGE // 8).reshape(-1, PAGE // 8)
    if pages[:, 0].all():
        return []
    edges = np.flatnonzero(np.diff(pages.max(axis=1) == 0, prepend=False, append=False))
    runs: list[list[int]] = (edges * PAGE).reshape(-1, 2).tolist()
    return runs
