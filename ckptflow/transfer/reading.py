"""Reading an object block by block, each against its hash."""

from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial

from blake3 import blake3

from ckptflow.errors import DamagedObjectError
from ckptflow.stores import damage
from ckptflow.stores.base import Head, Store
from ckptflow.transfer.cutting import LARGEST
from ckptflow.transfer.hashing import Span, spans
from ckptflow.transfer.objects import Progress, StoredObject
from ckptflow.transfer.pacing import Meter, Pace
from ckptflow.transfer.pool import Job

# Damage in transit passes and damage in the store stays: only reading again tells them apart.
_READS = 3
_LARGEST_OBJECT = 2 * LARGEST  # of a piece, whatever a damaged record says


@dataclass(frozen=True, slots=True)
class Reader:
    store: Store
    pace: Pace
    progress: Progress
    uncached: bool = False

    def head(self, stored: StoredObject) -> Head:
        """Raises unless the object is there, with the right size if it has only one."""
        head = self.store.head(stored.key)
        if head is None:
            raise damage.missing(self.store.uri(stored.key))
        if head.size != stored.size and not stored.planes:
            raise damage.wrong_size(self.store.uri(stored.key), head.size, stored.size)
        return head

    def spans(self, stored: StoredObject) -> list[Span]:
        if not stored.content.is_consistent:
            raise DamagedObjectError(
                f"The manifest's hashes of {self.store.uri(stored.key)} do not fit its size. "
                + damage.REMEDY
            )
        return spans(stored.content.size, stored.content.block_size)

    def read_back(self, stored: StoredObject) -> Job[None]:
        yield [partial(self.read_block, stored, span) for span in self.spans(stored)]

    def read_block(
        self, stored: StoredObject, span: Span, sink: Callable[[bytes, int], None] | None = None
    ) -> None:
        """`sink` gets each chunk and its offset. Only on return is what it last got right."""
        if stored.planes:
            self.read_piece(stored)
            self.progress(stored.size)
            return
        meter = Meter(self.progress)
        for _ in range(_READS):
            hasher, position = blake3(), 0
            chunks = self.store.read(
                stored.key, span.start, span.size, self.pace.chunk_size, uncached=self.uncached
            )
            with closing(chunks):
                for chunk in chunks:
                    self.pace.spend(len(chunk))
                    hasher.update(chunk)
                    if sink:
                        sink(chunk, span.start + position)
                    position += len(chunk)
                    meter.reach(position)
            if hasher.hexdigest() == stored.content.blocks[span.number]:
                return
        raise damage.wrong_bytes(self.store.uri(stored.key), span.start, span.size)

    def read_piece(self, stored: StoredObject, *, checked: bool = True) -> memoryview:
        """Its bytes, unpacked. Unless they are `checked`, the caller has to hash them."""
        from ckptflow.transfer.packing import UnpackError, unpack  # it needs numpy

        size, content = stored.size, stored.content
        for _ in range(_READS):
            with suppress(UnpackError, DamagedObjectError):
                data = unpack(self._read(stored.key, size), stored.planes, content.size)
                if not checked or blake3(data).hexdigest() == content.digest:
                    return data
            size = self.head(stored).size
        if size < stored.size:
            raise damage.truncated(self.store.uri(stored.key))
        raise damage.wrong_bytes(self.store.uri(stored.key), 0, size)

    def _read(self, key: str, size: int) -> bytes:
        parts, size = [], min(size, _LARGEST_OBJECT)
        chunks = self.store.read(key, 0, size, self.pace.chunk_size, uncached=self.uncached)
        with closing(chunks):
            for chunk in chunks:
                self.pace.spend(len(chunk))
                parts.append(chunk)
        return b"".join(parts)  # mostly one, which is not copied
