"""The multipart uploads that were begun and not finished."""

from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from ckptflow.errors import DamagedObjectError
from ckptflow.stores.s3.client import S3Client


class Unfinished(NamedTuple):
    key: str
    upload_id: str


class StoredPart(NamedTuple):
    size: int
    etag: str
    crc32: str | None


def unfinished(client: S3Client, prefix: str | None) -> Iterator[Unfinished]:
    """Those whose key starts with `prefix`. With None the whole bucket is asked for ours."""
    query = {} if prefix is None else {"Prefix": client.prefix + prefix}
    while True:
        page = client.call("list_multipart_uploads", "list the uploads to", prefix or "", **query)
        for upload in page.get("Uploads", ()):
            if upload["Key"].startswith(client.prefix + (prefix or "")):
                yield Unfinished(upload["Key"].removeprefix(client.prefix), upload["UploadId"])
        if not (page.get("IsTruncated") and page.get("NextKeyMarker")):
            return
        query["KeyMarker"] = page["NextKeyMarker"]
        query["UploadIdMarker"] = page.get("NextUploadIdMarker", "")


def unfinished_at(client: S3Client, key: str) -> list[Unfinished]:
    return [upload for upload in unfinished(client, key) if upload.key == key]


def stored_parts(client: S3Client, upload: Unfinished) -> dict[int, StoredPart]:
    """By their index, from 0."""
    parts: dict[int, StoredPart] = {}
    query = {"Key": client.prefix + upload.key, "UploadId": upload.upload_id}
    while True:
        page = client.call(
            "list_parts", "resume", upload.key, PartNumberMarker=max(parts, default=-1) + 1, **query
        )
        for part in page.get("Parts", ()):
            stored = StoredPart(part["Size"], part["ETag"], part.get("ChecksumCRC32"))
            parts[part["PartNumber"] - 1] = stored
        if not (page.get("IsTruncated") and page.get("Parts")):
            return parts


def abort(client: S3Client, upload: Unfinished) -> None:
    with suppress(DamagedObjectError):  # gone already
        client.call(
            "abort_multipart_upload",
            "abort the upload to",
            upload.key,
            Key=client.prefix + upload.key,
            UploadId=upload.upload_id,
        )
