"""From a location to the source that reads it."""

from fnmatch import fnmatchcase
from pathlib import Path

from ckptflow.settings import Settings
from ckptflow.sources.base import FileSource
from ckptflow.sources.bucket import BucketSource
from ckptflow.sources.local import LocalSource
from ckptflow.sources.objects import Access
from ckptflow.sources.uris import is_uri, lies_in

LOCAL: FileSource = LocalSource()
_remembered: dict[str, str] = {}


def open_source(location: str, settings: Settings | None = None) -> FileSource:
    """Nothing is read yet. A bucket's source answers from one listing, so open it for each look."""
    return open_bucket(location, settings or Settings()) if is_uri(location) else LOCAL


def open_bucket(uri: str, settings: Settings) -> BucketSource:
    tables = [
        table
        for table in settings.sources.values()
        if (table.endpoint or table.profile)
        and (lies_in(uri, table.path) or fnmatchcase(f"{uri}/", f"{table.path}/*"))
    ]
    table = max(tables, key=lambda each: (each.path == uri, len(each.path)), default=None)
    access = Access(
        table.endpoint if table else None,
        table.profile if table else None,
        settings.s3.timeout,
        settings.s3.requester_pays,
    )
    return BucketSource(uri, access, [each for each in own_folders(settings) if is_uri(each)])


def own_folders(settings: Settings) -> tuple[str, ...]:
    """Where ckptflow itself writes, which no scan enters."""
    given = filter(None, (settings.archive, settings.catalog_location, settings.data_docs))
    return tuple(_remembered.get(each) or real_location(each) for each in given)


def remember_own_folders(settings: Settings) -> None:
    """From now on a scan does not touch them, and so goes on if their mount hangs."""
    given = filter(None, (settings.archive, settings.catalog_location, settings.data_docs))
    _remembered.update(zip(given, own_folders(settings), strict=True))


def real_location(location: str) -> str:
    """With its links followed. It asks no bucket."""
    return location.rstrip("/") if is_uri(location) else LOCAL.resolve(location)


def path_in(root: str | Path, name: str = ".") -> Path | str:
    """What a trainer is given: a `Path`, or a URI as a string."""
    if is_uri(str(root)):
        return root if name == "." else f"{root}/{name}"
    return Path(root, name)
