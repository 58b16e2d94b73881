"""Cutting files into pieces, and compressing a piece."""

import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ckptflow.transfer import packing
from ckptflow.transfer.cutting import LARGEST, covers, cut
from ckptflow.transfer.packing import STRETCH, UnpackError, best_planes, pack, unpack, zstd
from tests.tuning import floats


@pytest.mark.parametrize("planes", [1, 4])
@pytest.mark.parametrize(
    "size", [1, 3, 4, 5, 7, 8, 11, STRETCH - 1, STRETCH, STRETCH + 2, 2 * STRETCH + 7]
)
def test_any_bytes_come_back(size, planes):
    data = random.Random(size).randbytes(size)
    assert unpack(pack(data, planes), planes, size) == data


def test_floats_and_text_each_get_the_planes_that_suit_them():
    weights, counting = floats(0, 1 << 17), np.arange(1 << 17, dtype="<i4").tobytes()
    text = b"".join(b'{"token %d": %d},\n' % (n * 7919, n) for n in range(9000))
    assert [best_planes(each) for each in (weights, counting, text, floats(0, 99) * 999)] == [
        4,
        4,
        1,
        1,
    ]
    assert len(pack(weights, 4)) < 0.85 * len(weights) < len(pack(weights, 1))


def test_each_plane_of_each_stretch_is_one_frame():
    data = floats(0, STRETCH // 2 + 5000) + b"end"
    rest, frames = pack(data, 4), []
    while rest:
        frames.append(zstd.decompress(rest[: (size := zstd.get_frame_size(rest))]))
        rest = rest[size:]

    stretches = [data[:-3][start : start + STRETCH] for start in range(0, len(data), STRETCH)]
    *planes, last = (stretch[plane::4] for stretch in stretches for plane in range(4))
    assert frames == [*planes, last + b"end"]


@pytest.mark.parametrize("wrong", range(4))
@pytest.mark.parametrize("at", [0, -1])
def test_a_frame_of_other_bytes_is_noticed_before_it_is_stored(monkeypatch, wrong, at):
    frames = packing._frames

    def with_a_flipped_bit(*arguments):
        for number, frame in enumerate(frames(*arguments)):
            plane = bytearray(zstd.decompress(frame))
            plane[at] ^= number == wrong
            yield zstd.compress(plane)

    monkeypatch.setattr(packing, "_frames", with_a_flipped_bit)
    with pytest.raises(UnpackError):
        pack(floats(0) + b"end", 4)


def test_other_bytes_than_were_packed_are_refused():
    packed = pack(bytes(5000), 4)
    for wrong in (b"", packed[:-1], packed + packed, pack(bytes(1 << 20), 4), b"x" * 40):
        with pytest.raises(UnpackError):
            unpack(wrong, 4, 5000)


@settings(max_examples=100, deadline=None)
@given(st.lists(st.sampled_from([1, 70, 60_000, 65_536, 3 << 20, 20 << 20]), min_size=1))
def test_pieces_cover_a_file_and_end_in_the_next_block_at_the_latest(sizes):
    edges, block = np.cumsum(sizes).tolist(), 16 << 20
    cuts = cut(edges[-1], [*edges, -5, edges[-1] + 9], block)

    assert covers(edges[-1], [extent for extents in cuts for extent in extents])
    for extents in cuts:
        assert sum(size for _, size in extents) <= LARGEST
        assert sum(extents[-1]) <= (extents[0][0] // block + 2) * block


def test_a_tensor_is_cut_alike_wherever_it_lies():
    def sizes(start):
        cuts = cut(start + (20 << 20), [start], 16 << 20)
        return [size for ((at, size),) in cuts if at >= start]

    assert sizes(100) == sizes(15 << 20)
