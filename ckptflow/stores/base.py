"""The interface that a folder and S3 both implement. Keys are relative POSIX paths.

Every method may be called from several threads, and again after a failure. Errors are
`StoreError`s that name the object; transient ones were already retried.
"""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Protocol


class Lock(Protocol):
    def check(self) -> None:
        """Raise `LockError` unless the lock is still held. Call it before each commit."""


class Store(Protocol):
    def uri(self, key: str = "") -> str:
        """An absolute path, or s3://bucket/key."""

    def get(self, key: str) -> bytes | None:
        """A small object, checked against damage in transit; None if it does not exist."""

    def put(self, key: str, data: bytes) -> None:
        """Write a small object durably. Readers see the old content or the new, never a part."""

    def list(self, prefix: str) -> dict[str, int]:
        """The size of every object below a prefix that ends in a slash, by key."""

    def delete(self, keys: Iterable[str]) -> None:
        """Absent keys count as deleted."""

    def lock(self, name: str, timeout: float) -> AbstractContextManager[Lock]:
        """Exclude other threads, processes and hosts. A killed holder does not keep it."""

    def abort_uploads(self, prefix: str, keep: Iterable[str] = ()) -> None:
        """Drop what interrupted writes left below a prefix, except for the keys in `keep`."""
