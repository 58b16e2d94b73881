"""A bucket of S3, or of anything that speaks its protocol."""

import os
import zlib
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from email.utils import parsedate_to_datetime
from functools import partial
from typing import BinaryIO

from urllib3.exceptions import IncompleteRead

from ckptflow.errors import AccessDeniedError, DamagedObjectError, StoreError
from ckptflow.settings import S3Options
from ckptflow.stores import damage
from ckptflow.stores.base import COLD_CLASSES, Writer
from ckptflow.stores.buckets.base import Object, Page
from ckptflow.stores.buckets.errors import ConditionError, GarbledError, RefusedError
from ckptflow.stores.buckets.retries import ATTEMPTS
from ckptflow.stores.checksums import CRC32_HEADER, encode_crc32, md5, md5_header
from ckptflow.stores.diagnosis import Check
from ckptflow.stores.s3 import cold, deleting, diagnosis
from ckptflow.stores.s3 import uploads as s3_uploads
from ckptflow.stores.s3.checks import Checks, checksum_header
from ckptflow.stores.s3.client import Login, Reply, S3Client, bare
from ckptflow.stores.s3.listing import page_in
from ckptflow.stores.s3.traits import S3Traits
from ckptflow.stores.s3.writer import MultipartWriter, SingleWriter
from ckptflow.stores.spilling import chunks_of, sums_of

_HELD = 1 << 20  # bytes of a `put` that may be in memory


