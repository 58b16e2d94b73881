"""Writes one S3 object: a single request for one part, a multipart upload for more."""

from contextlib import suppress
from functools import partial
from typing import Any
from urllib.parse import quote

from ckptflow.errors import AccessDeniedError, CkptflowError, DamagedObjectError, StoreError
from ckptflow.stores.base import Part
from ckptflow.stores.buckets.errors import RefusedError
from ckptflow.stores.checksums import CRC32_HEADER, encode_crc32, md5, md5_header
from ckptflow.stores.s3 import uploads as s3_uploads
from ckptflow.stores.s3.checks import Checks, with_trailer
from ckptflow.stores.s3.client import Reply, S3Client
from ckptflow.stores.s3.route import Body
from ckptflow.stores.s3.uploads import StoredPart, Unfinished


class _S3Writer:
    etag: str | None = None

    def __init__(self, client: S3Client, checks: Checks, key: str, storage_class: str | None):
        self._client = client
        self._checks = checks
        self._key = key
        self._storage_class = storage_class
        self._tags = client.tagging
        self._copy_from: str | None = None  # an object to copy whole, on commit

    def _send(self, part: Part, headers: dict[str, str], query: str = "") -> Reply:
        def attempt() -> Reply:
            described, body = _body(part, self._checks)
            return self._client.request("PUT", self._key, headers | described, body, query)

        return self._client.retries(attempt)

    def _call(self, operation: str, **parameters: Any) -> dict[str, Any]:
        key = self._client.prefix + self._key
        return self._client.call(operation, "write", self._key, Key=key, **parameters)

    def _properties(self) -> dict[str, str]:
        properties = {
            "ChecksumAlgorithm": "CRC32" if self._checks.verified else None,
            "StorageClass": self._storage_class,
            "Tagging": self._tags,
        }
        return _given(properties) | self._client.encryption()

    def _located(self, key: str) -> dict[str, str]:
        return {"Bucket": self._client.bucket, "Key": self._client.prefix + key}

    def _copy_whole(self, source: str) -> None:
        tagging = {"TaggingDirective": "REPLACE"} if self._tags else {}
        self._call("copy_object", CopySource=self._located(source), **self._properties(), **tagging)


class SingleWriter(_S3Writer):
    _verified = False

    def write(self, part: Part) -> None:
        headers = _given({"x-amz-storage-class": self._storage_class, "x-amz-tagging": self._tags})
        echo = self._send(part, headers).headers.get(CRC32_HEADER)
        self._verified = self._checks.verified and echo == encode_crc32(part.crc32)

    def copy(self, part: Part, source: str) -> None:
        self._copy_from = source

    def commit(self) -> bool:
        if self._copy_from:
            self._copy_whole(self._copy_from)
        return self._verified

    def abort(self) -> None:
        pass


