"""From what the user typed to a store."""

import os
import re
from pathlib import Path

from ckptflow.errors import UsageError
from ckptflow.settings import S3Options, Settings
from ckptflow.stores import proven  # noqa: F401 - its memory must exist before the first fork
from ckptflow.stores.base import Store
from ckptflow.stores.folder.store import FolderStore
from ckptflow.stores.keys import is_key

S3_TIMEOUT = 30.0  # seconds of silence after which a request is tried again

_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*)://(.*)", re.DOTALL)
_BUCKET = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{1,253}[A-Za-z0-9]")
_FORMS = "Give a folder or s3://bucket/prefix."


def open_configured(location: str, settings: Settings, s3_timeout: float | None = None) -> Store:
    timeout = s3_timeout or settings.s3.timeout or settings.s3_timeout
    return open_store(
        location, s3_timeout=timeout, s3=settings.s3, trust_mount=settings.trust_mount
    )


def open_store(
    location: str,
    *,
    s3_timeout: float = S3_TIMEOUT,
    s3: S3Options | None = None,
    trust_mount: bool = False,
) -> Store:
    """Nothing is read or created until the store is used."""
    url = _URL.fullmatch(location)
    if url is None:
        if not location or "\0" in location or location.lower().startswith("s3:"):
            raise UsageError(f"{location!r} is not a location. {_FORMS}")
        return FolderStore(Path(os.path.abspath(os.path.expanduser(location))), trust_mount)
    scheme, rest = url.groups()
    if scheme.lower() != "s3":
        raise UsageError(
            f"{scheme}:// locations are not supported. {_FORMS} "
            "The address of an S3-compatible server goes in AWS_ENDPOINT_URL."
        )
    bucket, _, prefix = rest.rstrip("/").partition("/")
    if not _BUCKET.fullmatch(bucket):
        # Not quoted, since it may hold a password.
        raise UsageError(
            f"The s3:// location does not start with a valid bucket name. {_FORMS} "
            "The server and the credentials go in AWS_ENDPOINT_URL and AWS_ACCESS_KEY_ID."
        )
    if prefix and not is_key(prefix):
        raise UsageError(f"{location} has an empty, '.' or '..' part in its prefix. Remove it.")

    from ckptflow.stores.s3.store import S3Store

    return S3Store(bucket, prefix, s3_timeout, s3 or S3Options())
