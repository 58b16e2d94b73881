"""Where a file is cut into pieces. A tensor is cut alike wherever in a file it lies."""

from collections.abc import Iterable, Iterator
from itertools import pairwise

from ckptflow.transfer.objects import Extents

SMALLEST = 64 << 10  # less is not worth a request of its own
LARGEST = 4 << 20  # each job holds a few in memory


def cut(size: int, boundaries: Iterable[int], block_size: int) -> list[Extents]:
    """By their starts. Scraps that start in one block are gathered into one piece."""
    edges = sorted({0, size, *(edge for edge in boundaries if 0 < edge < size)})
    cuts: list[Extents] = []
    scraps = []
    for start, end in pairwise(edges):
        if end - start < SMALLEST:
            scraps.append((start, end))
        else:
            count = -(-(end - start) // LARGEST)
            step = -(-(end - start) // (count * SMALLEST)) * SMALLEST
            cuts += [((at, min(step, end - at)),) for at in range(start, end, step)]
    return sorted([*cuts, *_gathered(scraps, block_size)])


def _gathered(scraps: list[tuple[int, int]], block_size: int) -> Iterator[Extents]:
    extents: list[tuple[int, int]] = []
    total = 0
    for start, end in scraps:
        is_next_block = extents and start // block_size > extents[0][0] // block_size
        if is_next_block or total + end - start > LARGEST:
            yield tuple(extents)
            extents, total = [], 0
        total += end - start
        if extents and sum(extents[-1]) == start:
            start = extents.pop()[0]
        extents.append((start, end - start))
    if extents:
        yield tuple(extents)


def covers(size: int, extents: Iterable[tuple[int, int]]) -> bool:
    """Whether they have each byte of a file once."""
    reached = 0
    for start, length in sorted(extents):
        if start != reached or length <= 0:
            return False
        reached += length
    return reached == size
