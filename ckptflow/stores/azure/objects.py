"""Single requests to a container of Azure Blob Storage."""

import os
import re
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from email.utils import parsedate_to_datetime
from http.client import HTTPException
from typing import Any, BinaryIO

import urllib3
from azure.core import MatchConditions
from azure.core.exceptions import AzureError, DeserializationError, HttpResponseError
from azure.storage.blob import (
    BlobClient,
    BlobPrefix,
    BlobProperties,
    BlobServiceClient,
    ContainerClient,
    ContentSettings,
    StandardBlobTier,
)

from ckptflow.errors import (
    AccessDeniedError,
    ColdObjectError,
    DamagedObjectError,
    StoreError,
    TransientStoreError,
)
from ckptflow.settings import S3Options
from ckptflow.stores import damage
from ckptflow.stores.azure import clients
from ckptflow.stores.buckets.base import ABSENT, Object, Page
from ckptflow.stores.buckets.errors import (
    ConditionError,
    ForbiddenError,
    GarbledError,
    ThrottledError,
    credentials_outage,
)
from ckptflow.stores.buckets.sdk_bucket import SdkBucket
from ckptflow.stores.checksums import md5
from ckptflow.stores.spilling import sums_of

_CREDENTIALS = "AZURE_STORAGE_CONNECTION_STRING, AZURE_STORAGE_KEY or AZURE_STORAGE_SAS_TOKEN"


