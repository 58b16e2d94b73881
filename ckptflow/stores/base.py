"""The interface that a folder and a bucket both implement. Keys are relative POSIX paths.

Every method may be called from several threads, and again after a failure. Errors are
`StoreError`s that name the object; transient ones were already retried.
"""

from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import BinaryIO, NamedTuple, Protocol

from ckptflow.model.access import Access
from ckptflow.stores.traits import Traits

COLD_CLASSES = ("GLACIER", "DEEP_ARCHIVE", "Archive")  # Google's ARCHIVE needs no thaw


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

    etag: str | None  # of the committed object, if the store has verified each part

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


class Permissions:
    """Who can read what. In a bucket, one policy decides for all objects."""

    def access(self, key: str) -> Access | None:
        """Whom an object or a prefix keeps out. None if the store has one policy for all."""
        return None

    def readers(self, key: str) -> Access | None:
        """As `access`, with every folder above the object. None also if it is not there."""
        return None

    def owner(self, key: str) -> int | None:
        """The user whose object or prefix it is, if the store knows users."""
        return None

    def set_owner(self, key: str, owner: int) -> None:
        """If this process is root's, and the object is there."""

    def shuts_out(self, prefix: str, access: Access, source: str) -> bool:
        """Whether the prefix is another user's, who could not read such copies of `source`."""
        return False

    def restrict(self, key: str, access: Access, *, make: bool = False) -> None:
        """Close an object or a prefix to others, and with `make` also a prefix that is to come."""

    def is_closed(self, key: str) -> bool:
        """Whether an object or a prefix is known to be another user's private one."""
        return False


class Store(Protocol):
    before_write: Callable[[], None]  # runs before anything is stored, deleted or locked

    @property
    def traits(self) -> Traits: ...

    @property
    def permissions(self) -> Permissions: ...

    def uri(self, key: str = "") -> str:
        """An absolute path, or a URI such as s3://bucket/key."""

    def reach(self) -> None:
        """Raise within seconds if the store as a whole is out of order."""

    def list(self, prefix: str, *, glance: bool = False) -> dict[str, int]:
        """The size of every object below a prefix that ends in a slash, by key.

        A `glance` is unchecked. It proves something only if it is just what was expected.
        """

    def head(self, key: str) -> Head | None:
        """None if the object does not exist."""

    def age(self, key: str) -> float:
        """Seconds since a small object was written, by the store's own clock; 0 if it is absent."""

    def get(self, key: str) -> bytes | None:
        """A small object, checked against damage in transit; None if it does not exist."""

    def put(self, key: str, data: bytes | BinaryIO, access: Access | None = None) -> None:
        """Write an object durably. Readers see the old content or the new, never a part.

        Without an `access`, what lies in a run's folder is as open as that is.
        """

    def delete(self, keys: Iterable[str]) -> None:
        """Absent keys count as deleted."""

    def lock(self, name: str, timeout: float) -> AbstractContextManager[Lock]:
        """Exclude other threads, processes and hosts. A killed holder does not keep it."""

    # The rest serves the transfers in ckptflow.transfer.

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

    def abort_uploads(self, prefix: str, known: Iterable[str] = ()) -> None:
        """Drop what interrupted writes left below a prefix.

        `known` names keys that may have been in progress: not every store can search by prefix.
        """

    def thaw(self, key: str) -> int | None:
        """Ask for a cold object back. The most hours it should take; None if it can be read."""
