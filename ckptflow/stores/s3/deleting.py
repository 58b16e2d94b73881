"""Deleting keys. Short-lived ones go with their versions, if that is allowed."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from urllib.parse import quote

from ckptflow.errors import DamagedObjectError, StoreError, TransientStoreError
from ckptflow.stores.parallel import in_parallel
from ckptflow.stores.s3.client import S3Client


def delete_keys(client: S3Client, keys: Sequence[str]) -> None:
    in_parallel(partial(delete_key, client), _left_by_bulk_delete(client, keys))


def delete_key(client: S3Client, key: str) -> None:
    if not _went_with_its_versions(client, key):
        delete(client, key, {})
    client.versions.pop(key, None)


def delete(client: S3Client, key: str, headers: Mapping[str, str], query: str = "") -> None:
    with suppress(DamagedObjectError):
        client.retries(partial(client.request, "DELETE", key, headers, None, query))


def _went_with_its_versions(client: S3Client, key: str) -> bool:
    if versions := list(client.versions.get(key, ())):
        try:
            for version in versions:
                delete(client, key, {}, f"?versionId={quote(version, safe='')}")
            client.request("HEAD", key, {})  # a lost reply hides a version
        except StoreError as error:
            return isinstance(error, DamagedObjectError)
    return False


def _left_by_bulk_delete(client: S3Client, keys: Sequence[str]) -> Sequence[str]:
    """Deleting these one by one either works or says why not."""
    if len(keys) == 1:
        return keys
    objects = [{"Key": client.prefix + key} for key in keys]
    try:
        reply = client.call_once("delete_objects", "delete", keys[0], Delete={"Objects": objects})
    except TransientStoreError:
        raise
    except StoreError:  # some stores refuse the checksum that boto3 always adds to this call
        return keys
    deleted = {item.get("Key") for item in reply.get("Deleted", ())}
    return [key for key in keys if client.prefix + key not in deleted]