class MultipartWriter(_S3Writer):
    def __init__(
        self, client: S3Client, checks: Checks, key: str, storage_class: str | None, resume: bool
    ) -> None:
        super().__init__(client, checks, key, storage_class)
        self._stored: dict[int, StoredPart] = {}
        self._done: dict[int, dict[str, Any]] = {}
        self._has_all_md5s = checks is Checks.MD5
        self._upload = (self._adopt() if resume else None) or self._begin()

    def write(self, part: Part) -> None:
        if self._is_stored(part):
            etag = self._stored[part.index].etag
        else:
            upload_id = quote(self._upload.upload_id, safe="")
            etag = self._send(part, {}, f"?partNumber={part.index + 1}&uploadId={upload_id}").etag
        self._record(part, etag)

    def copy(self, part: Part, source: str) -> None:
        if self._copy_from:
            return
        try:
            reply = self._call(
                "upload_part_copy",
                UploadId=self._upload.upload_id,
                PartNumber=part.index + 1,
                CopySource=self._located(source),
                CopySourceRange=f"bytes={part.start}-{part.start + part.size - 1}",
            )
        except RefusedError:
            # MinIO copies no parts into an upload with checksums, but objects of any size.
            self._copy_from = source
            return
        result = reply["CopyPartResult"]
        if self._checks.verified and result.get("ChecksumCRC32") != encode_crc32(part.crc32):
            raise StoreError(f"The copy of {self._client.uri(source)} is not confirmed.")
        self._record(part, result["ETag"])

    def commit(self) -> bool:
        if self._copy_from:
            self.abort()
            self._copy_whole(self._copy_from)
            return False
        parts = {"Parts": [self._done[index] for index in sorted(self._done)]}
        # If the reply was lost, the retry finds no upload. The object itself will tell.
        with suppress(DamagedObjectError):
            reply = self._call(
                "complete_multipart_upload", UploadId=self._upload.upload_id, MultipartUpload=parts
            )
            # On GCS it cannot be worked out from the parts.
            self.etag = reply.get("ETag", "").strip('"') if self._has_all_md5s else None
        return False

    def abort(self) -> None:
        with suppress(CkptflowError):
            s3_uploads.abort(self._client, self._upload)

    def _begin(self) -> Unfinished:
        attempts = 0
        create = partial(self._client.call_once, "create_multipart_upload", "write", self._key)

        def attempt() -> str:
            nonlocal attempts
            attempts += 1
            return str(
                create(Key=self._client.prefix + self._key, **self._properties())["UploadId"]
            )

        upload = Unfinished(self._key, self._client.retries(attempt))
        if attempts > 1:  # a lost reply leaves an upload that nobody knows of
            with suppress(StoreError):
                for other in s3_uploads.unfinished_at(self._client, self._key):
                    if other != upload:
                        s3_uploads.abort(self._client, other)
        return upload

    def _adopt(self) -> Unfinished | None:
        """Take over the earlier upload that came furthest, and drop the others."""
        with suppress(AccessDeniedError, RefusedError, DamagedObjectError):
            best = None
            uploads = s3_uploads.unfinished_at(self._client, self._key)
            for upload in uploads:
                parts = s3_uploads.stored_parts(self._client, upload)
                # An upload takes either checksums with all of its parts, or none.
                fits = all(bool(part.crc32) == self._checks.verified for part in parts.values())
                if fits and len(parts) > len(self._stored):
                    best, self._stored = upload, parts
            for upload in uploads:
                if upload != best:
                    s3_uploads.abort(self._client, upload)
            return best
        self._stored = {}
        return None

    def _is_stored(self, part: Part) -> bool:
        """By MD5, since the part may be of another file, and a CRC is too weak to tell."""
        stored = self._stored.get(part.index)
        if stored is None or stored.size != part.size:
            return False
        hasher = md5()
        for chunk in part.chunks(paced=False):
            hasher.update(chunk)
        return stored.etag.strip('"') == hasher.hexdigest()

    def _record(self, part: Part, etag: str) -> None:
        if etag.strip('"') != part.md5.hex():
            self._has_all_md5s = False
        self._done[part.index] = {"PartNumber": part.index + 1, "ETag": etag}
        if self._checks.verified:
            self._done[part.index]["ChecksumCRC32"] = encode_crc32(part.crc32)


def _given(values: dict[str, str | None]) -> dict[str, str]:
    return {name: value for name, value in values.items() if value}


def _body(part: Part, checks: Checks) -> tuple[dict[str, str], Body]:
    body: Body
    if part.size <= part.chunk_size:
        body = b"".join(part.chunks())
    elif checks is Checks.ANYWHERE:
        return with_trailer(part.chunks(), part.size, part.chunk_size, lambda: part.crc32)
    else:
        if checks in (Checks.IN_HEADER, Checks.MD5):  # a first read, for the checksum alone
            for _ in part.chunks(paced=False):
                pass
        body = part.chunks()
    headers = {"Content-Length": str(part.size)}
    if checks.verified:
        headers[CRC32_HEADER] = encode_crc32(part.crc32)
    elif checks is Checks.MD5:
        headers |= md5_header(part.md5)
    return headers, body
