"""The arrays of NumPy and of JAX in the outline of a pickle."""

import codecs
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from ckptflow.formats.common.damage import corrupt
from ckptflow.formats.containers.pickles import Blob, Call
from ckptflow.values.layout import Array, Layout, UnreadError, as_sizes, float_type
from ckptflow.values.ranges import Region, region_of


class Parts(NamedTuple):
    shape: object
    dtype: tuple[str, bool]
    data: object


def array_parts(value: object) -> Parts | None:
    """None unless it is an array of floating-point numbers."""
    if not (isinstance(value, Call) and value.function.startswith(("numpy.", "jax."))):
        return None
    match value.function.rpartition(".")[2], value.arguments, value.state:
        case (
            ("_reconstruct", _, (_, shape, dtype, _, data))
            | ("_frombuffer", (data, dtype, shape, *_), _)
            | ("_reconstruct_array", (_, _, (_, shape, dtype, _, data), *_), _)
            | ("reconstruct_device_array", (_, _, (_, shape, dtype, _, data), *_), _)
        ):
            return Parts(shape, found, data) if (found := _type_of(dtype)) else None
    return None


def _type_of(dtype: object) -> tuple[str, bool] | None:
    match dtype:
        # A type of ml_dtypes is given as its class. One with named fields is no number.
        case Call(
            arguments=(str(name) | Call(function=name), *_), state=(_, str(order), _, None, *_)
        ):
            return float_type(order + name.rpartition(".")[2])
    return None


def add_array(layout: Layout, pickle: Region, name: str, parts: Parts, seen: set[int]) -> None:
    array, data = Array(name, as_sizes(parts.shape), *parts.dtype), parts.data
    if isinstance(data, Call) and data.function == "_codecs.encode" and data.arguments:
        data = data.arguments[0]
    if not array.size or id(data) in seen:
        return
    seen.add(id(data))
    match data:
        case Blob(start, size, None | "latin-1"):
            layout.add(array, pickle.part(start, size))
        case Blob(start, size, str(encoding)):
            layout.add_packed(array, partial(_spelt_as_text, pickle.part(start, size), encoding))
        case bytes():
            layout.add(array, region_of(data))
        case str():
            layout.add(array, region_of(data.encode("latin-1", "replace")))
        case _:
            raise UnreadError(f"the values of {name[:80]} are not in the pickle")


def _spelt_as_text(region: Region, encoding: str) -> Iterator[bytes]:
    try:
        for text in codecs.iterdecode(region.chunks(), encoding):
            yield text.encode("latin-1")
    except (UnicodeError, DeprecationWarning):
        raise corrupt("the bytes of an array are malformed") from None
