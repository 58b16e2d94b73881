"""A container of Azure Blob Storage."""

from collections.abc import Iterable, Iterator
from contextlib import suppress

from ckptflow.errors import ColdObjectError
from ckptflow.stores.azure import diagnosis
from ckptflow.stores.azure.objects import AzureObjects
from ckptflow.stores.azure.writer import BlockWriter, abort_uploads
from ckptflow.stores.base import Writer
from ckptflow.stores.buckets.sdk_bucket import WholeWriter
from ckptflow.stores.diagnosis import Check

_THAW_HOURS = 15  # at the standard priority


class AzureBucket(AzureObjects):
    def writer(self, key: str, parts: int, storage_class: str | None, resume: bool) -> Writer:
        if parts == 1:
            return WholeWriter(self, key, self.checked_class(storage_class))
        return BlockWriter(self, key, self.checked_class(storage_class), resume)

    def abort_uploads(self, prefix: str, known: Iterable[str]) -> None:
        abort_uploads(self, prefix)

    def thaw(self, key: str, days: int) -> int | None:
        """A blob leaves the Archive tier for good."""

        def attempt() -> int | None:
            properties = self.properties(key)
            if properties.blob_tier != "Archive":
                return None
            if not properties.archive_status:
                with self.opened("request the thaw of", key) as blob:
                    blob.set_standard_blob_tier("Cool", **self.once())
            return _THAW_HOURS

        with suppress(ColdObjectError):  # somebody else has just asked
            return self.retries(attempt)
        return _THAW_HOURS

    def diagnose(self, storage_class: str | None) -> Iterator[Check]:
        return diagnosis.diagnose(self, self.checked_class(storage_class))
