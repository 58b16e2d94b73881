"""From a location to the source that reads it."""

from ckptflow.errors import UsageError
from ckptflow.sources.base import FileSource
from ckptflow.sources.local import LocalSource

LOCAL: FileSource = LocalSource()


def open_source(location: str) -> FileSource:
    if not location or (not location.startswith("/") and "://" in location):
        raise UsageError(f"The source {location!r} is not a path on a mounted disk.")
    return LOCAL
