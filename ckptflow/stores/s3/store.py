"""A store in an S3 bucket, or in anything that speaks its protocol."""

import math
import time
import zlib
from collections.abc import Callable, Generator, Iterable, Mapping
from contextlib import AbstractContextManager, closing, suppress
from functools import partial
from typing import BinaryIO

from urllib3.exceptions import IncompleteRead

from ckptflow.errors import (
    AccessDeniedError,
    ColdObjectError,
    DamagedObjectError,
    StoreError,
    TransientStoreError,
)
from ckptflow.model.access import Access
from ckptflow.settings import S3Options
from ckptflow.stores import damage
from ckptflow.stores.base import COLD_CLASSES, Head, Lock, Warnings, Writer
from ckptflow.stores.checksums import CRC32_HEADER, encode_crc32, md5, md5_header
from ckptflow.stores.keys import checked_key, checked_prefix, lock_key
from ckptflow.stores.s3 import cold
from ckptflow.stores.s3 import listing as s3_listing
from ckptflow.stores.s3 import uploads as s3_uploads
from ckptflow.stores.s3.checks import Checks, checksum_header, probe
from ckptflow.stores.s3.client import ATTEMPTS, Reply, S3Client
from ckptflow.stores.s3.conditions import Conditions, try_conditions
from ckptflow.stores.s3.errors import GarbledError, RefusedError
from ckptflow.stores.s3.lease import leased
from ckptflow.stores.s3.shared_call import SharedCall
from ckptflow.stores.s3.tenure import age_of
from ckptflow.stores.s3.writer import MultipartWriter, SingleWriter
from ckptflow.stores.spilling import chunks_of, sums_of


