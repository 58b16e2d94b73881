"""Short-lived objects under keys of their own, removed with their versions if that is allowed."""

import uuid
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime, timedelta
from email.utils import parsedate_to_datetime
from functools import partial
from urllib.parse import quote

from ckptflow.errors import AccessDeniedError, DamagedObjectError, StoreError
from ckptflow.stores.keys import SCRATCH
from ckptflow.stores.parallel import side_by_side
from ckptflow.stores.s3.client import Reply, S3Client
from ckptflow.stores.s3.errors import GarbledError, RefusedError
from ckptflow.stores.s3.listing import delete_key
from ckptflow.stores.s3.route import Body

_ABANDONED = timedelta(hours=1)


def new_key() -> str:
    return f"{SCRATCH}-{uuid.uuid4().hex}"


class Scratch:
    def __init__(self, client: S3Client) -> None:
        self._client = client
        self._versions: dict[str, list[str]] = {}  # of each key that may exist

    def __enter__(self) -> "Scratch":
        return self

    def __exit__(self, *_: object) -> None:
        # Failures are dropped: an archive may well forbid deleting.
        side_by_side(*(partial(self.remove, key) for key in self._versions))

    def put(self, key: str, headers: Mapping[str, str], body: Body) -> Reply:
        """One attempt."""
        is_new = key not in self._versions
        self._versions.setdefault(key, [])
        try:
            reply = self._client.request("PUT", key, headers, body)
        except (AccessDeniedError, GarbledError, RefusedError):
            if is_new:  # deleting what is not there would leave a marker in a versioned bucket
                del self._versions[key]
            raise
        self.note(key, reply.version)
        return reply

    def note(self, key: str, version: str | None) -> None:
        self._versions.setdefault(key, []).extend([version] if version else [])

    def adopt_leftovers(self) -> None:
        """Those of killed processes, as the first contact listed them."""
        listing = self._client.first_listing
        with suppress(KeyError, ValueError, TypeError):
            now = parsedate_to_datetime(listing["ResponseMetadata"]["HTTPHeaders"]["date"])
            for item in listing.get("Contents", ()):
                key = item["Key"].removeprefix(self._client.prefix)
                age = now - datetime.fromisoformat(item["LastModified"])
                if key.startswith(SCRATCH) and age > _ABANDONED:
                    self.note(key, None)

    def remove(self, key: str) -> None:
        if not self._remove_versions(key):
            delete_key(self._client, key)
        self._versions.pop(key, None)

    def _remove_versions(self, key: str) -> bool:
        """Whether the object is gone with them."""
        if versions := self._versions.get(key):
            try:
                for version in versions:
                    delete_key(self._client, key, f"?versionId={quote(version, safe='')}")
                self._client.request("HEAD", key, {})  # a lost reply hides a version
            except StoreError as error:
                return isinstance(error, DamagedObjectError)
        return False
