"""Copies bytes while other threads run, which `bytes.join` and slices do not allow."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ckptflow.transfer.objects import Buffer

Array = NDArray[np.uint8]

# Once glibc has seen a block this large freed, it reuses the memory of smaller ones. Until then
# it gets fresh pages from the kernel for every piece, which costs as much as compressing it.
np.empty(12 << 20, np.uint8)


def as_array(data: Buffer) -> Array:
    return np.frombuffer(data, np.uint8)


def joined(parts: Sequence[Buffer]) -> memoryview:
    if len(parts) == 1:
        return memoryview(parts[0])
    return np.concatenate([as_array(part) for part in parts]).data


def copy(source: Buffer, target: memoryview) -> None:
    """To the start of the target."""
    as_array(target)[: len(source)] = as_array(source)


def new_buffer(size: int) -> memoryview:
    """Not cleared, as a `bytearray` would be."""
    return np.empty(size, np.uint8).data