class S3Store:
    keeps_checksums = True

    def __init__(self, bucket: str, prefix: str, options: S3Options) -> None:
        self.client = S3Client(bucket, prefix, options.timeout, options)
        self.before_write: Callable[[], None] = lambda: None
        self.lists_late = False  # a listing has missed a ticket that was just written
        self._checks: Checks | None = None
        self._probe = SharedCall(lambda: self._checks or probe(self.client))
        self._conditions: Conditions | None = None
        self._try_conditions = SharedCall(lambda: self._conditions or try_conditions(self.client))
        self._thaw_records = SharedCall(lambda: cold.thaw_records(self.client))
        self._thawing_until = -math.inf
        self._thaw_hours = 0
        self._may_write = True
        self._asks_for_checksums = True
        self._keeps_abandoned_uploads = False

    def uri(self, key: str = "") -> str:
        return self.client.uri(key)

    def get(self, key: str) -> bytes | None:
        reply = self.fetch(checked_key(key))
        return None if reply is None else reply.body

    def put(self, key: str, data: bytes, access: Access | None = None) -> None:
        self.before_write()
        self.write(checked_key(key), data, {})

    def put_file(self, key: str, file: BinaryIO, access: Access | None = None) -> None:
        self.before_write()
        checks, client = self.checks(), self.client
        if not (client.route().streams and (checks.verified or checks is Checks.MD5)):
            self.put(key, b"".join(chunks_of(file)))  # which reads it back
            return
        size, crc32, digest = sums_of(file)
        headers = {CRC32_HEADER: encode_crc32(crc32)} if checks.verified else md5_header(digest)
        headers["Content-Length"] = str(size)
        client.retrying(lambda: client.request("PUT", checked_key(key), headers, chunks_of(file)))

    def access(self, key: str) -> Access | None:
        return None

    def readers(self, key: str) -> Access | None:
        return None

    def owner(self, key: str) -> int | None:
        return None

    def set_owner(self, key: str, owner: int) -> None:
        """Objects have no users."""

    def shuts_out(self, prefix: str, access: Access, source: str) -> bool:
        return False

    def restrict(self, key: str, access: Access, *, make: bool = False) -> None:
        """The bucket's policy decides."""

    def is_closed(self, key: str) -> bool:
        return False

    def glance(self, prefix: str) -> dict[str, int]:
        return s3_listing.list_once(self.client, checked_prefix(prefix))

    def list(self, prefix: str) -> dict[str, int]:
        return s3_listing.list_sizes(self.client, checked_prefix(prefix))

    def delete(self, keys: Iterable[str]) -> None:
        if keys := [checked_key(key) for key in keys]:
            self.before_write()
            s3_listing.delete_keys(self.client, keys)

    def age(self, key: str) -> float:
        reply = self.fetch(checked_key(key))
        return age_of(reply) if reply else 0

    def lock(self, name: str, timeout: float) -> AbstractContextManager[Lock]:
        self.before_write()
        return leased(self, lock_key(name), timeout)

    def abort_uploads(
        self, prefix: str, keep: Iterable[str] = (), known: Iterable[str] = ()
    ) -> None:
        client, kept = self.client, set(keep)
        try:
            found = set(s3_uploads.unfinished(client, checked_prefix(prefix)))
            if client.is_minio:
                # It matches whole keys only. Asked for all, it names those since its start.
                with suppress(AccessDeniedError):
                    found.update(s3_uploads.unfinished(client, None))
            if client.is_minio or not found:
                for key in set(known) - kept:
                    if key.startswith(prefix):
                        found.update(s3_uploads.unfinished_at(client, checked_key(key)))
            for upload in found:
                if upload.key.startswith(prefix) and upload.key not in kept:
                    self.before_write()
                    s3_uploads.abort(client, upload)
        except (AccessDeniedError, RefusedError):
            self.reach()
            self._keeps_abandoned_uploads = True  # costs money, but must not hold up archiving

    def warnings(self) -> Warnings:
        lacks = {
            "does not verify checksums, so everything sent to it is read back.": (
                self._checks is Checks.IGNORED
            ),
            "refuses checksums, so everything sent to it is read back.": (
                self._checks is Checks.REFUSED
            ),
            "mishandles checksums that follow the data, so large files are read twice.": (
                self._checks is Checks.IN_HEADER and self.client.route().streams
            ),
            "does not let unfinished uploads be listed or aborted, and may bill their parts. "
            "Allow s3:ListBucketMultipartUploads and s3:AbortMultipartUpload.": (
                self._keeps_abandoned_uploads
            ),
        }
        said = [f"The store of {self.uri()} {lack}" for lack, found in lacks.items() if found]
        return [doubt, *said] if (doubt := self.doubt()) else said

    def doubt(self) -> str | None:
        if not self.lists_late:
            return None
        return (
            f"The store of {self.uri()} has no conditional writes and lists new objects late, so "
            "passes cannot keep each other out and nothing will be deleted. Archive each run from "
            "one place at a time, or make the store's listings consistent."
        )

    def keeps_deleted(self) -> bool:
        try:
            reply = self.client.call("get_bucket_versioning", "read the versioning of", "")
        except StoreError:  # not every user may ask, but all are told the versions of objects
            return self.client.saw_versions
        return reply.get("Status") in ("Enabled", "Suspended")  # the versions from before stay

    def reach(self) -> None:
        self.client.reach()

    def verifies_checksums(self) -> bool:
        if self._checks is None and self._may_write:
            try:
                self.checks()
            except AccessDeniedError:
                self._may_write = False
        return self._checks is not None and self._checks.verified

    def verifies_only_md5(self) -> bool:
        return not self.verifies_checksums() and self._checks is Checks.MD5

    def head(self, key: str) -> Head | None:
        try:
            headers = self.client.retrying(partial(self._ask, "HEAD", checked_key(key))).headers
        except DamagedObjectError:
            # A missing bucket gives the same reply. Only that to a GET has a body that tells.
            with suppress(DamagedObjectError), closing(self.read(key, 0, 1, 1)) as chunks:
                next(chunks)
            return None
        crc32 = headers.get(CRC32_HEADER)
        etag = headers.get("etag", "").strip('"')
        size = int(headers.get("content-length", 0))
        is_cold = (
            headers.get("x-amz-storage-class") in COLD_CLASSES or "x-amz-archive-status" in headers
        )
        return Head(size, crc32 and f"crc32:{crc32}", etag or None, is_cold)

    def read(
        self, key: str, start: int, size: int, chunk_size: int, *, uncached: bool = False
    ) -> Generator[bytes]:
        end, failures = start + size, 0
        self.client.route()
        while start < end:
            try:
                for chunk in self._read_once(checked_key(key), start, end, chunk_size):
                    start += len(chunk)
                    yield chunk
            except TransientStoreError:
                failures += 1
                if failures == ATTEMPTS:
                    raise
                self.client.back_off(failures)

    def writer(
        self,
        key: str,
        parts: int,
        *,
        storage_class: str | None = None,
        resume: bool = False,
        access: Access | None = None,
    ) -> Writer:
        self.before_write()
        if parts == 1:
            return SingleWriter(self.client, self.checks(), checked_key(key), storage_class)
        return MultipartWriter(self.client, self.checks(), checked_key(key), storage_class, resume)

    def flush(self, keys: Iterable[str]) -> None:
        """An object is durable once the store has acknowledged it."""

    def thaw(self, key: str) -> int | None:
        return cold.thaw(self.client, key)

    def fetch(self, key: str) -> Reply | None:
        """A whole object that matches its checksum or its ETag, or else came twice the same."""
        previous = None
        for _ in range(ATTEMPTS):
            try:
                reply = self.client.retrying(partial(self._ask, "GET", key))
            except DamagedObjectError:
                return None
            except ColdObjectError:
                raise self._frozen(key) from None
            if reply.etag == '""' and not reply.body:  # how SeaweedFS answers for a folder
                return None
            stored = reply.headers.get(CRC32_HEADER, "-")
            if stored == encode_crc32(zlib.crc32(reply.body)) or _etag_fits(reply, reply.body):
                return reply
            if (
                "-" in stored + reply.etag and reply.body == previous
            ):  # no checksum, or one of parts
                return reply
            previous = reply.body
        raise DamagedObjectError(
            f"{self.uri(key)} does not match its checksum, however often it is read. "
            "Check the store and the way to it."
        )

    def write(self, key: str, data: bytes, conditions: Mapping[str, str]) -> Reply:
        checks = self.checks()
        headers = checksum_header(checks, data) | dict(conditions)

        def attempt() -> Reply:
            reply = self.client.request("PUT", key, headers, data)
            # A lease is read before every use anyway, and may have changed hands by then.
            if not (checks.verified or conditions or _etag_fits(reply, data)):
                stored = self.fetch(key)
                if stored and stored.etag == reply.etag and stored.body != data:
                    raise GarbledError(
                        f"Cannot write {self.uri(key)}: it comes back different. "
                        "Check the store and the way to it."
                    )
            return reply

        return self.client.retrying(attempt)

    def traits(self, known: str = "") -> str:
        way = f"{self.client.route().streams} "  # the probe tries trailers only on such a route
        checks, _, conditions = known.removeprefix(way).partition(" ")
        self._checks = self._checks or Checks.__members__.get(checks)
        self._conditions = self._conditions or Conditions.__members__.get(conditions)
        return way + " ".join(
            each.name if each else "" for each in (self._checks, self._conditions)
        )

    def checks(self) -> Checks:
        self._checks = self._checks or self._probe()
        return self._checks

    def conditions(self) -> Conditions:
        self._conditions = self._conditions or self._try_conditions()
        return self._conditions

    def _frozen(self, key: str) -> ColdObjectError:
        """All frozen records are asked for at once: found one by one, each would take hours."""
        if time.monotonic() > self._thawing_until:
            self._thaw_hours = self._thaw_records()
            self._thawing_until = time.monotonic() + 3600
        hours = max(self._thaw_hours, cold.thaw(self.client, key, cold.RECORD_DAYS) or 1)
        return ColdObjectError(
            f"{self.uri(key)} is in cold storage. The thaw of all such records has been requested: "
            f"run the same command again in {hours} hours. Limit the bucket's lifecycle rule to "
            "the tags under [s3], which only checkpoint data carries.",
            way_on="again",
        )

    def _ask(self, method: str, key: str) -> Reply:
        """Ask for the stored checksum too, unless that is what the store objects to."""
        if not self._asks_for_checksums:
            return self.client.request(method, key, {})
        try:
            return self.client.request(method, key, {"x-amz-checksum-mode": "ENABLED"})
        except (RefusedError, AccessDeniedError):  # under SSE-KMS it takes kms:Decrypt
            reply = self.client.request(method, key, {})
            self._asks_for_checksums = False
            return reply

    def _read_once(self, key: str, start: int, end: int, chunk_size: int) -> Generator[bytes]:
        with self.client.open("GET", key, {"Range": f"bytes={start}-{end - 1}"}) as response:
            left, offered = end - start, response.length_remaining
            if response.status != 206 and start:
                raise StoreError(f"Cannot read {self.uri(key)}: the store ignores byte ranges.")
            if offered is not None and offered < left:
                raise damage.truncated(self.uri(key))
            while left:
                chunk = response.read(min(chunk_size, left))
                if not chunk:
                    raise IncompleteRead(end - start - left, left)
                left -= len(chunk)
                yield chunk


def _etag_fits(reply: Reply, data: bytes) -> bool:
    return reply.etag.strip('"') == md5(data).hexdigest()