class S3Bucket:
    def __init__(self, name: str, prefix: str, options: S3Options, source: Login | None = None):
        """No trial is made in the bucket of a `source`: every store takes an MD5."""
        self.client = S3Client(name, prefix, options, source or Login())
        self.retries = self.client.retries
        self.traits = S3Traits(self.client, None if source is None else Checks.MD5)
        self._asks_for_checksums = self._deletes_conditionally = True

    @property
    def is_encrypted(self) -> bool:
        return self.client.route().is_encrypted

    def list(
        self, prefix: str, *, one_level: bool = False, after: str = "", token: str | None = None
    ) -> Page:
        query = {"delimiter": "/"} if one_level else {}
        query |= {"start-after": self.client.prefix + after} if after else {}
        query |= {"continuation-token": token} if token else {}
        return page_in(self.client.list(prefix, query), self.client, prefix)

    def head(self, key: str) -> Object:
        try:
            return _described(key, self._ask("HEAD", key).headers)
        except DamagedObjectError:
            # A missing bucket gives the same reply. Only that to a GET has a body that tells.
            with suppress(DamagedObjectError), closing(self.read(key, 0, 1, 1)) as chunks:
                next(chunks)
            raise

    def get(self, key: str, *, dated: bool = True) -> tuple[Object, bytes]:
        """One that matches its checksum or its ETag, or else came twice the same."""
        previous = None
        for _ in range(ATTEMPTS):
            reply = self.retries(partial(self._ask, "GET", key))
            if reply.headers.get("etag") == '""' and not reply.body:  # a folder of SeaweedFS's
                raise damage.missing(self.client.uri(key))
            stored = reply.headers.get(CRC32_HEADER, "-")
            if (
                stored == encode_crc32(zlib.crc32(reply.body))
                or reply.etag == md5(reply.body).hexdigest()
                or ("-" in stored + reply.etag and reply.body == previous)  # none, or one of parts
            ):
                return _described(key, reply.headers), reply.body
            previous = reply.body
        raise damage.garbled(self.client.uri(key))

    def read(
        self, key: str, start: int, end: int, chunk_size: int, etag: str | None = None
    ) -> Generator[bytes]:
        headers = {"Range": f"bytes={start}-{end - 1}"} | (
            {"If-Match": f'"{etag}"'} if etag else {}
        )
        with self.client.open("GET", key, headers) as response:
            uri, offered = self.client.uri(key), response.length_remaining
            if etag and bare(response.headers.get("etag", "")) != etag:  # it ignored the condition
                raise ConditionError(f"{uri} was replaced.")
            if response.status != 206 and start:
                raise StoreError(f"Cannot read {uri}: the store ignores byte ranges.")
            if offered is not None and offered < end - start:
                raise damage.truncated(uri)
            for at in range(start, end, chunk_size):
                if len(chunk := response.read(size := min(chunk_size, end - at))) < size:
                    raise IncompleteRead(len(chunk), size - len(chunk))
                yield chunk

    def put(self, key: str, data: BinaryIO, etag: str | None = None) -> None:
        checks = self.traits.checks()
        headers = {} if etag is None else self.traits.conditions().unchanged(etag)
        if data.seek(0, os.SEEK_END) > _HELD and (checks.verified or checks is Checks.MD5):
            size, crc32, digest = sums_of(data)
            headers |= (
                {CRC32_HEADER: encode_crc32(crc32)} if checks.verified else md5_header(digest)
            )
            self.client.request(
                "PUT", key, headers | {"Content-Length": str(size)}, chunks_of(data)
            )
            return
        body = b"".join(chunks_of(data))
        try:
            reply = self.client.request("PUT", key, headers | checksum_header(checks, body), body)
        except DamagedObjectError as error:  # how AWS answers If-Match on a missing object
            raise (ConditionError(str(error)) if etag else error) from None
        # A lease is read before every use anyway, and may have changed hands by then.
        if not (checks.verified or etag is not None or reply.etag == md5(body).hexdigest()):
            self._read_back(key, reply.etag, body)

    def delete(self, keys: Sequence[str], etag: str | None = None) -> None:
        if etag and self._deletes_conditionally:
            try:
                return deleting.delete(self.client, keys[0], {"If-Match": f'"{etag}"'})
            except RefusedError as error:
                if error.status not in (400, 501):
                    raise
                self._deletes_conditionally = False
        return deleting.delete_keys(self.client, keys)

    def writer(self, key: str, parts: int, storage_class: str | None, resume: bool) -> Writer:
        if parts == 1:
            return SingleWriter(self.client, self.traits.checks(), key, storage_class)
        return MultipartWriter(self.client, self.traits.checks(), key, storage_class, resume)

    def abort_uploads(self, prefix: str, known: Iterable[str]) -> None:
        client = self.client
        self.retries(client.route)  # a denial here is no lack of a right to list uploads
        try:
            found = set(s3_uploads.unfinished(client, prefix))
            if client.is_minio:
                # It matches whole keys only. Asked for all, it names those since its start.
                with suppress(AccessDeniedError):
                    found.update(s3_uploads.unfinished(client, None))
            for key in known if client.is_minio or not found else ():
                found.update(s3_uploads.unfinished_at(client, key))
            for upload in found:
                if upload.key.startswith(prefix):
                    s3_uploads.abort(client, upload)
        except (AccessDeniedError, RefusedError):
            self.traits.keeps_abandoned_uploads = True  # it must not hold up archiving

    def thaw(self, key: str, days: int) -> int | None:
        return cold.thaw(self.client, key, days)

    def diagnose(self, storage_class: str | None) -> Iterator[Check]:
        return diagnosis.diagnose(self.client, self.traits, storage_class)

    def _read_back(self, key: str, etag: str, body: bytes) -> None:
        try:
            found, stored = self.get(key)
        except DamagedObjectError as error:
            if error.kind == "missing_file":  # another process was quicker
                return
            raise
        if found.etag == etag and stored != body:
            raise GarbledError(
                f"Cannot write {self.client.uri(key)}: it comes back different. "
                "Check the store and the way to it."
            )

    def _ask(self, method: str, key: str) -> Reply:
        """Ask for the stored checksum too, unless that is what the store objects to."""
        self.client.route()
        if not self._asks_for_checksums:
            return self.client.request(method, key, {})
        try:
            return self.client.request(method, key, {"x-amz-checksum-mode": "ENABLED"})
        except (RefusedError, AccessDeniedError):  # under SSE-KMS it takes kms:Decrypt
            reply = self.client.request(method, key, {})
            self._asks_for_checksums = False
            return reply


def _described(key: str, headers: Mapping[str, str]) -> Object:
    written, now = (_seconds(headers.get(name, "")) for name in ("last-modified", "date"))
    crc32 = headers.get(CRC32_HEADER)
    return Object(
        key,
        int(headers.get("content-length", 0)),
        written * 10**9,
        bare(headers.get("etag", "")),
        headers.get("x-amz-storage-class") in COLD_CLASSES or "x-amz-archive-status" in headers,
        crc32 and f"crc32:{crc32}",
        now - written if now and written else None,
    )


def _seconds(date: str) -> int:
    with suppress(ValueError):
        return int(parsedate_to_datetime(date).timestamp())
    return 0
