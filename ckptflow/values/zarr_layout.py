"""The Zarr arrays of a save, in folders or in OCDBT databases, as Orbax and others write them.

They are read through the save's source, so no metadata can name another file or an address.
"""

import posixpath
import re
from bisect import bisect_left
from collections.abc import Callable, Collection
from functools import partial
from itertools import takewhile
from typing import BinaryIO

from ckptflow.formats.common.damage import MIB, LimitError, corrupt
from ckptflow.formats.common.decoding import as_dict, parse_json
from ckptflow.formats.containers import ocdbt
from ckptflow.formats.generic import ARRAY_FILES
from ckptflow.stores.parallel import in_parallel
from ckptflow.values.layout import Layout, UnreadError
from ckptflow.values.ranges import Region, region_of
from ckptflow.values.zarr_arrays import ZarrArray, parse_array

_MAX_METADATA_BYTES = MIB
# Chunks that hold only the fill value need not be stored, so an array may claim any size.
_UNSTORED_BYTES, _UNSTORED_TIMES = 1024 * MIB, 64


def describes_arrays(path: str) -> bool:
    """The databases of Orbax's processes are parts of the one above them."""
    folder, name = posixpath.split(path)
    return name in ARRAY_FILES or (name == ocdbt.MANIFEST and "/ocdbt." not in f"/{folder}")


def is_part_of_arrays(name: str) -> bool:
    return name in (*ARRAY_FILES, ocdbt.MANIFEST) or bool(
        re.fullmatch(r"c|[\d.]+|[\da-f]{32}", name)
    )


def zarr_layout(paths: Collection[str], region: Callable[[str], Region], prefix: str) -> Layout:
    """`prefix` is no part of the arrays' names."""
    stored = {path: region(path) for path in paths}
    size = sum(each.size for each in stored.values())
    for path in filter(describes_arrays, paths):
        if path.endswith(ocdbt.MANIFEST):
            stored |= _database(path.removesuffix(ocdbt.MANIFEST), region, size)
    keys = sorted(stored)
    described = [key for key in keys if posixpath.basename(key) in ARRAY_FILES]
    arrays = in_parallel(partial(_array, stored, keys, prefix), described)
    layout, room = Layout(), _UNSTORED_BYTES + _UNSTORED_TIMES * size
    for key, array in zip(described, arrays, strict=True):
        if array and (room := room - array.unstored_bytes) >= 0:
            layout.add_packed(array.array, array.chunks, posixpath.dirname(key))
    if room < 0:
        layout.failure = UnreadError("most of its chunks are not stored")
    return layout


def _database(folder: str, region: Callable[[str], Region], size: int) -> dict[str, Region]:
    def open_file(path: str) -> tuple[BinaryIO, int]:
        return region(path).file(), region(path).size

    values = {}
    for key, value in ocdbt.items(open_file, folder):
        if isinstance(value, bytes):
            values[folder + key] = region_of(value)
            continue
        path, offset, length = value
        values[folder + key] = region(path).part(offset, length)
        if (size := size - length) < 0:
            raise corrupt("the values of its OCDBT tree overlap")
    return values


def _array(stored: dict[str, Region], keys: list[str], prefix: str, key: str) -> ZarrArray | None:
    if stored[key].size > _MAX_METADATA_BYTES:
        raise LimitError(key, _MAX_METADATA_BYTES)
    folder = key[: key.rfind("/") + 1]
    later = (keys[index] for index in range(bisect_left(keys, folder), len(keys)))
    inside = takewhile(lambda each: each.startswith(folder), later)
    name = folder.removeprefix(prefix).rstrip("/").replace("/", ".")
    files = ((each.removeprefix(folder), stored[each]) for each in inside)
    return parse_array(name, as_dict(parse_json(stored[key].read())), files)
