"""A bucket of Google Cloud Storage."""

from collections.abc import Iterable, Iterator

from ckptflow.stores.base import Writer
from ckptflow.stores.buckets.sdk_bucket import WholeWriter
from ckptflow.stores.diagnosis import Check
from ckptflow.stores.gcs import diagnosis
from ckptflow.stores.gcs.objects import GcsObjects
from ckptflow.stores.gcs.writer import ComposingWriter, abort_uploads


class GcsBucket(GcsObjects):
    def writer(self, key: str, parts: int, storage_class: str | None, resume: bool) -> Writer:
        if parts == 1:
            return WholeWriter(self, key, self.checked_class(storage_class))
        return ComposingWriter(self, key, self.checked_class(storage_class), resume)

    def abort_uploads(self, prefix: str, known: Iterable[str]) -> None:
        abort_uploads(self, prefix)

    def thaw(self, key: str, days: int) -> int | None:
        """Every class can be read at once."""
        return None

    def diagnose(self, storage_class: str | None) -> Iterator[Check]:
        return diagnosis.diagnose(self, self.checked_class(storage_class))
