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
from ckptflow.transfer.objects import Download, StoredObject, TransferOptions
from ckptflow.transfer.pacing import CHUNK_SIZE, Pace, unreported
from ckptflow.transfer.pool import Job
from ckptflow.transfer.reading import Reader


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

    def __init__(self, reader: Reader, stored: StoredObject, spans: Sequence[Span]) -> None:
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
                data = self._reader.read_piece(self._stored.pieces[number].stored, checked=False)
            self._uses[number] -= 1
            if self._uses[number]:
                self._held[number] = data
            return data

    def checked(self, span: Span) -> Iterator[memoryview]:
        """A piece that was damaged in transit is read again, and one that stays so is named."""
        read = lru_cache(2)(self._reader.read_piece)
        for number, start, end in self._map.within(span.start, span.size):
            yield read(self._stored.pieces[number].stored)[start:end]


def fetch_pieces(reader: Reader, download: Download) -> Job[None]:
    """Block by block, against the same hashes as a plain file."""
    stored = download.stored
    spans = reader.spans(stored)

    def is_there(span: Span) -> bool:
        is_inside = span.start + span.size <= file.found_size
        return is_inside and holds_block(file.read_range, stored.content, span)

    def write(span: Span, parts: Iterator[memoryview]) -> bool:
        hasher, position = blake3(), span.start
        for chunk in _in_chunks(parts, CHUNK_SIZE):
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
        pieces = _Pieces(reader, stored, missing)
        yield [partial(fetch, span) for span in missing]


def _in_chunks(parts: Iterable[memoryview], size: int) -> Iterator[bytes]:
    """Full chunks, and then the rest."""
    pending: list[bytes] = []
    room = size
    for part in parts:
        while len(part) >= room:
            yield b"".join([*pending, part[:room]])
            part, pending, room = part[room:], [], size
        pending.append(bytes(part))
        room -= len(part)
        del part  # or its piece would stay in memory beside the next
    if room < size:
        yield b"".join(pending)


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
        yield from _in_chunks(parts, chunk_size)
