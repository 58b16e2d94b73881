"""What a bucket's source asks of a store, in terms that need no boto3."""

from collections.abc import Iterator, Sequence
from hashlib import blake2b
from typing import NamedTuple, Protocol

from ckptflow.model.checkpoints import ChangeToken


class Access(NamedTuple):
    endpoint: str | None  # None: as for the archive, or as the profile says
    profile: str | None
    timeout: float
    requester_pays: bool


class Object(NamedTuple):
    key: str
    size: int
    mtime_ns: int
    etag: str

    @property
    def token(self) -> ChangeToken:
        """The time alone would miss a second write within the same second."""
        digest = blake2b(self.etag.encode(), digest_size=8).digest()
        return self.mtime_ns, int.from_bytes(digest) >> 1


class Listed(NamedTuple):
    objects: list[Object]
    folders: list[str]  # of a listing of one level; each ends in a slash


class ReplacedError(OSError):
    """The object is no longer the one that was listed."""


class Objects(Protocol):
    """An `OSError` concerns one object. A store that fails as a whole raises `StoreError`."""

    def list(self, prefix: str, *, one_level: bool = False, skip: Sequence[str] = ()) -> Listed:
        """Keys that start with one of `skip` are left out, and not paged through."""

    def read(self, seen: Object, start: int, end: int, chunk_size: int) -> Iterator[bytes]:
        """Full chunks and then the rest, all of the object as it was seen."""

    def put(self, key: str, data: bytes) -> None: ...

    def delete(self, seen: Object) -> None:
        """Unless it was replaced. One that is absent counts as deleted."""
