"""Sends checkpoints to a store. A batch is reported only when all of it is confirmed."""

import threading
from collections.abc import Callable, Generator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from ckptflow.errors import (
    CkptflowError,
    ColdObjectError,
    DamagedObjectError,
    StoreError,
    TransientStoreError,
)
from ckptflow.stores.base import COLD_CLASSES, Store
from ckptflow.stores.stopping import StoppedError
from ckptflow.stores.traits import Proof
from ckptflow.transfer.cutting import SMALLEST
from ckptflow.transfer.hashing import MismatchError
from ckptflow.transfer.objects import (
    Buffer,
    Content,
    Progress,
    StoredObject,
    TransferOptions,
    Upload,
    in_store,
)
from ckptflow.transfer.outgoing import Block, OutgoingFile, check_unchanged, differs_from_archived
from ckptflow.transfer.pacing import CHUNK_SIZE, Pace, unreported
from ckptflow.transfer.pool import Job, run_here, run_jobs
from ckptflow.transfer.reading import Reader
from ckptflow.transfer.workers import Workers, started

if TYPE_CHECKING:
    from ckptflow.transfer.compressing import Compressor, NewPiece

_SENDS = 3
_HELD_BLOCKS = 6  # in memory at once, however many jobs there are


def upload(
    store: Store,
    batches: Sequence[Sequence[Upload]],
    options: TransferOptions,
    progress: Progress,
    tick: Callable[[], None] | None = None,
) -> Generator[tuple[int, list[StoredObject] | CkptflowError]]:
    """Yield each batch's index and its objects, or its error, as it ends. Earlier batches go first.

    A batch succeeds when its bytes are confirmed and durable, and its files are still as seen.
    """
    in_pieces = sum(each.seen.size or 0 for batch in batches for each in batch if each.packing)
    pace = Pace(options, in_pieces > 0)
    with started(store, pace, in_pieces) as workers:
        uploader = _Uploader(store, options.storage_class, pace, progress, workers)
        yield from run_jobs(map(uploader.batch, batches), pace.jobs, store, tick)


def _store_piece(
    store: Store, data: Buffer, storage_class: str | None, piece: "NewPiece"
) -> tuple[StoredObject, Buffer]:
    """In a worker."""
    pace = Pace(TransferOptions(jobs=1), is_packed=True)
    uploader = _Uploader(store, storage_class, pace, unreported, Workers())
    return uploader.store_piece(data, piece), b""


