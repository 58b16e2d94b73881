"""The values that pass between the archive's bookkeeping and its transfers."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from ckptflow.model.saves import FileEntry

# Called from any thread with the number of bytes just done.
Progress = Callable[[int], None]


@dataclass(frozen=True, slots=True)
class Blob:
    """The content of one file, as a manifest records it."""

    size: int
    block_size: int
    blocks: tuple[str, ...]  # BLAKE3 in hex, one per block; an empty file has one
    checksum: str | None = None  # what S3 should report for the object, with its algorithm

    @property
    def digest(self) -> str:
        """The file's BLAKE3 if it is one block, else the BLAKE3 of its blocks' hashes."""
        if len(self.blocks) == 1:
            return self.blocks[0]
        from blake3 import blake3

        return blake3(bytes.fromhex("".join(self.blocks))).hexdigest()


@dataclass(frozen=True, slots=True)
class Stored:
    key: str
    blob: Blob


@dataclass(frozen=True, slots=True)
class Upload:
    path: Path
    seen: FileEntry  # the upload fails unless the file stays like this
    key: str
    twins: tuple[Stored, ...] = ()  # objects that may hold the same bytes, to copy in the store
    expect: Blob | None = None  # for a repair: nothing is stored unless the file is this
    resume: bool = False  # an interrupted pass may have left parts, or all of it, at the key


@dataclass(frozen=True, slots=True)
class Download:
    source: Stored
    path: Path


@dataclass(frozen=True, slots=True, kw_only=True)
class TransferOptions:
    jobs: int | None = None
    max_bandwidth: float | None = None  # bytes a second
    storage_class: str | None = None
