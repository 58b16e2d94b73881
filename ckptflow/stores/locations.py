"""From a location, as `sources/uris.py` gives it, to a store."""

import os
from pathlib import Path

from ckptflow.settings import S3Options, Settings
from ckptflow.stores import proven  # noqa: F401 - its memory must exist before the first fork
from ckptflow.stores.base import Store
from ckptflow.stores.folder.store import FolderStore
from ckptflow.stores.folder.top import Top


def open_configured(location: str, settings: Settings, *, is_in_use: bool = False) -> Store:
    """The archive or the catalog, whose folder no write makes. For `is_in_use`, see `Top`."""
    is_archive = f"{location}/".startswith(f"{settings.archive}/")
    role, folder = ("archive", settings.archive) if is_archive else ("catalog", location)
    return open_store(
        location,
        s3=settings.s3,
        trust_mount=settings.trust_mount,
        top=Top(Path(os.path.abspath(folder)), role, is_in_use),
    )


def open_store(
    location: str,
    *,
    s3: S3Options | None = None,
    trust_mount: bool = False,
    top: Top | None = None,
) -> Store:
    """Nothing is read or created until the store is used."""
    if not location.startswith("s3://"):
        return FolderStore(Path(os.path.abspath(location)), trust_mount, top)
    from ckptflow.stores.s3.store import S3Store

    bucket, _, prefix = location.removeprefix("s3://").rstrip("/").partition("/")
    return S3Store(bucket, prefix, s3 or S3Options())
