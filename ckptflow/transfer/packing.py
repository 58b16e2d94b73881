"""How a piece of a file is compressed.

Each MiB is split into planes: with four, the first plane has bytes 0, 4, 8 and so on. The
exponents of floats then lie together, and compress well. Each plane is one zstd frame. Bytes
beyond a multiple of four follow the last plane, in its frame.

No pass over the bytes holds the interpreter lock; see `buffers`.
"""

import sys
from collections.abc import Iterator
from itertools import pairwise

import numpy as np
import pyarrow as pa

from ckptflow.transfer.buffers import Array, as_array
from ckptflow.transfer.objects import Buffer

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

STRETCH = 1 << 20
_SAMPLE = 16 << 10
_PLANE_BINS = np.arange(4) * 256
_Option = zstd.CompressionParameter
# Planes hold few repeats, so the search for them is cut short and Huffman coding does the work.
_FOR_PLANES: dict[int, int] = {
    _Option.compression_level: 1,
    _Option.min_match: 7,
    _Option.hash_log: 6,
}
_FOR_TEXT: dict[int, int] = {_Option.compression_level: 3}
# Python's module copies each result under the lock, and is only used for the options above. This
# one unpacks all frames in one call. At its lowest level it frames noise as fast as a copy.
_CODEC = pa.Codec("zstd", pa.Codec.minimum_compression_level("zstd"))


class UnpackError(Exception):
    pass


def best_planes(data: Buffer) -> int:
    """Four for numbers, and one for text."""
    sample = as_array(data)[len(data) // 8 * 4 :][:_SAMPLE]
    as_text = len(zstd.compress(sample.data, options=_FOR_TEXT))
    if as_text > 0.7 * len(sample):  # it has few repeats for planes to tear apart
        return 4
    return 4 if sum(map(len, _frames(_split(sample, 4), 4, [False] * 4))) <= as_text else 1


def pack(data: Buffer, planes: int) -> bytes:
    """Each frame is tried at once, since no checksum of the store's could show it to be wrong."""
    plain = as_array(data)
    split = _split(plain, planes)
    packed = b"".join(_frames(split, planes, _noisy(plain) if planes > 1 else [False]))
    if not _are_equal(_decoded(packed, len(split)), split):
        raise UnpackError
    return packed


def unpack(packed: Buffer, planes: int, size: int) -> memoryview:
    """Whatever the bytes are, it takes no more memory than twice `size`."""
    data = _decoded(packed, size)
    for start, stop, count in _stretches(size) if planes > 1 else ():
        # Widening and shifting is vectorised, and writing every fourth byte is not.
        rows = data[start:stop].reshape(-1, 4, count)
        halves = rows[:, 1::2].astype("<u2")
        halves <<= 8
        halves |= rows[:, ::2]
        words = data[start:stop].view("<u4").reshape(-1, count)
        words[:] = halves[:, 1]
        words <<= 16
        words |= halves[:, 0]
    return data.data


def _stretches(size: int) -> Iterator[tuple[int, int, int]]:
    """The whole ones together and then the rest, each with the length of its planes."""
    for start, stop in pairwise((0, size // STRETCH * STRETCH, size // 4 * 4)):
        if start < stop:
            yield start, stop, min(STRETCH, stop - start) // 4


def _split(data: Array, planes: int) -> Array:
    """The bytes in the order of the frames."""
    if planes == 1:
        return data
    split, end = np.empty_like(data), len(data) // 4 * 4
    for start, stop, count in _stretches(len(data)):
        # Narrowing whole words is vectorised, and picking every fourth byte is not. Each plane's
        # words start a byte later, so the last one would reach beyond the stretch.
        rows = split[start:stop].reshape(-1, 4, count)
        rows[..., :-1] = np.ndarray((len(rows), 4, count - 1), "<u4", data, start, (STRETCH, 1, 4))
        rows[..., -1] = data[start:stop].reshape(len(rows), -1)[:, -4:]
    split[end:] = data[end:]
    return split


def _noisy(data: Array) -> list[bool]:
    """For each plane. The low bytes of floats are noise, and not worth a try at compressing."""
    words = data[: len(data) // 4 * 4].reshape(-1, 4)
    sample = words[:: len(words) // 2048 | 1]  # odd, or it might see one column of a matrix
    if len(sample) <= 1000:
        return [False] * 4
    counts = np.bincount((sample + _PLANE_BINS).ravel(), minlength=1024).reshape(4, 256)
    return [most < len(sample) / 256 * 3 for most in counts.max(axis=1).tolist()]


def _frames(split: Array, planes: int, noisy: list[bool]) -> Iterator[bytes]:
    compressor = zstd.ZstdCompressor(options=_FOR_PLANES if planes > 1 else _FOR_TEXT)
    view = split.data
    for start in range(0, len(view), STRETCH):
        size = min(STRETCH, len(view) - start)
        edges = [*(start + size // planes * number for number in range(planes)), start + size]
        for (first, end), is_noise in zip(pairwise(edges), noisy, strict=True):
            if is_noise:
                yield _CODEC.compress(view[first:end], asbytes=True)
            else:
                yield compressor.compress(view[first:end], compressor.FLUSH_FRAME)


def _decoded(packed: Buffer, size: int) -> Array:
    """Exactly `size` bytes, which may be written to."""
    try:
        return as_array(_CODEC.decompress(packed, size))
    except OSError:
        raise UnpackError from None


def _are_equal(first: Array, second: Array) -> bool:
    whole = len(first) // 8 * 8  # eight at a time
    words = first[:whole].view(np.uint64) == second[:whole].view(np.uint64)
    return bool(words.all()) and first[whole:].data == second[whole:].data
