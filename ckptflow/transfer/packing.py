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
_ZSTD_BLOCK = 128 << 10
_Option = zstd.CompressionParameter
# Planes hold few repeats, so the search for them is cut short and Huffman coding does the work.
_FOR_PLANES = {_Option.compression_level: 1, _Option.min_match: 7, _Option.hash_log: 6}
_FOR_TEXT = {_Option.compression_level: 3}

Buffer = bytes | bytearray | memoryview

# Once glibc has seen a block this large freed, it reuses the memory of smaller ones. Until then
# it gets fresh pages from the kernel for every piece, which costs as much as compressing it.
np.empty(12 << 20, np.uint8)


class UnpackError(Exception):
    pass


def best_planes(data: Buffer) -> int:
    """Four for numbers, and one for text."""
    sample = memoryview(data)[len(data) // 8 * 4 :][:_SAMPLE]
    return min((4, 1), key=lambda planes: len(pack(sample, planes)))


def pack(data: Buffer, planes: int) -> bytes:
    """Each frame is tried at once, since no checksum of the store's could show it to be wrong."""
    compressor = zstd.ZstdCompressor(options=_FOR_PLANES if planes > 1 else _FOR_TEXT)  # type: ignore[arg-type]
    view, frames = memoryview(data), list[Buffer]()
    for start in range(0, len(view), STRETCH):
        for plane in _split(view[start : start + STRETCH], planes):
            if planes > 1 and _is_noise(plane):
                frames += _plain_frame(plane)
                continue
            frames.append(compressor.compress(plane, compressor.FLUSH_FRAME))
            if not _unpacked(frames[-1], len(plane)).startswith(plane):
                raise UnpackError
    return b"".join(frames)


def _is_noise(plane: Buffer) -> bool:
    """The low bytes of floats are. Not trying to compress them saves a third of the time."""
    sample = np.frombuffer(plane, np.uint8)[::61]
    return len(sample) > 1000 and bool(np.bincount(sample).max() < len(sample) / 256 * 3)


def _plain_frame(plane: Buffer) -> Iterator[Buffer]:
    """Of raw blocks, as RFC 8878 lays them out."""
    yield b"\x28\xb5\x2f\xfd\xa0" + len(plane).to_bytes(4, "little")
    for start in range(0, len(plane), _ZSTD_BLOCK):
        block = memoryview(plane)[start : start + _ZSTD_BLOCK]
        yield (len(block) << 3 | (start + _ZSTD_BLOCK >= len(plane))).to_bytes(3, "little")
        yield block


def _split(stretch: memoryview, planes: int) -> Iterator[Buffer]:
    if planes == 1:
        yield stretch
        return
    count = len(stretch) // 4
    for plane in range(4):
        # Narrowing whole words is vectorised, and picking every fourth byte is not. The last
        # word would reach beyond the stretch.
        words = np.frombuffer(stretch[plane:], "<u4", max(0, count - 1))
        last = stretch[4 * count - 4 + plane :][:1] if count else b""
        yield b"".join(
            [words.astype(np.uint8).data, last, stretch[4 * count :] if plane == 3 else b""]
        )


def _unpacked(frame: Buffer, length: int) -> bytes:
    try:
        plane = zstd.ZstdDecompressor().decompress(frame, length + 1)
    except zstd.ZstdError:
        raise UnpackError from None
    if len(plane) != length:
        raise UnpackError
    return plane


def unpack(packed: Buffer, planes: int, size: int) -> memoryview:
    """Whatever the bytes are, it takes no more memory than `size`."""
    rest, data = memoryview(packed), np.empty(size, np.uint8)
    for start in range(0, size, STRETCH):
        stretch = data[start : start + STRETCH]
        count, beyond = divmod(len(stretch), planes)
        for number in range(planes):
            try:
                end = zstd.get_frame_size(rest)
            except zstd.ZstdError:
                raise UnpackError from None
            length = count + (beyond if number == planes - 1 else 0)
            plane, rest = np.frombuffer(_unpacked(rest[:end], length), np.uint8), rest[end:]
            stretch[number : count * planes : planes] = plane[:count]
        stretch[count * planes :] = plane[count:]
    if rest:
        raise UnpackError
    return data.data
