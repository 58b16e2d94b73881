"""The archive's format version. Older ones are read as they are, and raised by the first write."""

import threading

from ckptflow.archive.codec import decode_or_none, encode
from ckptflow.archive.layout import FORMAT_KEY, FORMAT_VERSION, require_known_format
from ckptflow.archive.records import FormatRecord
from ckptflow.log import log
from ckptflow.stores.base import Store


def format_of(store: Store) -> int | None:
    """None if there is no archive yet. One of a newer format is refused."""
    if (data := store.get(FORMAT_KEY)) is None:
        return None
    record = decode_or_none(data, FormatRecord)
    require_known_format(record and record.format_version, store.uri(FORMAT_KEY))
    return record.format_version if record else None


class FormatVersion:
    """Remembers what was last read of it, so that a write costs no further request."""

    def __init__(self, archive: Store) -> None:
        self._archive = archive
        self._version: int | None = None
        self._mutex, self._is_raising = threading.RLock(), False

    def read(self) -> int | None:
        self._version = version = format_of(self._archive)
        return version

    def make_current(self) -> None:
        """For `Store.before_write`. It takes no lock, since all who race write the same bytes."""
        if self._version == FORMAT_VERSION:
            return
        with self._mutex:
            if self._is_raising or (before := self.read()) == FORMAT_VERSION:
                return
            self._is_raising = True  # its own write comes by here too
            try:
                self._archive.put(FORMAT_KEY, encode(FormatRecord(FORMAT_VERSION)))
            finally:
                self._is_raising = False
            self._version = FORMAT_VERSION
        if before:
            log.info(
                f"{self._archive.uri()} now has format version {FORMAT_VERSION}, which earlier "
                "releases refuse. Upgrade every host that uses it."
            )
