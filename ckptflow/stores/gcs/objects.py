"""Single requests to Google Cloud Storage. An object's generation serves as its ETag."""

import base64
import io
import math
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from email.utils import parsedate_to_datetime
from functools import reduce
from http.client import HTTPException
from typing import Any, BinaryIO

import google_crc32c
import requests
import urllib3
from google.api_core.exceptions import GoogleAPICallError
from google.auth import exceptions as auth
from google.cloud.storage import Blob
from google.cloud.storage.exceptions import DataCorruption

from ckptflow.errors import AccessDeniedError, DamagedObjectError, StoreError, TransientStoreError
from ckptflow.settings import S3Options
from ckptflow.stores import damage
from ckptflow.stores.buckets.base import Object, Page
from ckptflow.stores.buckets.errors import (
    ConditionError,
    ForbiddenError,
    GarbledError,
    credentials_outage,
)
from ckptflow.stores.buckets.sdk_bucket import SdkBucket
from ckptflow.stores.gcs.clients import Clients, clients
from ckptflow.stores.keys import SCRATCH
from ckptflow.stores.spilling import chunks_of

UPLOADS = ".ckptflow-uploads/"  # where the parts of unfinished uploads lie
_CLOCK_SECONDS = 600
_LISTED = "items(name,size,generation,timeCreated),prefixes,nextPageToken"
_LOG_IN = "Set GOOGLE_APPLICATION_CREDENTIALS, or run `gcloud auth application-default login`."


