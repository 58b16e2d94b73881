"""Stores a file as compressed pieces. A piece that the run already has is only named."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import cast

from blake3 import blake3

from ckptflow.errors import ColdObjectError, DamagedObjectError, StoreError
from ckptflow.model.checkpoints import FileEntry
from ckptflow.sources.base import FileSource, Status
from ckptflow.transfer.buffers import joined
from ckptflow.transfer.confirm import confirm_one
from ckptflow.transfer.cutting import cut
from ckptflow.transfer.objects import Buffer, Content, Extents, Packing, Piece, StoredObject, Upload
from ckptflow.transfer.outgoing import Block, OutgoingFile, changed, differs_from_archived
from ckptflow.transfer.packing import UnpackError, best_planes, pack
from ckptflow.transfer.pool import Job, run_here
from ckptflow.transfer.reading import Reader


class Compressor:
    """`send` stores and confirms plain bytes. `reader` is for pieces that are there already."""

    def __init__(
        self, send: Callable[[Upload], Job[StoredObject]], reader: Reader, may_be_cold: bool
    ) -> None:
        self._send, self._reader, self._may_be_cold = send, reader, may_be_cold

    def store(self, file: OutgoingFile, packing: Packing) -> Job[StoredObject]:
        starting: list[list[Extents]] = [[] for _ in file.blocks]
        for extents in cut(file.size, packing.boundaries(), file.block_size):
            starting[extents[0][0] // file.block_size].append(extents)
        seams = _Seams(file, starting)

        def store_block(block: Block) -> list[Piece]:
            filled = _filled(seams.chunks(block), block.start, starting[block.index])
            pieces = [Piece(self._piece(file, packing, data), at) for at, data in filled]
            block.report_done()
            return pieces

        file.with_crc = False
        found = yield [partial(store_block, block) for block in file.blocks]
        seams.check()
        pieces = sorted((piece for each in found for piece in each), key=lambda p: p.extents)
        return StoredObject(file.upload.key, file.stored().content, pieces=tuple(pieces))

    def repair(self, file: OutgoingFile, expect: StoredObject) -> Job[None]:
        """Only what is wrong is written, since other versions may be reading the rest."""

        def mend(piece: Piece) -> None:
            with suppress(DamagedObjectError, ColdObjectError):
                run_here(confirm_one(self._reader, piece.stored, "deep"))
                return
            data = b"".join(chunk for at in piece.extents for chunk in file.read(*at))
            if blake3(data).hexdigest() != piece.stored.content.digest:
                raise differs_from_archived(file.upload)
            self._write(
                file, piece.stored.key, data, piece.stored.content, piece.stored.planes, False
            )

        yield [block.scan for block in file.blocks]
        yield [partial(mend, piece) for piece in {p.stored.key: p for p in expect.pieces}.values()]

    def _piece(self, file: OutgoingFile, packing: Packing, data: Buffer) -> StoredObject:
        digest, shelf = blake3(data).hexdigest(), packing.shelf
        with shelf.turn(digest):
            if digest not in shelf.confirmed:
                stored = shelf.unconfirmed.pop(digest, None)
                if not (stored and self._is_usable(stored)):
                    planes, content = best_planes(data), Content(len(data), len(data), (digest,))
                    name = f"{digest}.{planes}"
                    key = shelf.begun.get(name, packing.folder + name)
                    stored = self._write(file, key, data, content, planes, name in shelf.begun)
                shelf.confirmed[digest] = stored
            return shelf.confirmed[digest]

    def _is_usable(self, stored: StoredObject) -> bool:
        """A new save inherits no damage, and no wait for a thaw that it would not have had."""
        try:
            head = run_here(confirm_one(self._reader, stored, "sure"))
        except (DamagedObjectError, ColdObjectError):
            return False
        return self._may_be_cold or not head.is_cold

    def _write(
        self,
        file: OutgoingFile,
        key: str,
        data: Buffer,
        content: Content,
        planes: int,
        resume: bool,
    ) -> StoredObject:
        try:
            packed = pack(data, planes)
        except UnpackError:
            raise StoreError(
                f"{self._reader.store.uri(key)} was compressed wrongly, and was not stored. "
                "Check this machine's memory."
            ) from None
        source = cast(FileSource, _Bytes(packed))
        seen = FileEntry(key, "other", len(packed), 0, (0, 0))
        upload = Upload(source, key, seen, key, resume=resume, access=file.upload.access)
        sent = run_here(self._send(upload))
        return StoredObject(key, content, sent.checksum, planes=planes, packed_size=len(packed))


def _filled(
    chunks: Iterator[bytes], position: int, cuts: Sequence[Extents]
) -> Iterator[tuple[Extents, Buffer]]:
    """Each piece with its bytes, as soon as they have passed. The chunks are read to their end."""
    wanted = sorted(((*at, n) for n, extents in enumerate(cuts) for at in extents), reverse=True)
    parts: list[list[Buffer]] = [[] for _ in cuts]
    for chunk in chunks:
        view, end = memoryview(chunk), position + len(chunk)
        while wanted and wanted[-1][0] < end:
            start, size, number = wanted[-1]
            part = view[max(0, start - position) : start + size - position]
            # A view of a scrap would keep its whole chunk in memory.
            parts[number].append(part if len(cuts[number]) == 1 else bytes(part))
            if start + size > end:
                break
            wanted.pop()
            if start == cuts[number][-1][0]:
                data, parts[number] = joined(parts[number]), []
                yield cuts[number], data
        position = end


class _Seams:
    """A piece may reach into the next block, so its end is read twice. Both reads must agree."""

    def __init__(self, file: OutgoingFile, starting: Sequence[Sequence[Extents]]) -> None:
        self._file = file
        ends = [max((sum(extents[-1]) for extents in cuts), default=0) for cuts in starting]
        # By the index of the block that begins with it.
        self._sizes = [
            0,
            *(max(0, e - b.start - b.size) for e, b in zip(ends, file.blocks, strict=True)),
        ]
        self._readings: list[set[bytes]] = [set() for _ in self._sizes]

    def chunks(self, block: Block) -> Iterator[bytes]:
        """The block, and then the rest of its last piece."""
        yield from self._noted(block.index, block.chunks(paced=False))
        if size := self._sizes[block.index + 1]:
            yield from self._noted(block.index + 1, self._file.read(block.start + block.size, size))

    def _noted(self, index: int, chunks: Iterator[bytes]) -> Iterator[bytes]:
        hasher, left = blake3(), self._sizes[index]
        for chunk in chunks:
            hasher.update(memoryview(chunk)[:left])
            left = max(0, left - len(chunk))
            yield chunk
        self._readings[index].add(hasher.digest())

    def check(self) -> None:
        if any(len(readings) > 1 for readings in self._readings):
            raise changed(self._file.upload)


class _Bytes:
    """As much of a source as an upload needs."""

    def __init__(self, data: bytes) -> None:
        self._data = data

    def stat(self, location: str, *, follow: bool = False) -> Status:
        return Status("file", len(self._data), 0, (0, 0))

    def read_range(self, location: str, start: int, size: int, chunk_size: int) -> Iterator[bytes]:
        end = start + size
        return (self._data[at : min(at + chunk_size, end)] for at in range(start, end, chunk_size))
