"""Writes a large object: each part is an object of its own, until they are composed.

Composing deletes the parts for good, which spares them soft delete and early-deletion fees.
"""

import io
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from google.api_core.exceptions import NotFound

from ckptflow.errors import CkptflowError, DamagedObjectError, TransientStoreError
from ckptflow.stores.base import Part
from ckptflow.stores.buckets.base import ABSENT
from ckptflow.stores.buckets.errors import ConditionError
from ckptflow.stores.buckets.sdk_bucket import PartsWriter, bytes_of, label_of
from ckptflow.stores.gcs.objects import UPLOADS, GcsObjects
from ckptflow.stores.parallel import in_parallel

FAN_IN = 32  # the most that one request composes


class _GoneError(CkptflowError):
    """A part is not there."""


class ComposingWriter(PartsWriter):
    """Another process may be sending the same parts, and use them up. Then they are sent again."""

    def __init__(
        self, bucket: GcsObjects, key: str, storage_class: str | None, resume: bool
    ) -> None:
        self._bucket, self._key, self._storage_class = bucket, key, storage_class
        self._all = f"{UPLOADS}{key}/"
        self._folder = f"{self._all}{storage_class or 'DEFAULT'}-"  # only one class composes
        self._parts: dict[str, Part] = {}
        super().__init__(self._found() if resume else ())

    def write(self, part: Part) -> None:
        super().write(part)
        self._parts[self._labels[part.index]] = part
        self._stored.add(self._labels[part.index])

    def commit(self) -> bool:
        self._bucket.retries(self._attempt_commit)
        self.abort()  # what an earlier writer sent of other bytes
        return False

    def abort(self) -> None:
        with suppress(CkptflowError):
            abort_uploads(self._bucket, f"{self._key}/")

    def _send(self, label: str, data: bytes) -> None:
        with suppress(ConditionError):  # it is there, and its name says with which bytes
            key, file = self._folder + label, io.BytesIO(data)
            self._bucket.retries(
                partial(self._bucket.upload, key, file, ABSENT, self._storage_class)
            )

    def _found(self) -> set[str]:
        return {key.removeprefix(self._folder) for key in _keys(self._bucket, self._folder)}

    def _attempt_commit(self) -> None:
        with suppress(_GoneError):
            self.etag = self._compose(self._key, self._in_order())
            return
        with suppress(DamagedObjectError):
            there = self._bucket.properties(self._key)
            if (there.metadata or {}).get(self.MARK) == self._mark():
                self.etag = str(there.generation)  # by that process, or the reply was lost
                return
        self._stored = self._found()
        raise TransientStoreError(
            f"Cannot write {self._bucket.uri(self._key)}: its parts keep vanishing. "
            f"Check that no lifecycle rule deletes new objects below {UPLOADS}."
        )

    def _compose(self, key: str, labels: Sequence[str]) -> str:
        bucket, width = self._bucket, 1
        while width * FAN_IN < len(labels):
            width *= FAN_IN
        groups = [labels[start : start + width] for start in range(0, len(labels), width)]
        sources = in_parallel(self._joined, groups)
        with bucket.opened("write", key) as sdk:
            blob = sdk.blob(bucket.prefix + key)
            blob.content_type = "application/octet-stream"
            blob.metadata = {self.MARK: self._mark()}
            if self._storage_class:
                blob.storage_class = self._storage_class
            blobs = [sdk.blob(bucket.prefix + source) for source in sources]
            try:
                blob.compose(blobs, delete_source_objects=True, **bucket.once())
            except NotFound:
                raise _GoneError("") from None
            return bucket.generation(blob)

    def _joined(self, labels: Sequence[str]) -> str:
        """The key of an object with these parts."""
        label = labels[0] if len(labels) == 1 else "x" + label_of(0, map(str.encode, labels))
        if label not in self._stored:
            if len(labels) == 1:
                self._send(label, bytes_of(self._parts[label]))
            else:
                self._compose(self._folder + label, labels)
            self._stored.add(label)
        return self._folder + label


def abort_uploads(bucket: GcsObjects, prefix: str) -> None:
    keys = _keys(bucket, UPLOADS + prefix)
    bucket.retries(partial(bucket.delete, keys))


def _keys(bucket: GcsObjects, prefix: str) -> list[str]:
    keys, token = [], None
    while True:
        page = bucket.retries(partial(bucket.list, prefix, token=token))
        keys += [each.key for each in page.objects]
        if not (token := page.token):
            return keys
