"""The requests to a source's bucket. Each names the ETag that it expects."""

import errno
import functools
import os
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from io import BytesIO

from ckptflow.errors import ColdObjectError, DamagedObjectError
from ckptflow.settings import S3Options
from ckptflow.sources.objects import Access, ReplacedError
from ckptflow.sources.uris import uri_of
from ckptflow.stores.buckets.base import Bucket, Object, Page
from ckptflow.stores.buckets.errors import ConditionError, ForbiddenError
from ckptflow.stores.locations import bucket_class


@functools.lru_cache(maxsize=16)
def _bucket(root: str, access: Access, process: int, variables: object) -> Bucket:
    """A forked process must not share its parent's connections."""
    scheme, _, name = root.partition("://")
    options = S3Options(timeout=access.timeout, requester_pays=access.requester_pays)
    if scheme != "s3":
        return bucket_class(scheme)(name, "", options)
    from ckptflow.stores.s3.bucket import S3Bucket
    from ckptflow.stores.s3.client import Login

    return S3Bucket(name, "", options, Login(access.endpoint, access.profile))


class Requests:
    """An `OSError` concerns one object. A store that fails as a whole raises `StoreError`."""

    def __init__(self, root: str, access: Access) -> None:
        self._root = root
        self._bucket = _bucket(root, access, os.getpid(), frozenset(os.environ.items()))
        self._retries = self._bucket.retries

    def list(self, prefix: str, *, one_level: bool = False, skip: Sequence[str] = ()) -> Page:
        """Keys that start with one of `skip` are left out, and if possible not paged through."""
        listed, skipped, after, token = Page([], [], None), tuple(skip), "", None
        while True:
            ask = partial(self._bucket.list, prefix, one_level=one_level, after=after, token=token)
            with self._of_one_object("list", prefix):
                objects, folders, token = self._retries(ask)
            listed.objects.extend(each for each in objects if not each.key.startswith(skipped))
            listed.folders.extend(each for each in folders if not each.startswith(skipped))
            if not token:
                return listed
            last = objects[-1].key if objects and not one_level else ""
            inside = min((each for each in skipped if last.startswith(each)), default=None)
            past = f"{inside}\U0010ffff" if inside else ""
            if self._bucket.traits.lists_from_any_key and max(last, after) < past:
                after, token = past, None

    def find(self, key: str) -> Object | None:
        """By a listing, since a HEAD tells the time less exactly."""
        return next((o for o in self.list(key, one_level=True).objects if o.key == key), None)

    def get(self, seen: Object) -> bytes:
        return b"".join(self.read(seen, 0, seen.size, seen.size))

    def read(self, seen: Object, start: int, end: int, chunk_size: int) -> Iterator[bytes]:
        """Full chunks and then the rest, all of the object as it was seen."""

        def read_from(at: int) -> Generator[bytes]:
            return self._bucket.read(seen.key, at, end, chunk_size, seen.etag)

        with self._of_one_object("read", seen.key):
            yield from self._retries.reading(read_from, start, end)

    def put(self, key: str, data: bytes) -> None:
        with self._of_one_object("write", key):
            self._retries.writing(key, lambda: self._bucket.put(key, BytesIO(data)))

    def delete(self, seen: Object) -> None:
        """Unless it was replaced. One that is absent counts as deleted."""

        def attempt() -> None:
            # Many stores ignore the condition, and none has one on the time.
            now = self._bucket.head(seen.key)
            if now.mtime_ns >= seen.mtime_ns + 10**9 or now.etag != seen.etag:
                raise ConditionError(seen.key)
            self._bucket.delete([seen.key], seen.etag)

        with suppress(FileNotFoundError), self._of_one_object("delete", seen.key):
            self._retries(attempt)

    @contextmanager
    def _of_one_object(self, action: str, key: str) -> Iterator[None]:
        """An outage is no `OSError`, or sound saves would pass for unreadable ones."""
        uri = uri_of(self._root, key)
        try:
            key.encode()
            yield
        except UnicodeEncodeError:
            raise FileNotFoundError(errno.ENOENT, "a bucket only has names in UTF-8", uri) from None
        except ForbiddenError:
            raise PermissionError(errno.EACCES, f"access to {action} it was denied", uri) from None
        except ColdObjectError:
            raise OSError(errno.EIO, "it is in cold storage", uri) from None
        except (ConditionError, DamagedObjectError) as error:
            if action == "list":
                raise
            if isinstance(error, DamagedObjectError) and error.kind == "missing_file":
                raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), uri) from None
            raise ReplacedError(errno.ESTALE, "it was replaced", uri) from None
