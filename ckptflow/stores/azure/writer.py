"""Writes a large blob as blocks. Azure drops those that are never committed after a week.

Two processes that send the same file stage the same blocks, so either commit finds them all.
"""

from contextlib import suppress
from functools import partial

from azure.core import MatchConditions
from azure.storage.blob import BlobBlock, StandardBlobTier

from ckptflow.errors import CkptflowError, ColdObjectError, DamagedObjectError
from ckptflow.stores.azure.objects import AzureObjects
from ckptflow.stores.buckets.errors import ConditionError
from ckptflow.stores.buckets.sdk_bucket import PartsWriter


class BlockWriter(PartsWriter):
    def __init__(
        self, bucket: AzureObjects, key: str, storage_class: str | None, resume: bool
    ) -> None:
        self._bucket, self._key = bucket, key
        self._tier = StandardBlobTier(storage_class) if storage_class else None
        self._is_frozen = False  # a blob in the Archive tier has the name, and takes no blocks
        super().__init__(bucket.retries(self._staged) if resume else ())

    def commit(self) -> bool:
        bucket = self._bucket
        if not self._is_frozen:
            with suppress(ColdObjectError):  # it may be this very commit, whose reply was lost
                self.etag = bucket.retries(self._attempt_commit)
                return False
        there = bucket.retries(partial(bucket.properties, self._key))
        if there.metadata.get(self.MARK) != self._mark():
            raise ColdObjectError(
                f"Cannot write {bucket.uri(self._key)}: a blob with other bytes lies there in the "
                "Archive tier. Delete it, or move it to another tier."
            )
        self.etag = there.etag.strip('"')
        return False

    def abort(self) -> None:
        with suppress(CkptflowError):
            _drop_blocks(self._bucket, self._key)

    def _staged(self) -> list[str]:
        bucket = self._bucket
        with (
            suppress(DamagedObjectError, ColdObjectError),
            bucket.opened("resume", self._key) as blob,
        ):
            return [block.id for block in blob.get_block_list("uncommitted", **bucket.once())[1]]
        return []

    def _send(self, label: str, data: bytes) -> None:
        def attempt() -> None:
            with self._bucket.opened("write", self._key) as blob:
                blob.stage_block(label, data, validate_content=True, **self._bucket.once())

        try:
            if not self._is_frozen:
                self._bucket.retries(attempt)
        except ColdObjectError:
            self._is_frozen = True

    def _attempt_commit(self) -> str:
        with self._bucket.opened("write", self._key) as blob:
            reply = blob.commit_block_list(
                [BlobBlock(label) for label in self._in_order()],
                metadata={self.MARK: self._mark()},
                standard_blob_tier=self._tier,
                validate_content=True,
                **self._bucket.once(),
            )
        return str(reply["etag"]).strip('"')


def abort_uploads(bucket: AzureObjects, prefix: str) -> None:
    def empty(*include: str) -> set[str]:
        with bucket.explained("list the uploads to", prefix):
            start = bucket.prefix + prefix or None
            found = bucket.container().list_blobs(start, [*include] or None, **bucket.once())
            return {blob.name.removeprefix(bucket.prefix) for blob in found if not blob.size}

    if begun := bucket.retries(partial(empty, "uncommittedblobs")):
        for key in begun - bucket.retries(empty):
            _drop_blocks(bucket, key)


def _drop_blocks(bucket: AzureObjects, key: str) -> None:
    """By committing none of them. The conditions spare a blob that somebody has just finished."""

    def commit_none() -> str:
        with bucket.opened("abort the upload to", key) as blob:
            absent = MatchConditions.IfMissing
            reply = blob.commit_block_list([], match_condition=absent, **bucket.once())
        return str(reply["etag"]).strip('"')

    with suppress(ConditionError, ColdObjectError):
        bucket.retries(partial(bucket.delete, [key], bucket.retries(commit_none)))
