"""Locations in a bucket. They stay strings, since a `Path` turns `s3://` into `s3:/`."""

import os
import re

from ckptflow.errors import UsageError
from ckptflow.stores.keys import is_key

SCHEME = "s3://"

_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+):(/+)(.*)", re.DOTALL)
_BUCKET = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{1,253}[A-Za-z0-9]")
_FORMS = "Give a path on a mounted disk, or s3://bucket/prefix."


def is_uri(location: str) -> bool:
    return location.startswith(SCHEME)


def as_location(given: str) -> str:
    """A path as it is, and a URI in its one spelling, even one that has been through a `Path`."""
    url = _URL.fullmatch(given)
    if url is None or (url[2] == "/" and os.path.isdir(f"{url[1]}:") and url[1] != "s3"):
        if not given or (not given.startswith("/") and "://" in given):
            raise UsageError(f"The source {given!r} is no location. {_FORMS}")
        return given
    if url[1].lower() != "s3":
        raise UsageError(
            f"{url[1]}:// sources are not supported. {_FORMS} The address of an S3-compatible "
            "server goes in AWS_ENDPOINT_URL, or in the source's `endpoint`."
        )
    bucket, _, key = url[3].rstrip("/").partition("/")
    if not _BUCKET.fullmatch(bucket):  # not quoted, since it may hold a password
        raise UsageError(f"The s3:// source does not start with a valid bucket name. {_FORMS}")
    if key and not is_key(key):
        raise UsageError(f"{given} has an empty, '.' or '..' part in its prefix. Remove it.")
    return uri_of(bucket, key)


def absolute(given: str) -> str:
    location = as_location(given)
    return location if is_uri(location) else os.path.abspath(os.path.expanduser(location))


def uri_of(bucket: str, key: str) -> str:
    return f"{SCHEME}{bucket}/{key}" if key else SCHEME + bucket


def bucket_and_key(uri: str) -> tuple[str, str]:
    bucket, _, key = uri.removeprefix(SCHEME).partition("/")
    return bucket, key


def host_of(location: str, host: str) -> str:
    """A bucket is its own host, so that its runs are the same from every machine."""
    return SCHEME + bucket_and_key(location)[0] if is_uri(location) else host


def lies_in(location: str, folder: str) -> bool:
    """Or is that folder."""
    return f"{location}/".startswith(f"{folder.rstrip('/')}/")
