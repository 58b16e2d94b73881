"""From a location, as `sources/uris.py` gives it, to a store."""

import os
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from ckptflow.errors import UsageError
from ckptflow.installed import has_libraries
from ckptflow.model.clouds import CLOUDS
from ckptflow.settings import S3Options, Settings
from ckptflow.stores import proven  # noqa: F401 - its memory must exist before the first fork
from ckptflow.stores.base import Store
from ckptflow.stores.folder.store import FolderStore
from ckptflow.stores.folder.top import Top

if TYPE_CHECKING:
    from ckptflow.stores.buckets.base import Bucket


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
    scheme, _, rest = location.rstrip("/").partition("://")
    if scheme not in CLOUDS or not rest:
        return FolderStore(Path(os.path.abspath(location)), trust_mount, top)
    from ckptflow.stores.buckets.store import BucketStore

    name, _, prefix = rest.partition("/")
    bucket = bucket_class(scheme)(name, prefix and f"{prefix}/", s3 or S3Options())
    return BucketStore(location.rstrip("/"), bucket)


def bucket_class(scheme: str) -> "Callable[[str, str, S3Options], Bucket]":
    """Each SDK is slow to import, and two of them are extras."""
    package = CLOUDS[scheme]
    try:
        module = import_module(f"ckptflow.stores.{package}.bucket")
    except ImportError as error:
        if scheme == "s3":
            raise
        install = "." if has_libraries("flows") else "./light"
        raise UsageError(
            f"{scheme}:// needs the extra `{package}` ({error.name} is missing). "
            f"Run `pip install '{install}[{package}]'` in ckptflow's folder."
        ) from None
    return cast("type[Any]", getattr(module, f"{package.title()}Bucket"))
