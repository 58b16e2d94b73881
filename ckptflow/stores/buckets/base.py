"""All that differs between clouds. Archives, catalogs and sources use the same `Bucket`.

Keys lie below the bucket's `prefix`, and methods are called from several threads. Failures are
those of `buckets/errors.py`, or `damage.missing` and `damage.truncated` for an object that is
absent or too short. No message holds an endpoint or a credential.
"""

from collections.abc import Generator, Iterable, Iterator, Sequence
from hashlib import blake2b
from typing import TYPE_CHECKING, BinaryIO, NamedTuple, Protocol

from ckptflow.model.checkpoints import ChangeToken
from ckptflow.stores.diagnosis import Check
from ckptflow.stores.traits import Traits

if TYPE_CHECKING:  # `latest` starts without them
    from ckptflow.stores.base import Writer
    from ckptflow.stores.buckets.retries import Retries

ABSENT = ""  # as the ETag of a condition: there must be no such object


class Object(NamedTuple):
    key: str
    size: int
    mtime_ns: int
    etag: str  # without quotes. It changes whenever the bytes do; on GCS it is the generation.
    is_cold: bool = False  # it needs a thaw, or will again; in a listing, it may
    checksum: str | None = None  # from `head`, in the form of `checksums.object_checksum`
    age: float | None = None  # from `get`: seconds since it was written, by the store's clock

    @property
    def token(self) -> ChangeToken:
        """The time alone would miss a second write within the same second."""
        digest = blake2b(self.etag.encode(), digest_size=8).digest()
        return self.mtime_ns, int.from_bytes(digest) >> 1


class Page(NamedTuple):
    objects: list[Object]  # by key, and with consoles' "folder/" markers
    folders: list[str]  # of a listing of one level; each ends in a slash
    token: str | None  # for the next page


class Bucket(Protocol):
    """Nothing is asked of the cloud, not even credentials, until a method needs it."""

    retries: "Retries"

    @property
    def traits(self) -> Traits: ...

    @property
    def is_encrypted(self) -> bool:
        """Whether TLS protects replies that have no checksum. Ask after a request."""

    # One attempt each: the caller retries.

    def list(
        self, prefix: str, *, one_level: bool = False, after: str = "", token: str | None = None
    ) -> Page:
        """`prefix` may end anywhere. Keys up to `after` may be left out."""

    def head(self, key: str) -> Object: ...

    def get(self, key: str, *, dated: bool = True) -> tuple[Object, bytes]:
        """A small object, checked against damage in transit. Its times may cost a request."""

    def read(
        self, key: str, start: int, end: int, chunk_size: int, etag: str | None = None
    ) -> Generator[bytes]:
        """A range that is not empty, unchecked, in full chunks and then the rest."""

    def put(self, key: str, data: BinaryIO, etag: str | None = None) -> None:
        """All of `data`, checked in transit. `ConditionError` unless it finds that ETag."""

    def delete(self, keys: Sequence[str], etag: str | None = None) -> None:
        """Up to 1,000 keys, or one with an ETag. Absent keys count as deleted."""

    # Several requests each, which they make through `retries`.

    def writer(self, key: str, parts: int, storage_class: str | None, resume: bool) -> "Writer": ...

    def abort_uploads(self, prefix: str, known: Iterable[str]) -> None:
        """As `Store.abort_uploads`."""

    def thaw(self, key: str, days: int) -> int | None:
        """As `Store.thaw`. `days` is how long a thawed copy should last, where they run out."""

    def diagnose(self, storage_class: str | None) -> Iterator[Check]:
        """For `doctor`: "uploads", "versioning" and "lifecycle". The other checks are shared."""
