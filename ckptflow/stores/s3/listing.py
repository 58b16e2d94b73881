"""A page of a listing, which boto3 would take ten times as long to parse."""

from datetime import datetime
from typing import Any
from urllib.parse import unquote_plus
from xml.etree import ElementTree

from ckptflow.errors import TransientStoreError
from ckptflow.stores.base import COLD_CLASSES
from ckptflow.stores.buckets.base import Object, Page
from ckptflow.stores.s3.client import Reply, S3Client, bare

_MAY_BE_COLD = (*COLD_CLASSES, "INTELLIGENT_TIERING")


def page_in(reply: Reply, client: S3Client, prefix: str) -> Page:
    try:
        root = ElementTree.fromstring(reply.body)
        page = _fields(root)

        def key(name: str) -> str:
            is_quoted = page.get("EncodingType") == "url"
            return (unquote_plus(name) if is_quoted else name).removeprefix(client.prefix)

        objects = [
            Object(
                key(item["Key"]),
                int(item["Size"]),
                round(datetime.fromisoformat(item["LastModified"]).timestamp() * 1e3) * 10**6,
                bare(item.get("ETag", "")),
                item.get("StorageClass") in _MAY_BE_COLD,
            )
            for item in map(_fields, root.iterfind("{*}Contents"))
        ]
        folders = [key(_fields(each)["Prefix"]) for each in root.iterfind("{*}CommonPrefixes")]
        goes_on = {"true": True, "false": False}[page["IsTruncated"]]
        token = page["NextContinuationToken"] if goes_on else None
    except (KeyError, ValueError, ElementTree.ParseError):
        raise TransientStoreError(
            f"Cannot list {client.uri(prefix)}: the replies make no sense. "
            "Check the network and AWS_ENDPOINT_URL."
        ) from None
    return Page([each for each in objects if each.size >= 0], folders, token)


def _fields(element: ElementTree.Element) -> dict[str, Any]:
    return {child.tag.rpartition("}")[2]: child.text or "" for child in element}
