"""The Zarr arrays of a save, in folders or in OCDBT databases, as Orbax and others write them.

They are read through the save's source, so no metadata can name another file or an address.
What Orbax writes is decompressed as a stream. tensorstore decodes the rest, a whole chunk at once.
"""

import math
import posixpath
import re
import struct
from bisect import bisect_left
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import closing
from functools import partial
from itertools import product, takewhile
from typing import Any, BinaryIO, NamedTuple

from ckptflow.formats.common.damage import MAX_HEADER_BYTES, MIB, LimitError, corrupt
from ckptflow.formats.common.decoding import as_dict, parse_json
from ckptflow.formats.containers import ocdbt
from ckptflow.formats.containers.libraries import ask
from ckptflow.formats.generic import ARRAY_FILES
from ckptflow.formats.orbax import stated_chunk_shape
from ckptflow.stores.parallel import in_parallel
from ckptflow.values.inflating import gunzipped
from ckptflow.values.layout import WIDTHS, Array, Layout, UnreadError, as_sizes, float_type
from ckptflow.values.ranges import Region, open_stream, region_of

Shape = tuple[int, ...]
_CHUNK_KEY = r"c|(?:c[./])?\d{1,18}(?:[./]\d{1,18})*"
_ABSENT = (1 << 64) - 1  # in the index of a shard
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


