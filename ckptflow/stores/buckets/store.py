"""A store in a bucket of any cloud: its retries, its locks and its checked listings."""

import math
import time
from collections.abc import Callable, Generator, Iterable
from contextlib import AbstractContextManager
from functools import partial
from io import BytesIO
from typing import BinaryIO

from ckptflow.errors import ColdObjectError, DamagedObjectError
from ckptflow.model.access import Access
from ckptflow.stores.base import Head, Lock, Permissions, Writer
from ckptflow.stores.buckets.base import Bucket, Object
from ckptflow.stores.buckets.errors import GarbledError
from ckptflow.stores.buckets.lease import leased
from ckptflow.stores.damage import garbled
from ckptflow.stores.keys import SCRATCH, checked_key, checked_prefix, is_key, lock_key
from ckptflow.stores.parallel import SharedCall, in_parallel

_DELETES_PER_CALL = 1000
_DATA_DAYS = 7  # for which a thawed copy lasts
# Records are small and always needed. They are not copied back to a warm class: such a write
# could bring back a manifest that was being deleted.
_RECORD_DAYS = 365


class BucketStore:
    permissions = Permissions()

    def __init__(self, root: str, bucket: Bucket) -> None:
        self._root, self.bucket = root, bucket
        self.traits, self.retries = bucket.traits, bucket.retries
        self.before_write: Callable[[], None] = lambda: None
        self._reach = SharedCall(self._list_scratch)
        self._thaw_records = SharedCall(self._thaw_all_records)
        self._thawing_until, self._thaw_hours = -math.inf, 0

    def uri(self, key: str = "") -> str:
        return f"{self._root}/{key}" if key else self._root

    def reach(self) -> None:
        if failure := self.retries.gave_up_on:
            raise failure  # every request so far was such an attempt
        self._reach()

    def list(self, prefix: str, *, glance: bool = False) -> dict[str, int]:
        """A listing has no checksum, so where TLS does not protect it, it is asked for again."""

        def once() -> dict[str, int]:
            return {each.key: each.size for each in self._objects(checked_prefix(prefix))}

        first = once()
        if glance or self.bucket.is_encrypted or (second := once()) == first:
            return first
        # Damage, or someone is writing. Either way, what stayed put is right in two of three.
        third, sizes = once(), {}
        for key in sorted(first.keys() | second.keys()):
            seen = [listing[key] for listing in (third, second, first) if key in listing]
            if len(seen) > 1:
                sizes[key] = max(seen, key=seen.count)
        return sizes

    def head(self, key: str) -> Head | None:
        try:
            found = self.retries(partial(self.bucket.head, checked_key(key)))
        except DamagedObjectError:
            return None
        return Head(found.size, found.checksum, found.etag or None, found.is_cold)

    def age(self, key: str) -> float:
        fetched = self.fetch(key)
        return (fetched and fetched[0].age) or 0

    def get(self, key: str) -> bytes | None:
        fetched = self.fetch(key, dated=False)
        return fetched[1] if fetched else None

    def fetch(self, key: str, *, dated: bool = True) -> tuple[Object, bytes] | None:
        try:
            return self.retries(partial(self.bucket.get, checked_key(key), dated=dated))
        except DamagedObjectError as error:
            if error.kind != "missing_file":
                raise
            return None
        except GarbledError:
            raise garbled(self.uri(key)) from None
        except ColdObjectError:
            raise self._frozen(key) from None

    def put(self, key: str, data: bytes | BinaryIO, access: Access | None = None) -> None:
        self.before_write()
        self.write(checked_key(key), data)

    def write(self, key: str, data: bytes | BinaryIO, etag: str | None = None) -> None:
        file = BytesIO(data) if isinstance(data, bytes) else data

        def attempt() -> None:
            file.seek(0)
            self.bucket.put(key, file, etag)

        self.retries.writing(key, attempt)

    def delete(self, keys: Iterable[str]) -> None:
        if checked := [checked_key(key) for key in keys]:
            self.before_write()
        for start in range(0, len(checked), _DELETES_PER_CALL):
            self.retries(partial(self.bucket.delete, checked[start : start + _DELETES_PER_CALL]))

    def lock(self, name: str, timeout: float) -> AbstractContextManager[Lock]:
        self.before_write()
        return leased(self, lock_key(name), timeout)

    def read(
        self, key: str, start: int, size: int, chunk_size: int, *, uncached: bool = False
    ) -> Generator[bytes]:
        def read_from(at: int) -> Generator[bytes]:
            return self.bucket.read(checked_key(key), at, start + size, chunk_size)

        return self.retries.reading(read_from, start, start + size)

    def writer(
        self,
        key: str,
        parts: int,
        *,
        storage_class: str | None = None,
        resume: bool = False,
        access: Access | None = None,
    ) -> Writer:
        self.before_write()
        return self.bucket.writer(checked_key(key), parts, storage_class, resume)

    def flush(self, keys: Iterable[str]) -> None:
        """An object is durable once the store has acknowledged it."""

    def abort_uploads(self, prefix: str, known: Iterable[str] = ()) -> None:
        self.before_write()
        inside = [checked_key(key) for key in known if key.startswith(prefix)]
        self.bucket.abort_uploads(checked_prefix(prefix), inside)

    def thaw(self, key: str) -> int | None:
        return self.bucket.thaw(key, _DATA_DAYS)

    def _objects(self, prefix: str) -> Generator[Object]:
        token = None
        while True:
            objects, _, token = self.retries(partial(self.bucket.list, prefix, token=token))
            # Consoles and other tools leave "folder/" markers, which are no objects of ours.
            yield from (each for each in objects if is_key(each.key))
            if not token:
                return

    def _list_scratch(self) -> None:
        self.retries.is_answering = False
        self.retries(partial(self.bucket.list, SCRATCH))

    def _frozen(self, key: str) -> ColdObjectError:
        """All frozen records are asked for at once: found one by one, each would take hours."""
        if time.monotonic() > self._thawing_until:
            self._thaw_hours = self._thaw_records()
            self._thawing_until = time.monotonic() + 3600
        hours = max(self._thaw_hours, self.bucket.thaw(key, _RECORD_DAYS) or 1)
        return ColdObjectError(
            f"{self.uri(key)} is in cold storage. The thaw of all such records has been requested: "
            f"run the same command again in {hours} hours. Limit the bucket's lifecycle rule to "
            "checkpoint data, which on S3 carries the tags under [s3].",
            way_on="again",
        )

    def _thaw_all_records(self) -> int:
        keys = [o.key for o in self._objects("") if o.is_cold and "/_data/" not in o.key]
        hours = in_parallel(lambda key: self.bucket.thaw(key, _RECORD_DAYS), keys)
        return max(filter(None, hours), default=0)
