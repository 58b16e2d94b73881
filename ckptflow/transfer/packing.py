"""How a piece of a file is compressed.

Each MiB is split into planes: with four, the first plane has bytes 0, 4, 8 and so on. The
exponents of floats then lie together, and compress well. Each plane is one zstd frame. Bytes
beyond a multiple of four follow the last plane, in its frame.
"""

import sys
from collections.abc import Iterator

import numpy as np

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

STRETCH = 1 << 20
_SAMPLE = 16 << 10
_Option = zstd.CompressionParameter
# Planes hold few repeats, so the search for them is cut short and Huffman coding does the work.
_FOR_PLANES = {_Option.compression_level: 1, _Option.min_match: 7, _Option.hash_log: 6}
_FOR_TEXT = {_Option.compression_level: 3}

Buffer = bytes | bytearray | memoryview


class UnpackError(Exception):
    pass


def best_planes(data: Buffer) -> int:
    """Four for numbers, and one for text."""
    sample = memoryview(data)[len(data) // 8 * 4 :][:_SAMPLE]
    return min((4, 1), key=lambda planes: len(pack(sample, planes)))


def pack(data: Buffer, planes: int) -> bytes:
    compressor = zstd.ZstdCompressor(options=_FOR_PLANES if planes > 1 else _FOR_TEXT)  # type: ignore[arg-type]
    view = memoryview(data)
    return b"".join(
        compressor.compress(plane, compressor.FLUSH_FRAME)
        for start in range(0, len(view), STRETCH)
        for plane in _split(view[start : start + STRETCH], planes)
    )


def _split(stretch: memoryview, planes: int) -> Iterator[Buffer]:
    if planes == 1:
        yield stretch
        return
    words = np.frombuffer(stretch, "<u4", len(stretch) // 4)
    for shift in (0, 8, 16):
        yield (words >> shift).astype(np.uint8).data
    yield (words >> 24).astype(np.uint8).tobytes() + stretch[words.nbytes :]


def unpack(packed: Buffer, planes: int, size: int) -> Iterator[bytes]:
    """A stretch at a time. Whatever the bytes are, it yields no more than `size` in all."""
    rest = memoryview(packed)

    def take(length: int) -> bytes:
        nonlocal rest
        try:
            end = zstd.get_frame_size(rest)
            plane = zstd.ZstdDecompressor().decompress(rest[:end], length + 1)
        except zstd.ZstdError:
            raise UnpackError from None
        if len(plane) != length:
            raise UnpackError
        rest = rest[end:]
        return plane

    for start in range(0, size, STRETCH):
        count, beyond = divmod(min(STRETCH, size - start), planes)
        parts = [*(take(count) for _ in range(planes - 1)), take(count + beyond)]
        yield parts[0] if planes == 1 else _joined(parts, count) + parts[-1][count:]
    if rest:
        raise UnpackError


def _joined(planes: list[bytes], count: int) -> bytes:
    words = np.frombuffer(planes[3], np.uint8, count).astype("<u4")
    for plane in planes[2::-1]:
        words <<= 8
        words |= np.frombuffer(plane, np.uint8, count)
    return words.tobytes()
