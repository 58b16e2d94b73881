"""Reads compressed files back: whole into a target, or any range of them."""

from collections.abc import Iterator, Mapping
from functools import lru_cache, partial
from itertools import groupby

from ckptflow.errors import DamagedObjectError
from ckptflow.stores import damage
from ckptflow.stores.base import Store
from ckptflow.transfer.cutting import overlapping
from ckptflow.transfer.hashing import Span, holds_block
from ckptflow.transfer.objects import Download, Piece, StoredObject, TransferOptions
from ckptflow.transfer.pacing import Pace, unreported
from ckptflow.transfer.pool import Job
from ckptflow.transfer.reading import Reader

_WINDOW = 32  # blocks that are written, and then checked while they are still in the page cache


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
        for index in overlapping(self._starts, start, start + size):
            at, length, number, offset = self._stretches[index]
            yield number, offset + max(0, start - at), offset + min(length, start + size - at)


def fetch_pieces(reader: Reader, download: Download) -> Job[None]:
    """Each piece is checked against its hash, and then the file against those of its blocks."""
    stored, fetched = download.stored, set[int]()
    spans, places = reader.spans(stored), _Map(stored)

    def is_there(span: Span) -> bool:
        is_inside = span.start + span.size <= file.found_size
        return is_inside and holds_block(file.read_range, stored.content, span)

    def fetch(piece: Piece) -> None:
        stretches, rest = iter(reader.read_piece(piece.stored)), b""
        for start, size in piece.extents:
            end = start + size
            while start < end:
                rest = rest or next(stretches)
                part, rest = rest[: end - start], rest[end - start :]
                file.write(part, start)
                start += len(part)
        reader.progress(piece.stored.content.size)

    def check(span: Span) -> None:
        if not holds_block(file.read_range, stored.content, span):
            raise DamagedObjectError(
                f"The pieces of {reader.store.uri(stored.key)} do not make up what was archived, "
                f"between bytes {span.start:,} and {span.start + span.size:,}. {damage.REMEDY}"
            )
        file.release(span.start, span.size)

    with download.target.open(stored.content.size) as file:
        found = yield [partial(is_there, span) for span in spans]
        missing = [span for span in spans if not found[span.number]]
        needed = {n for span in missing for n, *_ in places.within(span.start, span.size)}
        reader.progress(
            stored.content.size - sum(stored.pieces[n].stored.content.size for n in needed)
        )
        for _, group in groupby(missing, lambda span: span.number // _WINDOW):
            window = list(group)
            numbers = {n for span in window for n, *_ in places.within(span.start, span.size)}
            yield [partial(fetch, stored.pieces[number]) for number in sorted(numbers - fetched)]
            fetched |= numbers
            yield [partial(check, span) for span in window]


class StoredFiles:
    """Ranges of archived files, in whichever form they are stored."""

    def __init__(self, store: Store, files: Mapping[str, StoredObject]) -> None:
        self._store, self._files = store, files
        reader = Reader(store, Pace(TransferOptions()), unreported)
        self._map = lru_cache(16)(lambda location: _Map(files[location]))
        # Headers are read a few bytes at a time.
        self._piece = lru_cache(4)(lambda piece: memoryview(b"".join(reader.read_piece(piece))))

    def read_range(self, location: str, start: int, size: int, chunk_size: int) -> Iterator[bytes]:
        stored = self._files[location]
        if (size := min(size, stored.content.size - start)) <= 0:
            return
        if not stored.pieces:
            yield from self._store.read(stored.key, start, size, chunk_size)
            return
        pending = bytearray()
        for number, first, end in self._map(location).within(start, size):
            pending += self._piece(stored.pieces[number].stored)[first:end]
            while len(pending) >= chunk_size:
                yield bytes(pending[:chunk_size])
                del pending[:chunk_size]
        if pending:
            yield bytes(pending)