class _ZarrArray(NamedTuple):
    array: Array
    metadata: dict[str, Any]
    chunk_shape: Shape
    stored: list[tuple[Region, Shape]]  # each chunk, and how much of it lies within the array

    @property
    def unstored_bytes(self) -> int:
        return self.array.size - self._width * sum(math.prod(used) for _, used in self.stored)

    @property
    def _width(self) -> int:
        return WIDTHS[self.array.dtype]

    def chunks(self) -> Iterator[bytes]:
        left = self.array.size
        for region, used in self.stored:
            for data in self._decoded(region, self.metadata.get("codecs"), self.chunk_shape, used):
                left -= len(data)
                yield data
        filling = self._fill_value() * (min(left, MIB) // self._width) if left else b""
        for done in range(0, left, MIB):
            yield filling[: left - done]

    def _decoded(self, region: Region, codecs: Any, shape: Shape, used: Shape) -> Iterator[bytes]:
        match codecs:
            case [{"name": "sharding_indexed", "configuration": dict(sharding)}]:
                inner = _chunk_shape(sharding.get("chunk_shape"), shape)
                for part, index in _shard(region, sharding, shape, inner):
                    if all(within := _used(index, inner, used)):
                        yield from self._decoded(part, sharding.get("codecs"), inner, within)
                return
        compression = self._compression(codecs)
        if compression == "none":
            chunks = region.chunks()
        elif compression == "zstd":
            chunks = ocdbt.unzstd(open_stream(region.chunks()), "a chunk")
        elif compression == "gzip":
            chunks = gunzipped(region).chunks()
        else:
            chunks = self._through_tensorstore(region, codecs, shape)
        yield from _cropped(chunks, self._width, shape, used)

    def _compression(self, codecs: Any) -> object:
        """Its name, if nothing else was done to little-endian values in C's order."""
        match codecs, self.metadata:
            case None, {"filters": [_, *_]}:
                raise UnreadError("its arrays have filters")
            case None, {"order": "C", "dtype": str(dtype)} if dtype[0] != ">":
                return as_dict(self.metadata.get("compressor")).get("id", "none")
            case [{"name": "bytes", **settings}, *rest], _ if len(rest) < 2:
                if as_dict(settings.get("configuration")).get("endian") != "big":
                    return as_dict(rest[0]).get("name") if rest else "none"
        return None

    def _through_tensorstore(self, region: Region, codecs: Any, shape: Shape) -> Iterator[bytes]:
        """It is told how the chunk is encoded, and nothing else that the checkpoint says."""
        zeros = ["0"] * len(shape)
        if codecs is None:
            driver, key = "zarr", ".".join(zeros) or "0"
            metadata = {name: self.metadata.get(name) for name in ("dtype", "compressor", "order")}
            metadata |= {"chunks": shape}
        else:
            driver, key = "zarr3", "/".join(["c", *zeros])
            grid = {"name": "regular", "configuration": {"chunk_shape": shape}}
            metadata = {"data_type": self.array.dtype, "codecs": codecs, "chunk_grid": grid}
        request = "zarr_chunk", driver, key, metadata | {"shape": shape}
        with closing(ask(region.file(), region.size, *request)) as answers:
            yield from answers

    def _fill_value(self) -> bytes:
        if not (value := self.metadata.get("fill_value")):
            return bytes(self._width)
        import ml_dtypes
        import numpy as np

        try:
            if str(value).startswith("0x"):
                return int(value, 16).to_bytes(self._width, "little")
            dtype = getattr(ml_dtypes, self.array.dtype, self.array.dtype)
            with np.errstate(all="ignore"):
                return np.array(float(value)).astype(dtype).tobytes()
        except (ValueError, TypeError, OverflowError):
            raise UnreadError("the fill value of an array is of an unknown kind") from None


def _array(stored: dict[str, Region], keys: list[str], prefix: str, key: str) -> _ZarrArray | None:
    """None for a group, and for an array of other than floating-point numbers."""
    if stored[key].size > _MAX_METADATA_BYTES:
        raise LimitError(key, _MAX_METADATA_BYTES)
    metadata, folder = as_dict(parse_json(stored[key].read())), key[: key.rfind("/") + 1]
    if not (dtype := float_type(metadata.get("dtype", metadata.get("data_type")))):
        return None
    name = folder.removeprefix(prefix).rstrip("/").replace("/", ".")
    array = Array(name, as_sizes(metadata.get("shape")), dtype[0])
    if not array.size:
        return None
    shape, chunks = _chunk_shape(stated_chunk_shape(metadata), array.shape), {}
    later = (keys[place] for place in range(bisect_left(keys, folder), len(keys)))
    for path in takewhile(lambda each: each.startswith(folder), later):
        if re.fullmatch(_CHUNK_KEY, chunk := path.removeprefix(folder)):
            index = tuple(map(int, re.findall(r"\d+", chunk))) if shape else ()
            if len(index) == len(shape) and all(used := _used(index, shape, array.shape)):
                chunks[index] = stored[path], used
    return _ZarrArray(array, metadata, shape, [chunks[index] for index in sorted(chunks)])


def _chunk_shape(value: object, whole: Shape) -> Shape:
    shape = as_sizes(value)
    if len(shape) != len(whole) or not all(shape) or math.prod(shape) >> 60:
        raise UnreadError("the shape of a chunk is malformed")
    return shape


def _used(index: Shape, chunk: Shape, whole: Shape) -> Shape:
    sides = zip(index, chunk, whole, strict=True)
    return tuple(max(0, min(step, size - at * step)) for at, step, size in sides)


def _shard(
    region: Region, sharding: dict[str, Any], shape: Shape, inner: Shape
) -> Iterator[tuple[Region, Shape]]:
    """The chunks within a shard, and their places."""
    grid = [-(-size // part) for size, part in zip(shape, inner, strict=True)]
    if (size := 16 * math.prod(grid)) > MAX_HEADER_BYTES:
        raise LimitError("the index of a shard", MAX_HEADER_BYTES)
    match sharding.get("index_codecs"):
        case [{"name": "bytes"} as layout, *rest] if "big" not in str(layout):
            checksums = 4 * len(rest)
        case _:
            raise UnreadError("the index of a shard is of an unknown kind")
    start = 0 if sharding.get("index_location") == "start" else region.size - size - checksums
    extents, room = struct.iter_unpack("<QQ", region.part(start, size).read()), region.size
    for index, (offset, length) in zip(product(*map(range, grid)), extents, strict=True):
        if offset != _ABSENT:
            if (room := room - length) < 0:
                raise corrupt("the chunks of a shard overlap")
            yield region.part(offset, length), index


def _cropped(chunks: Iterable[bytes], width: int, shape: Shape, used: Shape) -> Iterator[bytes]:
    """A chunk at an array's edge is padded, with anything."""
    import numpy as np

    stream, count = open_stream(chunks), math.prod(shape)
    step = MIB // width if used == shape else 1 << 15
    for first in range(0, count, step):
        last = min(first + step, count)
        if len(data := stream.read(width * (last - first))) < width * (last - first):
            raise corrupt("a chunk is too short")
        if used != shape:
            places = zip(np.unravel_index(np.arange(first, last), shape), used, strict=True)
            inside = np.all([place < size for place, size in places], axis=0)
            data = np.frombuffer(data, f"u{width}")[inside].tobytes()
        yield data
    if stream.read(1):
        raise corrupt("a chunk is too long")
