"""The interface that a folder and S3 both implement. Keys are relative POSIX paths.

Every method may be called from several threads, and again after a failure. Errors are
`StoreError`s that name the object; transient ones were already retried.
"""

from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import BinaryIO, NamedTuple, Protocol

from ckptflow.model.access import Access

COLD_CLASSES = ("GLACIER", "DEEP_ARCHIVE")
Warnings = list[str]  # inside a store, `list` is the method


class Head(NamedTuple):
    """What a store tells of an object without reading it."""

    size: int
    checksum: str | None = None  # in the form of `checksums.object_checksum`
    etag: str | None = None
    is_cold: bool = False  # it needs a thaw, now or once the last one has run out

    def has_checksum(self, checksum: str | None) -> bool:
        """Garage leaves the number of parts out."""
        return checksum is not None and self.checksum in (checksum, checksum.partition("-")[0])


class Part(Protocol):
    """A stretch of a file, on its way into an object."""

    index: int
    start: int
    size: int
    chunk_size: int
    crc32: int  # known once the last chunk has been yielded
    md5: bytes  # likewise, but only for a store that verifies nothing else

    def chunks(self, *, paced: bool = True) -> Iterator[bytes]:
        """Read it, anew each time. If the file changed, this raises instead of its last chunk.

        Reads that only compare pass `paced=False` to stay out of the bandwidth limit.
        """


class Writer(Protocol):
    """One object being written, its parts in any order. Readers never see some of them only."""

    etag: str | None  # of the committed object, if the store has verified the MD5 of each part

    def write(self, part: Part) -> None:
        """Store a part, unless an interrupted writer has. An only part may appear at once."""

    def copy(self, part: Part, source: str) -> None:
        """Take the part from the same place in another object."""

    def commit(self) -> bool:
        """Make the object appear. True if the store has verified the checksum of all of it."""

    def abort(self) -> None:
        """Drop the parts, as far as possible. Never raises."""


class Lock(Protocol):
    @property
    def exclusive(self) -> bool:
        """False if the store cannot keep other processes out for certain."""

    def check(self) -> None:
        """Raise `LockError` unless the lock is still held. Call it before each commit."""


class Store(Protocol):
    keeps_checksums: bool
    before_write: Callable[[], None]  # runs before anything is stored, deleted or locked

    def uri(self, key: str = "") -> str:
        """An absolute path, or s3://bucket/key."""

    def traits(self, known: str = "") -> str:
        """What its probes have found so far. Given another process's, it spares them."""

    def get(self, key: str) -> bytes | None:
        """A small object, checked against damage in transit; None if it does not exist."""

    def put(self, key: str, data: bytes, access: Access | None = None) -> None:
        """Write a small object durably. Readers see the old content or the new, never a part.

        Without an `access`, what lies in a run's folder is as open as that is.
        """

    def put_file(self, key: str, file: BinaryIO, access: Access | None = None) -> None:
        """As `put`, for content that should not be in memory all at once."""

    def access(self, key: str) -> Access | None:
        """Whom an object or a prefix keeps out. None if the store has one policy for all."""

    def readers(self, key: str) -> Access | None:
        """As `access`, with every folder above the object. None also if it is not there."""

    def owner(self, key: str) -> int | None:
        """The user whose object or prefix it is, if the store knows users."""

    def set_owner(self, key: str, owner: int) -> None:
        """If this process is root's, and the object is there."""

    def shuts_out(self, prefix: str, access: Access, source: str) -> bool:
        """Whether the prefix is another user's, who could not read such copies of `source`."""

    def restrict(self, key: str, access: Access, *, make: bool = False) -> None:
        """Close an object or a prefix to others, and with `make` also a prefix that is to come."""

    def is_closed(self, key: str) -> bool:
        """Whether an object or a prefix is known to be another user's private one."""

    def glance(self, prefix: str) -> dict[str, int]:
        """As `list`, unchecked. It proves something only if it is just what was expected."""

    def list(self, prefix: str) -> dict[str, int]:
        """The size of every object below a prefix that ends in a slash, by key."""

    def delete(self, keys: Iterable[str]) -> None:
        """Absent keys count as deleted."""

    def age(self, key: str) -> float:
        """Seconds since a small object was written, by the store's own clock; 0 if it is absent."""

    def lock(self, name: str, timeout: float) -> AbstractContextManager[Lock]:
        """Exclude other threads, processes and hosts. A killed holder does not keep it."""

    def abort_uploads(
        self, prefix: str, keep: Iterable[str] = (), known: Iterable[str] = ()
    ) -> None:
        """Drop what interrupted writes left below a prefix, except for the keys in `keep`.

        `known` names keys that may have been in progress: not every store can search by prefix.
        """

    def warnings(self) -> Warnings:
        """What the store was found to lack, so far."""

    def doubt(self) -> str | None:
        """Why nothing may be deleted on this store's word, with the remedy; as known so far."""

    def keeps_deleted(self) -> bool:
        """Whether what is deleted goes on taking up space, as in a versioned bucket."""

    # The rest serves the transfers in ckptflow.transfer.

    def reach(self) -> None:
        """Raise within seconds if the store as a whole is out of order."""

    def verifies_checksums(self) -> bool:
        """Whether the store is known to refuse bytes that do not match their checksum."""

    def verifies_only_md5(self) -> bool:
        """Whether it refuses bytes that do not match their MD5, but knows no CRC-32."""

    def head(self, key: str) -> Head | None:
        """None if the object does not exist."""

    def read(
        self, key: str, start: int, size: int, chunk_size: int, *, uncached: bool = False
    ) -> Generator[bytes]:
        """A range, unchecked. Raises `DamagedObjectError` if the object is absent or too short."""

    def writer(
        self,
        key: str,
        parts: int,
        *,
        storage_class: str | None = None,
        resume: bool = False,
        access: Access | None = None,
    ) -> Writer:
        """With `resume`, carry on from what an interrupted writer of this key left."""

    def flush(self, keys: Iterable[str]) -> None:
        """Make committed objects survive a power cut."""

    def thaw(self, key: str) -> int | None:
        """Ask for a cold object back. The most hours it should take; None if it can be read."""