class _Uploader:
    def __init__(
        self,
        store: Store,
        storage_class: str | None,
        pace: Pace,
        progress: Progress,
        workers: Workers,
    ) -> None:
        self._workers = workers
        self.pace = pace
        self._store = store
        self._storage_class = storage_class
        self._progress = progress
        # A folder's read-back comes from this machine's cache, and takes no bandwidth.
        read_pace = self.pace if store.traits.keeps_checksums else Pace(TransferOptions())
        self._reader = Reader(store, read_pace, unreported)
        self._holding = threading.Semaphore(_HELD_BLOCKS)

    def batch(self, uploads: Sequence[Upload]) -> Job[list[StoredObject]]:
        named: dict[str, Upload] = {}
        for upload in uploads:
            first = named.setdefault(self._store.traits.stored_as(upload.key), upload)
            if first.key != upload.key:
                raise StoreError(
                    f"{self._store.uri()} cannot tell the names of {first.location} and "
                    f"{upload.location} apart. Rename or exclude one."
                )
        objects = yield [self._file(upload, self._progress) for upload in uploads]
        self._store.flush(stored.key for stored in in_store(objects))
        for upload in uploads:
            check_unchanged(upload)
        pairs = zip(objects, uploads, strict=True)
        return [replace(stored, access=upload.access) for stored, upload in pairs]

    def _file(self, upload: Upload, progress: Progress) -> Job[StoredObject]:
        expect = upload.expect
        if expect and not (
            expect.content.size == upload.seen.size and expect.content.is_consistent
        ):
            raise differs_from_archived(upload)
        file = OutgoingFile(upload, self.pace, progress)
        file.with_crc = self._store.traits.has_digests
        try:
            if expect and expect.pieces:
                yield from self._compressor().repair(file, expect)
            elif upload.packing and not expect and file.size >= SMALLEST:
                return (yield from self._compressor().store(file, upload.packing))
            elif not (upload.resume and (yield from self._is_there(file))):
                yield from self._transfer(file)
            for block in file.blocks:
                block.report_done()
            return replace(expect, key=upload.key) if expect else file.stored()
        finally:
            file.blocks.clear()  # they refer back to it

    def _compressor(self) -> "Compressor":
        from ckptflow.transfer.compressing import Compressor  # it needs numpy

        return Compressor(self.store_piece, self._reader, self._storage_class in COLD_CLASSES)

    def store_piece(self, data: Buffer, piece: "NewPiece") -> StoredObject:
        if stored := self._workers.call(_store_piece, data, self._storage_class, piece):
            self.pace.spend(stored[0].size)
            return stored[0]
        packed = piece.packed(data, self._store)
        sent = run_here(self._file(packed, unreported))
        return StoredObject(
            piece.key, piece.content, sent.checksum, planes=piece.planes, packed_size=sent.size
        )

    def _relies_on_etags(self) -> bool:
        """Where no CRC-32 is kept, and for cold objects, which cannot be read back."""
        traits = self._store.traits
        is_cold = self._storage_class in COLD_CLASSES and traits.keeps_checksums
        return traits.proof() is not Proof.CRC32 and (traits.proof() is not Proof.NONE or is_cold)

    def _transfer(self, file: OutgoingFile) -> Job[None]:
        file.with_md5 = self._relies_on_etags() and self._store.traits.has_digests
        twins, block = _possible_twins(file) if self._store.traits.copies else [], file.blocks[0]
        if not twins or len(file.blocks) > 1:
            return (yield from self._copy_or_send(file, twins))
        # A file of one block is kept in memory, so that comparing it costs no second read. Its
        # steps all run in one thread, so whoever holds a slot is making progress.
        with self._holding if block.size > CHUNK_SIZE else nullcontext():
            block.held = list(block.chunks(paced=False))
            try:
                yield from self._copy_or_send(file, twins)
            finally:
                block.held = None

    def _copy_or_send(self, file: OutgoingFile, twins: list[StoredObject]) -> Job[None]:
        for twin in twins:
            # It may be another file, or damaged, cold or gone.
            with suppress(MismatchError, StoreError):
                yield from _compare(file, twin.content)
                yield from self._write(file, twin.key)
                return
        for _ in range(_SENDS):
            with suppress(DamagedObjectError):
                yield from self._write(file)
                return
        raise StoreError(
            f"{self._store.uri(file.upload.key)} came back different each of the {_SENDS} times "
            "it was stored. Check the store and the way to it."
        )

    def _write(self, file: OutgoingFile, twin: str | None = None) -> Job[None]:
        upload = file.upload
        writer = self._store.writer(
            upload.key,
            len(file.blocks),
            storage_class=self._storage_class,
            resume=upload.resume,
            access=upload.access,
        )

        def fill(block: Block) -> None:
            if twin:
                writer.copy(block, twin)
            else:
                writer.write(block)
            block.report_done()

        try:
            yield [partial(fill, block) for block in file.blocks]
            check_unchanged(upload)
            confirmed = writer.commit()
        except CkptflowError as error:
            # Parts that took time to send stay, if the next pass can use them.
            if twin or not isinstance(error, TransientStoreError | StoppedError):
                writer.abort()
            raise
        if not confirmed:
            yield from self._confirm(file, writer.etag)

    def _confirm(self, file: OutgoingFile, vouched_etag: str | None) -> Job[None]:
        stored = file.stored()
        head = self._reader.head(stored)
        if not (
            (head.etag and head.etag in (file.etag(), vouched_etag))
            or (head.has_checksum(stored.checksum) and self._store.traits.proof() is Proof.CRC32)
        ):
            yield from self._reader.read_back(stored)
        file.known_by = head.etag if self._relies_on_etags() else None

    def _is_there(self, file: OutgoingFile) -> Job[bool]:
        """Whether an interrupted pass finished this very object."""
        head = self._store.head(file.upload.key)
        if head is None or head.size != file.size:
            return False
        # Other bytes may well have been sent to this key: that takes more than a CRC to rule out.
        file.with_md5 = self._store.traits.has_digests
        yield [block.scan for block in file.blocks]
        if not (head.etag and head.etag == file.etag()):
            try:
                yield from self._reader.read_back(file.stored())
            except (DamagedObjectError, ColdObjectError):
                return False
        file.known_by = head.etag if self._relies_on_etags() else None
        return True


def _possible_twins(file: OutgoingFile) -> list[StoredObject]:
    if file.upload.expect or not file.size:  # a repair must not bring in a twin's damage
        return []
    return [
        twin
        for twin in file.upload.twins
        if not twin.pieces
        if (twin.content.size, twin.content.block_size) == (file.size, file.block_size)
        and twin.content.is_consistent
        and twin.key != file.upload.key
    ]


def _compare(file: OutgoingFile, content: Content) -> Job[None]:
    def compare(block: Block) -> None:
        if not block.digest:
            block.scan()
        if block.digest != content.blocks[block.index]:
            raise MismatchError

    first, *rest = file.blocks
    compare(first)  # alone, because files of trained weights differ from the start
    yield [partial(compare, block) for block in rest]
