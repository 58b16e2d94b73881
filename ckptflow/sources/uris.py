"""The one parser of locations. They stay strings, since a `Path` turns `s3://` into `s3:/`."""

import glob
import os
import re
from pathlib import Path

from ckptflow.errors import UsageError
from ckptflow.model.placeholders import PLACEHOLDER
from ckptflow.stores.keys import is_key

SCHEME = "s3://"
Given = str | os.PathLike[str]

_BUCKET = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{1,253}[A-Za-z0-9]")
_S3 = re.compile(r"\s*s3[an]?(:|;?//)[/\\]*", re.IGNORECASE)
_REMOTE = re.compile(
    r"""
      //[^/]+ | \\\\                               # a share
    | (gs|az|https?|file|hdfs);?(?=//)             # a URL without its colon
    | ([^/]*@[^/]*|[\d.]{7,}|localhost):           # a host
    | [^/:]*:(?!-?\d{1,3}(?![\da-df-z]))           # any colon, but for those of lr:0.1 and 10:30
    | .*?/[a-z][a-z0-9]+:(?=/)                     # a URL that was joined to a folder
    """,
    re.VERBOSE,
)
_FORMS = "Give a path on a mounted disk, or s3://bucket/prefix."
_IF_MEANT = "If a folder really has such a name, put ./ before that name."


def is_uri(location: str) -> bool:
    return location.startswith(SCHEME)


def as_location(given: Given, key: str = "", base: Given = "", *, is_target: bool = False) -> str:
    """What a person gave: a path with its `~` filled in, or a URI without its last slash.

    A name that looks remote or unexpanded is refused, unless `./` stands before it or it exists
    in `base`. A relative target is not taken for existing, as the same mistake may have made it.
    """
    text = re.sub("^S3://", SCHEME, os.fspath(given))

    def refuse(why: str) -> UsageError:
        shown = re.sub(r"[^/:@]*:[^/@]+@", "...@", text)  # without a password
        return UsageError(f"{key}: {shown!r} {why}".removeprefix(": "))

    def is_meant(at: int) -> bool:
        """The name that has this letter."""
        path = text[:at] + text[at:].partition("/")[0]
        if path.split("/")[-2:-1] == ["."]:
            return True
        if is_uri(path := os.path.expanduser(path)) or (is_target and not os.path.isabs(path)):
            return False
        matches = glob.iglob(path, root_dir=base or None)
        return os.path.lexists(os.path.join(base, path)) or any(matches)

    if not text or "\0" in text:
        raise refuse(f"is no location. {_FORMS}")
    if (s3 := _S3.match(text)) and s3[0] != SCHEME:
        raise refuse(f"is no bucket's address. Write s3://bucket/prefix. {_IF_MEANT}")
    for found in PLACEHOLDER.finditer(text):
        if not is_meant(found.start()):
            raise refuse(f"holds {found[0]}, which was not expanded. Write it out. {_IF_MEANT}")
    if s3:
        bucket, _, prefix = text.removeprefix(SCHEME).rstrip("/").partition("/")
        if not _BUCKET.fullmatch(bucket):  # not quoted, since it may hold a password
            raise UsageError(
                f"The s3:// location does not start with a valid bucket name. {_FORMS} "
                "The server and the credentials go in AWS_ENDPOINT_URL and AWS_ACCESS_KEY_ID."
            )
        if PLACEHOLDER.search(text):
            prefix = "/".join(part for part in prefix.split("/") if part != ".")
        if prefix and not is_key(prefix):
            raise refuse("has an empty, '.' or '..' part in its prefix. Remove it.")
        return uri_of(bucket, prefix)
    # A target is made if it is missing, so `nas:1` would pass unnoticed.
    remote = _REMOTE.match(text) or (re.match("[^/:]*:", text) if is_target else None)
    if remote and not is_meant(remote.end()):
        raise refuse(
            f"looks like a URL or another machine's path, and those are not supported. {_FORMS} "
            f"The address of an S3-compatible server goes in AWS_ENDPOINT_URL. {_IF_MEANT}"
        )
    if (path := os.path.expanduser(text)).startswith("~") and not is_meant(0):
        raise refuse(f"names the home folder of an unknown user. Write it out. {_IF_MEANT}")
    return path


def absolute(given: Given, key: str = "", base: Given = "", *, is_target: bool = False) -> str:
    location = as_location(given, key, base, is_target=is_target)
    return location if is_uri(location) else os.path.abspath(os.path.join(base, location))


def text_of(source: Given) -> str:
    """A `Path` that was made from a URI has lost a slash."""
    text = os.fspath(source)
    return text if isinstance(source, str) else re.sub(r"^s3:/(?!/)", SCHEME, text)


def local_path(given: Given, key: str, base: Given = "", *, is_target: bool = False) -> Path:
    """Absolute, for what cannot lie in a bucket."""
    if is_uri(location := absolute(given, key, base, is_target=is_target)):
        raise UsageError(f"{key}: {location} lies in a bucket. Give a path on a mounted disk.")
    return Path(location)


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
