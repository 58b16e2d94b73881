"""Listing a prefix, and deleting many keys."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any
from urllib.parse import quote, unquote_plus, urlencode
from xml.etree import ElementTree

from ckptflow.errors import DamagedObjectError, StoreError, TransientStoreError
from ckptflow.stores.keys import is_key
from ckptflow.stores.parallel import in_parallel
from ckptflow.stores.s3.client import S3Client

_DELETES_PER_CALL = 1000
_IN_QUERY = {"Prefix": "prefix", "ContinuationToken": "continuation-token"}


def list_sizes(client: S3Client, prefix: str) -> dict[str, int]:
    """A listing has no checksum, so where TLS does not protect it, it is asked for again."""
    first = list_once(client, prefix)
    if client.route().encrypted or (second := list_once(client, prefix)) == first:
        return first
    # Damage, or someone is writing. Either way, what stayed put is right in two of three.
    third = list_once(client, prefix)
    sizes = {}
    for key in sorted(first.keys() | second.keys()):
        seen = [listing[key] for listing in (third, second, first) if key in listing]
        if len(seen) > 1:
            sizes[key] = max(seen, key=seen.count)
    return sizes


def list_once(client: S3Client, prefix: str) -> dict[str, int]:
    return {key: item["Size"] for key, item in list_objects(client, prefix).items()}


def list_objects(client: S3Client, prefix: str) -> dict[str, dict[str, Any]]:
    """The `Size` and, if the store tells it, the `StorageClass` of each, by key."""
    objects: dict[str, dict[str, Any]] = {}
    query = {"Prefix": client.prefix + prefix}

    def read_page() -> str | None:
        try:
            page = _page(client, prefix, query)
            found = {item["Key"]: item for item in page.get("Contents", ()) if item["Size"] >= 0}
            token = page["NextContinuationToken"] if page["IsTruncated"] else None
        except (KeyError, ValueError, ElementTree.ParseError):
            raise TransientStoreError(
                f"Cannot list {client.uri(prefix)}: the replies make no sense. "
                "Check the network and AWS_ENDPOINT_URL."
            ) from None
        for name, item in found.items():
            # Consoles and other tools leave "folder/" markers, which are no objects of ours.
            if is_key(key := name.removeprefix(client.prefix)):
                objects[key] = item
        return token

    while token := client.retrying(read_page):
        query["ContinuationToken"] = token
    return objects


def _page(client: S3Client, prefix: str, query: dict[str, str]) -> dict[str, Any]:
    """In boto3's form, though it takes ten times as long to make it."""
    if not client.route().lists:
        return client.call_once("list_objects_v2", "list", prefix, **query)
    asked = {_IN_QUERY[name]: value for name, value in query.items()}
    with client.explained("list", prefix):
        text = urlencode({"list-type": "2", **asked, "encoding-type": "url"}, quote_via=quote)
    root = ElementTree.fromstring(client.list_as_xml(prefix, f"?{text}"))
    page = _fields(root)
    page["IsTruncated"] = {"true": True, "false": False}[page["IsTruncated"]]
    page["Contents"] = [_fields(each) for each in root.iterfind("{*}Contents")]
    for item in page["Contents"]:
        item["Size"] = int(item["Size"])
        if page.get("EncodingType") == "url":
            item["Key"] = unquote_plus(item["Key"])
    return page


def _fields(element: ElementTree.Element) -> dict[str, Any]:
    return {child.tag.rpartition("}")[2]: child.text or "" for child in element}


def delete_keys(client: S3Client, keys: Sequence[str]) -> None:
    for start in range(0, len(keys), _DELETES_PER_CALL):
        left = _left_by_bulk_delete(client, keys[start : start + _DELETES_PER_CALL])
        in_parallel(partial(delete_key, client), left)


def delete_key(client: S3Client, key: str, query: str = "") -> None:
    with suppress(DamagedObjectError):
        client.retrying(partial(client.request, "DELETE", key, {}, None, query))


def _left_by_bulk_delete(client: S3Client, keys: Sequence[str]) -> Sequence[str]:
    """Deleting these one by one either works or says why not."""
    if len(keys) == 1:
        return keys
    objects = [{"Key": client.prefix + key} for key in keys]
    try:
        reply = client.call("delete_objects", "delete", keys[0], Delete={"Objects": objects})
    except TransientStoreError:
        raise
    except StoreError:  # some stores refuse the checksum that boto3 always adds to this call
        return keys
    deleted = {item.get("Key") for item in reply.get("Deleted", ())}
    return [key for key in keys if client.prefix + key not in deleted]
