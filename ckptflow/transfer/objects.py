"""The values that pass between the archive's bookkeeping and its transfers."""

import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from ckptflow.model.access import Access
from ckptflow.model.checkpoints import FileEntry
from ckptflow.sources.base import FileSource

# Called from any thread with the number of bytes just done.
Progress = Callable[[int], None]
Buffer = bytes | memoryview
Extents = tuple[tuple[int, int], ...]  # the starts and sizes of stretches of a file, in order


@dataclass(frozen=True, slots=True)
class Content:
    """A file's own bytes, however they are stored."""

    size: int
    block_size: int
    blocks: tuple[str, ...]  # BLAKE3 in hex, one per block; an empty file has one

    @property
    def digest(self) -> str:
        """The file's BLAKE3 if it is one block, else the BLAKE3 of its blocks' hashes."""
        if len(self.blocks) == 1:
            return self.blocks[0]
        from blake3 import blake3

        return blake3(bytes.fromhex("".join(self.blocks))).hexdigest()

    @property
    def is_consistent(self) -> bool:
        """Whether it has one hash for each block. A damaged manifest could leave bytes out."""
        return (
            self.size >= 0
            and self.block_size > 0
            and len(self.blocks) == max(1, -(-self.size // self.block_size))
        )


@dataclass(frozen=True, slots=True)
class StoredObject:
    """A file in the archive, or one piece of a compressed file."""

    key: str
    content: Content
    checksum: str | None = None  # what S3 should report for the object, with its algorithm
    pieces: "tuple[Piece, ...]" = ()  # if it has any, they lie in the store instead of it
    planes: int = 0  # of a piece; see `packing`
    packed_size: int = 0  # of a piece, when it was stored. A repair may compress it differently.
    access: Access | None = field(default=None, compare=False)  # of its source, if that is known

    @property
    def size(self) -> int:
        """Of the bytes in the store."""
        return self.packed_size if self.planes else self.content.size


class Piece(NamedTuple):
    stored: StoredObject
    extents: Extents  # where its bytes belong in the file


def in_store(files: Iterable[StoredObject]) -> list[StoredObject]:
    """The objects that hold these files, each once."""
    objects = (each for file in files for each in [p.stored for p in file.pieces] or [file])
    return list({each.key: each for each in objects}.values())


class Shelf:
    """The pieces that need not be stored again, by the hash of their bytes."""

    def __init__(self, lent: Iterable[StoredObject] = (), begun: Iterable[str] = ()) -> None:
        """`begun` are the keys of pieces that an interrupted upload has left."""
        self.begun = {key.rpartition("/")[2]: key for key in begun}
        self.unconfirmed = {each.content.digest: each for each in lent if each.planes}
        self.confirmed: dict[str, StoredObject] = {}
        self._turns = [threading.Lock() for _ in range(256)]

    def turn(self, digest: str) -> threading.Lock:
        """Two threads with the same bytes must not both store them."""
        return self._turns[int(digest[:2], 16)]


@dataclass(frozen=True, slots=True)
class Packing:
    """How a file is to be compressed."""

    folder: str  # for the keys of its new pieces
    boundaries: Callable[[], Sequence[int]]  # where its tensors start and end, as far as is known
    shelf: Shelf


@dataclass(frozen=True, slots=True)
class Upload:
    source: FileSource
    location: str
    seen: FileEntry  # the upload fails unless the file stays like this
    key: str
    twins: tuple[StoredObject, ...] = ()  # they may hold the same bytes, to copy in the store
    expect: StoredObject | None = None  # for a repair: nothing is stored unless the file is this
    resume: bool = False  # an interrupted pass may have left parts, or all of it, at the key
    # Given the offset and bytes of each chunk that is read: from any thread, perhaps twice.
    tap: Callable[[int, bytes], None] | None = None
    packing: Packing | None = None
    access: Access | None = None


class OpenTarget(Protocol):
    """Its methods may be called from several threads."""

    found_size: int  # what it held when it was opened

    def read_range(self, start: int, size: int, chunk_size: int) -> Iterator[bytes]: ...

    def write(self, chunk: Buffer, offset: int) -> None: ...

    def release(self, start: int, size: int) -> None:
        """A hint that this range is final, and will not be read."""


class Target(Protocol):
    """The file that a download fills. Failures, also while it is open, are `CkptflowError`s."""

    @property
    def folder(self) -> Hashable:
        """Equal for targets that one `sync_folder` serves."""

    def open(self, size: int) -> AbstractContextManager[OpenTarget]:
        """Create it, or keep what it holds up to `size`."""

    def read_back(self, extents: Extents) -> bytes:
        """Once it is closed. Others may have changed it; if it cannot be read, it is empty."""

    def sync(self) -> None:
        """Make its bytes survive a power cut."""

    def sync_folder(self) -> None:
        """Make its name survive a power cut."""


@dataclass(frozen=True, slots=True)
class Download:
    stored: StoredObject
    target: Target


@dataclass(frozen=True, slots=True, kw_only=True)
class TransferOptions:
    jobs: int | None = None
    max_bandwidth: float | None = None  # bytes a second
    storage_class: str | None = None
    must_give_way: Callable[[], bool] | None = None  # to a transfer that is more urgent
