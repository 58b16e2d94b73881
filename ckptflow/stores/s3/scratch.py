"""The short-lived objects of a trial."""

from collections.abc import Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from functools import partial

from ckptflow.errors import AccessDeniedError, StoreError
from ckptflow.stores.buckets.errors import GarbledError, RefusedError
from ckptflow.stores.keys import SCRATCH
from ckptflow.stores.parallel import side_by_side
from ckptflow.stores.s3.client import Reply, S3Client
from ckptflow.stores.s3.deleting import delete_key
from ckptflow.stores.s3.listing import page_in
from ckptflow.stores.s3.route import Body

_ABANDONED = 3600  # seconds


class Scratch:
    def __init__(self, client: S3Client) -> None:
        self._client = client
        self._keys: set[str] = set()  # those that may exist

    def __enter__(self) -> "Scratch":
        return self

    def __exit__(self, *_: object) -> None:
        # Failures are dropped: an archive may well forbid deleting.
        side_by_side(*(partial(delete_key, self._client, key) for key in self._keys))

    def put(self, key: str, headers: Mapping[str, str], body: Body) -> Reply:
        """One attempt."""
        is_new = key not in self._keys
        self._keys.add(key)
        try:
            with self._client.retries.pace.writing(key):
                return self._client.request("PUT", key, headers, body)
        except (AccessDeniedError, GarbledError, RefusedError):
            if is_new:  # deleting what is not there would leave a marker in a versioned bucket
                self._keys.remove(key)
            raise

    def adopt_leftovers(self) -> None:
        """Those of killed processes."""
        with suppress(StoreError, KeyError, ValueError):
            reply = self._client.list(SCRATCH, {"max-keys": "100"})
            old = parsedate_to_datetime(reply.headers["date"]).timestamp() - _ABANDONED
            found = page_in(reply, self._client, SCRATCH).objects
            self._keys.update(
                each.key
                for each in found
                if each.key.startswith(SCRATCH) and each.mtime_ns < old * 1e9
            )