class GcsObjects(SdkBucket):
    scheme = "gs"
    endpoint_variable = "STORAGE_EMULATOR_HOST"
    storage_classes = ("STANDARD", "NEARLINE", "COLDLINE", "ARCHIVE")

    def __init__(self, name: str, prefix: str, options: S3Options) -> None:
        super().__init__(name, prefix, options)
        self._clients: Clients | None = None
        self._process = 0
        self.traits.lists_from_any_key = True
        self._told = (-math.inf, 0.0)  # when the store last told its time, and that time

    @property
    def is_encrypted(self) -> bool:
        return bool(self._clients and self._clients.is_encrypted)

    def list(
        self, prefix: str, *, one_level: bool = False, after: str = "", token: str | None = None
    ) -> Page:
        """Without the parts of unfinished uploads, unless it is asked for them."""
        hidden = () if prefix.startswith(UPLOADS) else UPLOADS
        with self.opened("list", prefix) as bucket:
            found = bucket.list_blobs(
                prefix=self.prefix + prefix,
                delimiter="/" if one_level else None,
                start_offset=self.prefix + after if after else None,
                page_token=token,
                fields=_LISTED,
                **self.once(),
            )
            objects = [self._described(blob) for blob in next(found.pages)]
        folders = sorted(each.removeprefix(self.prefix) for each in found.prefixes)
        return Page(
            [each for each in objects if not each.key.startswith(hidden)],
            [each for each in folders if not each.startswith(hidden)],
            found.next_page_token,
        )

    def head(self, key: str) -> Object:
        with self.explained("read", key):
            return self._described(self.properties(key))

    def get(self, key: str, *, dated: bool = True) -> tuple[Object, bytes]:
        with self.opened("read", key) as bucket:
            blob = bucket.blob(self.prefix + key)
            data = blob.download_as_bytes(raw_download=True, checksum="crc32c", **self.once())
        # The SDK tells no time of a download. What was replaced just now has no age.
        found = Object(key, len(data), 0, self.generation(blob))
        with suppress(DamagedObjectError):
            if dated and (now := self.head(key)).etag == found.etag:
                found = now._replace(age=max(0, self._now() - now.mtime_ns / 1e9))
        return found, data

    def upload(self, key: str, data: BinaryIO, etag: str | None, storage_class: str | None) -> str:
        crc32c: int = reduce(google_crc32c.extend, chunks_of(data), 0)
        size = data.seek(0, io.SEEK_END)
        with self.opened("write", key) as bucket:
            blob = bucket.blob(self.prefix + key)
            blob.crc32c = base64.b64encode(crc32c.to_bytes(4)).decode()  # for the store to verify
            if storage_class:
                blob.storage_class = storage_class
            blob.upload_from_file(
                data, rewind=True, size=size, checksum=None, **_on(etag), **self.once()
            )
            return self.generation(blob)

    def is_versioned(self) -> bool:
        with suppress(StoreError):  # it only words a message
            return bool((settings := self.settings()) and settings.versioning_enabled)
        return False

    def settings(self) -> Any:
        """The SDK's bucket with its properties; None if they may not be read."""

        def attempt() -> Any:
            with self.opened("read the settings of", "") as bucket:
                bucket.reload(**self.once())
                return bucket

        with suppress(AccessDeniedError):
            return self.retries(attempt)
        return None

    def properties(self, key: str) -> Blob:
        with self.opened("read", key) as bucket:
            blob = bucket.blob(self.prefix + key)
            blob.reload(**self.once())
            return blob

    @contextmanager
    def opened(self, action: str, key: str) -> Iterator[Any]:
        """The SDK's bucket, for one request. `action` and `key` are for the error message."""
        with self.explained(action, key):
            if not self._clients or self._process != os.getpid():
                self._clients, self._process = clients(), os.getpid()
            with self._clients.borrowed() as client:
                yield client.bucket(self.name)

    def generation(self, blob: Blob) -> str:
        """A reply without one is not the store's, and has no checksum either."""
        if blob.generation is None:
            raise self._senseless()
        return str(blob.generation)

    def once(self) -> dict[str, Any]:
        return {"timeout": self.timeouts(), "retry": None}

    def _download(self, key: str, start: int, end: int, etag: str | None) -> bytes:
        with self.opened("read", key) as bucket:
            data: bytes = bucket.blob(self.prefix + key).download_as_bytes(
                start=start,
                end=end - 1,
                raw_download=True,
                single_shot_download=True,
                checksum=None,
                **_on(etag),
                **self.once(),
            )
            return data

    def _delete(self, key: str, etag: str | None) -> None:
        with self.opened("delete", key) as bucket:
            bucket.delete_blob(self.prefix + key, **_on(etag), **self.once())

    def _now(self) -> float:
        """By the store's clock, which the SDK shows only with a failure."""
        if time.monotonic() - self._told[0] > _CLOCK_SECONDS:
            with suppress(DamagedObjectError):
                self.properties(f"{SCRATCH}-never")
        then, told = self._told
        return told + time.monotonic() - then if told else 0

    def _described(self, blob: Blob) -> Object:
        if blob.time_created is None:
            raise self._senseless()
        mtime_ns = round(blob.time_created.timestamp() * 1e3) * 10**6
        key = blob.name.removeprefix(self.prefix)
        return Object(key, blob.size or 0, mtime_ns, self.generation(blob))

    def _senseless(self) -> StoreError:
        return TransientStoreError(
            f"Cannot read {self.uri()}: the replies make no sense. Check the network."
        )

    def _meaning(self, action: str, key: str, error: Exception) -> Exception:
        failure = f"Cannot {action} {self.uri(key)}:"
        if isinstance(error, GoogleAPICallError) and error.response is not None:
            return self._from_reply(action, key, error.response)
        if isinstance(error, DataCorruption):
            return GarbledError(f"{failure} the data was damaged on the way. Run again.")
        if isinstance(error, auth.GoogleAuthError):
            if self._was_opened() or error.retryable or isinstance(error, auth.TransportError):
                return credentials_outage(action, self.uri(key))
            return AccessDeniedError(f"{failure} no usable credentials were found. {_LOG_IN}")
        if isinstance(error, requests.RequestException) and isinstance(error, ValueError):
            if isinstance(error, requests.JSONDecodeError):
                return self._senseless()
            return StoreError(
                f"{failure} the endpoint is not a valid URL. "
                "Set STORAGE_EMULATOR_HOST to the form http://host:port."
            )
        if isinstance(error, OSError | urllib3.exceptions.HTTPError | HTTPException):
            return self._from_network(failure, error)
        # The SDK takes the fields of a reply on trust.
        is_unforeseen = isinstance(error, ValueError | KeyError | AttributeError)
        return self._senseless() if is_unforeseen else error

    def _from_reply(self, action: str, key: str, reply: requests.Response) -> StoreError:
        uri, status = self.uri(key), reply.status_code
        failure, text = f"Cannot {action} {uri}:", _text_of(reply)
        said = f"{status}: {text}".rstrip(":. ")
        if status == 404 and action in ("list", "read the settings of"):
            if "bucket" in text.lower() or text == "Not Found":
                return StoreError(
                    f"{failure} the bucket does not exist. Create it, or check its name."
                )
        elif status == 404 and self._is_absent(key, text) and action != "write":
            with suppress(KeyError, ValueError):
                date = parsedate_to_datetime(reply.headers["date"])
                self._told = (time.monotonic(), date.timestamp())
            return damage.missing(uri)
        if status in (400, 412) and "crc32c" in text.lower():
            return GarbledError(f"{failure} the data was damaged on the way. Run again.")
        if status == 412:
            return ConditionError(f"{failure} it has changed meanwhile.", status)
        if status == 416:
            return damage.truncated(uri)
        if status == 401:
            return AccessDeniedError(f"{failure} the credentials are wrong or expired. {_LOG_IN}")
        if status == 403:
            return ForbiddenError(
                f"{failure} access was denied ({said}). Check the bucket's policy: writing takes "
                "roles/storage.objectUser, and reading roles/storage.objectViewer."
            )
        # An upload's session can be gone, and the next attempt opens another.
        return self._from_status(failure, 503 if status == 410 else status, "", said)

    def _is_absent(self, key: str, said: str) -> bool:
        """A listing tells a missing bucket, or a stranger's 404, from a missing object."""
        if said.startswith("No such object"):
            return True
        return all(each.key != key for each in self.list(key, one_level=True).objects)


def _on(etag: str | None) -> dict[str, int]:
    return {} if etag is None else {"if_generation_match": int(etag or 0)}


def _text_of(reply: requests.Response) -> str:
    """Downloads fail in plain text, and all else in JSON."""
    text = reply.text
    with suppress(ValueError, KeyError, TypeError):
        text = str(reply.json()["error"]["message"])
    return "" if text.startswith("<") else " ".join(re.sub(r"\S+://\S+", "", text).split())[:300]
