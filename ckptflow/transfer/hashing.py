"""How a file is cut into blocks, and whether one on disk has the blocks of a manifest."""

import os
from functools import partial
from pathlib import Path
from typing import NamedTuple

from blake3 import blake3

from ckptflow.errors import CkptflowError
from ckptflow.stores import disk, stopping
from ckptflow.transfer.blobs import Blob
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


def is_consistent(blob: Blob) -> bool:
    """Whether it has one hash for each block. A damaged manifest could leave bytes unchecked."""
    return (
        blob.size >= 0
        and blob.block_size > 0
        and len(blob.blocks) == max(1, -(-blob.size // blob.block_size))
    )


def holds_block(descriptor: int, blob: Blob, span: Span) -> bool:
    hasher = blake3()
    for chunk in disk.read_range(descriptor, span.start, span.size, CHUNK_SIZE):
        stopping.pause()
        hasher.update(chunk)
    return hasher.hexdigest() == blob.blocks[span.number]


def matches(path: Path, blob: Blob) -> bool:
    """Whether the file has exactly this content."""
    if os.stat(path).st_size != blob.size or not is_consistent(blob):
        return False

    def compare(span: Span) -> None:
        with open(path, "rb", 0) as file:
            if not holds_block(file.fileno(), blob, span):
                raise MismatchError

    def compare_all(rest: list[Span]) -> Job[None]:
        yield [partial(compare, span) for span in rest]

    first, *rest = spans(blob.size, blob.block_size)
    try:
        compare(first)
    except MismatchError:
        return False
    if rest and any(error for _, error in run_jobs([compare_all(rest)], _hashing_threads())):
        return False
    return os.stat(path).st_size == blob.size


def _hashing_threads() -> int:
    return min(8, 2 * (os.cpu_count() or 1))
