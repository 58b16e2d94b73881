"""Arrow arrays from lists. `pa.array` imports pandas, which takes longer than a small restore."""

import sys
from array import array
from contextlib import suppress
from itertools import accumulate
from typing import Any

import numpy as np
import pyarrow as pa

from ckptflow.formats.common.decoding import escape_non_utf8

_TYPE_CODES = {pa.int64(): "q", pa.uint64(): "Q", pa.float64(): "d", pa.timestamp("us", "UTC"): "q"}


def array_of(values: list[Any], type: pa.DataType) -> pa.Array:
    """For the catalog's column types. None is null, NaN is not, and times are microseconds."""
    if type == pa.string() and not "".join(filter(None, values)).isascii():
        values = [text and escape_non_utf8(text) for text in values]
    if "pandas" not in sys.modules:
        with suppress(TypeError):  # pyarrow converts more, such as 5.0 to a whole number
            return _from_buffers(values, type)
    return pa.array(values, type)


def _from_buffers(values: list[Any], type: pa.DataType) -> pa.Array:
    length, nulls, valid = len(values), values.count(None), None
    is_text = type == pa.string()
    if nulls == length:
        return pa.nulls(length, type)
    if nulls:
        valid = _bits([value is not None for value in values])
        filler = "" if is_text else 0
        values = [filler if value is None else value for value in values]
    if is_text:
        data = _offsets_and_bytes(values)
    else:
        data = [_bits(values) if type == pa.bool_() else array(_TYPE_CODES[type], values)]
    buffers = [None if each is None else pa.py_buffer(each) for each in (valid, *data)]
    return pa.Array.from_buffers(type, length, buffers, nulls)


def _bits(flags: list[bool]) -> Any:
    return np.packbits(np.frombuffer(bytes(flags), np.uint8), bitorder="little")


def _offsets_and_bytes(texts: list[str]) -> list[Any]:
    joined = "".join(texts)
    sizes = map(len, texts if joined.isascii() else map(str.encode, texts))
    return [array("i", accumulate(sizes, initial=0)), joined.encode()]
