"""How a file is cut into blocks, and whether one has the blocks of a manifest."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

from blake3 import blake3

from ckptflow.errors import CkptflowError
from ckptflow.sources.base import FileSource
from ckptflow.stores import stopping
from ckptflow.transfer.cores import default_jobs
from ckptflow.transfer.objects import Content
from ckptflow.transfer.pacing import CHUNK_SIZE
from ckptflow.transfer.pool import Job, run_jobs

BLOCK_SIZE = 16 << 20
MAX_BLOCKS = 10_000  # a block is also an S3 part


class Span(NamedTuple):
    number: int
    start: int
    size: int


class MismatchError(CkptflowError):
    """Ends a comparison at the first block that differs."""


def block_size_for(size: int) -> int:
    block_size = BLOCK_SIZE
    while block_size * MAX_BLOCKS < size:
        block_size *= 2
    return block_size


def spans(size: int, block_size: int) -> list[Span]:
    starts = range(0, max(size, 1), block_size)
    return [Span(n, start, min(block_size, size - start)) for n, start in enumerate(starts)]


def holds_block(
    read_range: Callable[[int, int, int], Iterable[bytes]], content: Content, span: Span
) -> bool:
    return _digest_of(read_range, span) == content.blocks[span.number]


def _digest_of(read_range: Callable[[int, int, int], Iterable[bytes]], span: Span) -> str:
    hasher = blake3()
    for chunk in read_range(span.start, span.size, CHUNK_SIZE):
        stopping.pause()
        hasher.update(chunk)
    return hasher.hexdigest()


def content_of(source: FileSource, location: str) -> Content:
    size = source.stat(location, follow=True).size
    block_size, read = block_size_for(size), partial(source.read_range, location)
    blocks = tuple(_digest_of(read, span) for span in spans(size, block_size))
    return Content(size, block_size, blocks)


def matches(source: FileSource, location: str, content: Content) -> bool:
    """Whether the file has exactly this content. Raises `OSError` if it cannot be read."""
    if source.stat(location, follow=True).size != content.size or not content.is_consistent:
        return False

    def compare(span: Span) -> None:
        if not holds_block(partial(source.read_range, location), content, span):
            raise MismatchError

    def compare_all(rest: list[Span]) -> Job[None]:
        yield [partial(compare, span) for span in rest]

    first, *rest = spans(content.size, content.block_size)
    try:
        compare(first)
    except MismatchError:
        return False
    if rest and any(error for _, error in run_jobs([compare_all(rest)], default_jobs())):
        return False
    return source.stat(location, follow=True).size == content.size
