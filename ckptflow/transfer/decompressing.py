"""Reads compressed files back: whole into a target, or any range of them."""

import threading
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache, partial

from blake3 import blake3

from ckptflow.errors import DamagedObjectError
from ckptflow.stores import damage
from ckptflow.stores.base import Store
from ckptflow.transfer.hashing import Span, holds_block
from ckptflow.transfer.objects import Download, Extents, StoredObject, Target, TransferOptions
from ckptflow.transfer.pacing import Pace, unreported
from ckptflow.transfer.pool import Job
from ckptflow.transfer.reading import Reader

_WRITE_SIZE = 2 << 20
# The pieces of the files that a download has finished, by key. Saves share their frozen tensors.
Written = dict[str, tuple[Target, Extents]]


class _Map:
    """Which piece has which stretch of a file."""

    def __init__(self, stored: StoredObject) -> None:
        self._stretches = []  # start in the file, size, the piece's number, start in the piece
        for number, piece in enumerate(stored.pieces):
            offset = 0
            for start, size in piece.extents:
                self._stretches.append((start, size, number, offset))
                offset += size
        self._stretches.sort()
        self._starts = [start for start, *_ in self._stretches]

    def within(self, start: int, size: int) -> Iterator[tuple[int, int, int]]:
        """In the file's order: each piece's number, and the start and end of its part."""
        first, last = (bisect_right(self._starts, at) for at in (start, start + size - 1))
        for at, length, number, offset in self._stretches[max(0, first - 1) : last]:
            yield number, offset + max(0, start - at), offset + min(length, start + size - at)


class _Pieces:
    """Fetches each piece of a file once, also one that reaches into two blocks."""

    def __init__(
        self, reader: Reader, stored: StoredObject, spans: Sequence[Span], written: Written
    ) -> None:
        self._written = written
        self._reader, self._stored, self._map = reader, stored, _Map(stored)
        self._uses = Counter(n for s in spans for n, *_ in self._map.within(s.start, s.size))
        self._held: dict[int, memoryview] = {}
        self._turns = {number: threading.Lock() for number in self._uses}

    def unchecked(self, span: Span) -> Iterator[memoryview]:
        for number, start, end in self._map.within(span.start, span.size):
            yield self._take(number)[start:end]

    def _take(self, number: int) -> memoryview:
        with self._turns[number]:
            if (data := self._held.pop(number, None)) is None:
                data = self._read(self._stored.pieces[number].stored)
            self._uses[number] -= 1
            if self._uses[number]:
                self._held[number] = data
            return data

    def _read(self, piece: StoredObject) -> memoryview:
        if found := self._written.get(piece.key):
            target, extents = found
            if len(data := target.read_back(extents)) == piece.content.size:
                return memoryview(data)
        return self._reader.read_piece(piece, checked=False)

    def checked(self, span: Span) -> Iterator[memoryview]:
        """A piece that was damaged in transit is read again, and one that stays so is named."""
        read = lru_cache(2)(self._reader.read_piece)
        for number, start, end in self._map.within(span.start, span.size):
            yield read(self._stored.pieces[number].stored)[start:end]


def fetch_pieces(reader: Reader, download: Download, written: Written) -> Job[None]:
    """Block by block, against the same hashes as a plain file."""
    stored = download.stored
    spans = reader.spans(stored)

    def is_there(span: Span) -> bool:
        is_inside = span.start + span.size <= file.found_size
        return is_inside and holds_block(file.read_range, stored.content, span)

    def write(span: Span, parts: Iterator[memoryview]) -> bool:
        hasher, position = blake3(), span.start
        for chunk in _in_chunks(parts, _WRITE_SIZE):
            hasher.update(chunk)
            file.write(chunk, position)
            position += len(chunk)
        return hasher.hexdigest() == stored.content.blocks[span.number]

    def fetch(span: Span) -> None:
        if not (write(span, pieces.unchecked(span)) or write(span, pieces.checked(span))):
            raise DamagedObjectError(
                f"The pieces of {reader.store.uri(stored.key)} do not make up what was archived, "
                f"between bytes {span.start:,} and {span.start + span.size:,}. {damage.REMEDY}"
            )
        file.release(span.start, span.size)
        reader.progress(span.size)

    with download.target.open(stored.content.size) as file:
        found = yield [partial(is_there, span) for span in spans]
        missing = [span for span in spans if not found[span.number]]
        reader.progress(stored.content.size - sum(span.size for span in missing))
        pieces = _Pieces(reader, stored, missing, written)
        yield [partial(fetch, span) for span in missing]
    # Not sooner: reading a file while it is written past the cache could leave stale pages there.
    for piece in stored.pieces:
        written.setdefault(piece.stored.key, (download.target, piece.extents))


def _in_chunks(parts: Iterable[memoryview], size: int) -> Iterator[memoryview]:
    """Full chunks, and then the rest. Each is valid until the next one is asked for."""
    from ckptflow.transfer.buffers import copy, new_buffer  # it needs numpy

    gathered, filled = new_buffer(size), 0
    for part in parts:
        while part:
            head, part = part[: size - filled], part[size - filled :]
            if len(head) == size:
                yield head
                continue
            copy(head, gathered[filled:])
            if not (filled := (filled + len(head)) % size):
                yield gathered
        head = part = gathered  # or its piece would stay in memory beside the next
    if filled:
        yield gathered[:filled]


class StoredFiles:
    """Ranges of archived files, in whichever form they are stored."""

    def __init__(self, store: Store, files: Mapping[str, StoredObject]) -> None:
        self._store, self._files = store, files
        reader = Reader(store, Pace(TransferOptions()), unreported)
        self._map = lru_cache(16)(lambda location: _Map(files[location]))
        # Headers are read a few bytes at a time.
        self._piece = lru_cache(4)(reader.read_piece)

    def read_range(self, location: str, start: int, size: int, chunk_size: int) -> Iterator[bytes]:
        stored = self._files[location]
        if (size := min(size, stored.content.size - start)) <= 0:
            return
        if not stored.pieces:
            yield from self._store.read(stored.key, start, size, chunk_size)
            return
        places = self._map(location).within(start, size)
        parts = (self._piece(stored.pieces[n].stored)[first:end] for n, first, end in places)
        yield from map(bytes, _in_chunks(parts, min(size, chunk_size)))