class AzureObjects(SdkBucket):
    scheme = "az"
    endpoint_variable = "AZURE_STORAGE_ACCOUNT or the connection string"
    storage_classes = ("Hot", "Cool", "Cold", "Archive")

    def __init__(self, name: str, prefix: str, options: S3Options) -> None:
        super().__init__(name, prefix, options)
        self.saw_versions = False
        self._service: BlobServiceClient | None = None
        self._process = 0

    @property
    def is_encrypted(self) -> bool:
        return bool(self._service and self._service.url.startswith("https:"))

    def list(
        self, prefix: str, *, one_level: bool = False, after: str = "", token: str | None = None
    ) -> Page:
        with self.explained("list", prefix):
            container = self.container()
            ask: Any = container.walk_blobs if one_level else container.list_blobs
            pages = ask(self.prefix + prefix or None, ["metadata"], **self.once()).by_page(token)
            found = [*next(pages)]
            blobs = [each for each in found if not isinstance(each, BlobPrefix)]
            objects = [self._described(each) for each in blobs if not _is_folder(each)]
        folders = [each.name for each in found if isinstance(each, BlobPrefix)]
        folders = sorted(each.removeprefix(self.prefix) for each in folders)
        return Page(sorted(objects), folders, pages.continuation_token or None)

    def head(self, key: str) -> Object:
        with self.explained("read", key):
            return self._file(key, self.properties(key))

    def get(self, key: str, *, dated: bool = True) -> tuple[Object, bytes]:
        replies: deque[Any] = deque(maxlen=1)
        try:
            with self.opened("read", key) as blob:
                download = blob.download_blob(
                    decompress=False,
                    raw_response_hook=replies.append,
                    **self.once(),
                )
                data, properties = download.readall(), download.properties
                found = self._file(key, properties)
                now = parsedate_to_datetime(replies[0].http_response.headers["date"])
        except ConditionError as error:  # between the requests for a large one
            raise TransientStoreError(str(error)) from None
        stored = properties.content_settings.content_md5  # all that `put` wrote has one
        if stored and stored != md5(data).digest():
            raise GarbledError(
                f"Cannot read {self.uri(key)}: it does not match its checksum. Run again."
            )
        return found._replace(age=now.timestamp() - found.mtime_ns / 1e9), data

    def upload(self, key: str, data: BinaryIO, etag: str | None, storage_class: str | None) -> str:
        size, _, digest = sums_of(data)
        data.seek(0)
        try:
            with self.opened("write", key) as blob:
                reply = blob.upload_blob(
                    data,
                    length=size,
                    overwrite=True,
                    validate_content=True,
                    content_settings=ContentSettings(content_md5=bytearray(digest)),
                    standard_blob_tier=StandardBlobTier(storage_class) if storage_class else None,
                    **_on(etag),
                    **self.once(),
                )
        except DamagedObjectError:
            raise ConditionError(f"Cannot write {self.uri(key)}: it has gone.", 412) from None
        return str(reply["etag"]).strip('"')

    def stored_as(self, key: str) -> str:
        return "/".join(part.rstrip(".") for part in key.replace("\\", "/").split("/"))

    def is_versioned(self) -> bool:
        """Only the management API has the setting, but replies name versions if it is on."""
        return self.saw_versions

    def properties(self, key: str) -> BlobProperties:
        with self.opened("read", key) as blob:
            return blob.get_blob_properties(**self.once())

    def service(self) -> BlobServiceClient:
        if not self._service or self._process != os.getpid():
            self._service, self._process = clients.service(), os.getpid()
        return self._service

    def container(self) -> ContainerClient:
        return self.service().get_container_client(self.name)

    @contextmanager
    def opened(self, action: str, key: str) -> Iterator[BlobClient]:
        with self.explained(action, key):
            yield self.service().get_blob_client(self.name, self.prefix + key)

    def once(self) -> dict[str, Any]:
        return dict(zip(("connection_timeout", "read_timeout"), self.timeouts(), strict=True))

    def _download(self, key: str, start: int, end: int, etag: str | None) -> bytes:
        with self.opened("read", key) as blob:
            options = {**_on(etag), **self.once()}
            data: bytes = blob.download_blob(
                start, end - start, decompress=False, **options
            ).readall()
            return data

    def _delete(self, key: str, etag: str | None) -> None:
        with self.opened("delete", key) as blob:
            blob.delete_blob(**_on(etag), **self.once())

    def _file(self, key: str, properties: BlobProperties) -> Object:
        if _is_folder(properties):
            raise damage.missing(self.uri(key))
        return self._described(properties)

    def _described(self, blob: BlobProperties) -> Object:
        self.saw_versions |= bool(blob.version_id)
        return Object(
            blob.name.removeprefix(self.prefix),
            int(blob.size),
            int(blob.last_modified.timestamp()) * 10**9,
            blob.etag.strip('"'),
            is_cold=blob.blob_tier == "Archive",
        )

    def _meaning(self, action: str, key: str, error: Exception) -> Exception:
        failure = f"Cannot {action} {self.uri(key)}:"
        if isinstance(error, clients.SetUpError):
            return StoreError(f"{failure} {error}")
        if isinstance(error, clients.NoTokenError):
            if self._was_opened():
                return credentials_outage(action, self.uri(key))
            return AccessDeniedError(
                f"{failure} no usable credentials were found. Run `az login`, give the job a "
                f"managed or workload identity, or set {_CREDENTIALS}."
            )
        if isinstance(error, HttpResponseError) and (reply := error.response) is not None:
            code = getattr(reply, "headers", {}).get("x-ms-error-code", "")
            return self._from_reply(action, key, error.status_code or 0, re.sub(r"\W", "", code))
        if type(error).__name__ == "AzureSigningError":  # which the SDK does not export
            return AccessDeniedError(f"{failure} the account's key is malformed. Copy it again.")
        if isinstance(error, AzureError | OSError | urllib3.exceptions.HTTPError | HTTPException):
            return self._from_network(failure, getattr(error, "inner_exception", None) or error)
        # The SDK takes the fields of a reply on trust.
        if isinstance(error, DeserializationError | ValueError | KeyError | AttributeError):
            return TransientStoreError(f"{failure} the replies make no sense. Check the network.")
        return error

    def _from_reply(self, action: str, key: str, status: int, code: str) -> StoreError:
        uri = self.uri(key)
        failure, said = f"Cannot {action} {uri}:", code or str(status)
        if code in ("ContainerNotFound", "ContainerBeingDeleted"):
            return StoreError(
                f"{failure} the container does not exist. Create it, or check its name and "
                f"{self.endpoint_variable}."
            )
        if code in ("BlobNotFound", "PathNotFound", "InvalidBlockList"):
            return damage.missing(uri)
        if status == 416:
            return damage.truncated(uri)
        if code in ("ConditionNotMet", "BlobAlreadyExists"):
            return ConditionError(f"{failure} it has changed meanwhile.", status, code)
        if code in ("BlobArchived", "BlobBeingRehydrated"):
            return ColdObjectError(f"{uri} is in cold storage. Restoring it requests its thaw.")
        if code == "Md5Mismatch":
            return GarbledError(f"{failure} the data was damaged on the way. Run again.")
        if code == "ServerBusy":
            return ThrottledError(f"{failure} the store stays busy. Run again later.")
        if status == 401 or code in ("AuthenticationFailed", "InvalidAuthenticationInfo"):
            return AccessDeniedError(
                f"{failure} the credentials are wrong or have expired ({said}). "
                f"Check {_CREDENTIALS} and this machine's clock, or log in again."
            )
        if status == 403:
            return ForbiddenError(
                f"{failure} access was denied ({said}). Check the account's firewall; writing "
                "takes the role Storage Blob Data Contributor, or a SAS with the rights rwdl."
            )
        return self._from_status(failure, status, code, said)


def _on(etag: str | None) -> dict[str, Any]:
    if etag == ABSENT:
        return {"match_condition": MatchConditions.IfMissing}
    return {"etag": f'"{etag}"', "match_condition": MatchConditions.IfNotModified} if etag else {}


def _is_folder(blob: BlobProperties) -> bool:
    """A hierarchical namespace shows its folders as blobs."""
    return any(
        (name.lower(), value) == ("hdi_isfolder", "true")
        for name, value in (blob.metadata or {}).items()
    )
