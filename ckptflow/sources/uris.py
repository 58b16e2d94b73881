"""The one parser of locations. They stay strings, since a `Path` turns `s3://` into `s3:/`."""

import glob
import os
import re
from pathlib import Path

from ckptflow.errors import UsageError
from ckptflow.model.clouds import SCHEMES
from ckptflow.model.placeholders import PLACEHOLDER
from ckptflow.stores.keys import is_key

Given = str | os.PathLike[str]

_BUCKET = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{1,253}[A-Za-z0-9]")
# Each scheme, as other tools spell it and as it is mistyped.
_CLOUD = re.compile(
    r"\s*((?P<s3>s3[an]?)|(?P<gs>gc?s)|(?P<az>az|azure|abfss?|wasbs?))(:|;?//)[/\\]*", re.IGNORECASE
)
_LOGINS = {
    "s3": "The server and the credentials go in AWS_ENDPOINT_URL and AWS_ACCESS_KEY_ID.",
    "gs": "The credentials are Google's default ones.",
    "az": "The account goes in AZURE_STORAGE_ACCOUNT or AZURE_STORAGE_CONNECTION_STRING.",
}
_REMOTE = re.compile(
    r"""
      //[^/]+ | \\\\                               # a share
    | (https?|file|hdfs);?(?=//)                   # a URL without its colon
    | ([^/]*@[^/]*|[\d.]{7,}|localhost):           # a host
    | [^/:]*:(?!-?\d{1,3}(?![\da-df-z]))           # any colon, but for those of lr:0.1 and 10:30
    | .*?/[a-z][a-z0-9]+:(?=/)                     # a URL that was joined to a folder
    """,
    re.VERBOSE,
)
_FORMS = "Give a path on a mounted disk, s3://bucket/prefix, gs://bucket/prefix or az://container/prefix."
_IF_MEANT = "If a folder really has such a name, put ./ before that name."


def is_uri(location: str) -> bool:
    return location.startswith(SCHEMES)


def as_location(given: Given, key: str = "", base: Given = "", *, is_target: bool = False) -> str:
    """What a person gave: a path with its `~` filled in, or a URI without its last slash.

    A name that looks remote or unexpanded is refused, unless `./` stands before it or it exists
    in `base`. A relative target is not taken for existing, as the same mistake may have made it.
    """
    text = re.sub("(?i)^(s3|gs|az)://", lambda found: found[0].lower(), os.fspath(given))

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
    cloud = _CLOUD.match(text)
    scheme = next((name for name in _LOGINS if cloud and cloud[name]), "")
    if cloud and cloud[0] != f"{scheme}://":
        if scheme == "s3" or "/" in cloud[0]:
            form = f"{scheme}://{'container' if scheme == 'az' else 'bucket'}/prefix"
            raise refuse(f"is no bucket's address. Write {form}. {_IF_MEANT}")
        cloud = None  # such as gs:4, which a sweep may well call a folder
    for found in PLACEHOLDER.finditer(text):
        if not is_meant(found.start()):
            raise refuse(f"holds {found[0]}, which was not expanded. Write it out. {_IF_MEANT}")
    if cloud:
        bucket, _, prefix = text[cloud.end() :].rstrip("/").partition("/")
        if not _BUCKET.fullmatch(bucket):  # not quoted, since it may hold a password
            raise UsageError(
                f"The {scheme}:// location does not start with a valid bucket name. {_FORMS} "
                + _LOGINS[scheme]
            )
        if scheme == "s3" and bucket.endswith(("--x-s3", "--xa-s3")):
            raise refuse(
                "lies in a directory bucket (S3 Express), and those are not supported. "
                "Use a general purpose bucket."
            )
        if PLACEHOLDER.search(text):
            prefix = "/".join(part for part in prefix.split("/") if part != ".")
        if prefix and not is_key(prefix):
            raise refuse("has an empty, '.' or '..' part in its prefix. Remove it.")
        if scheme == "az" and re.search(r"\\|\.(/|$)", prefix):  # its listings would be empty
            raise refuse(
                "has a backslash, or a part ending in a dot, which Azure would change. Remove it."
            )
        return uri_of(cloud[0] + bucket, prefix)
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
    return text if isinstance(source, str) else re.sub(r"^(s3|gs|az):/(?!/)", r"\1://", text)


def local_path(given: Given, key: str, base: Given = "", *, is_target: bool = False) -> Path:
    """Absolute, for what cannot lie in a bucket."""
    if is_uri(location := absolute(given, key, base, is_target=is_target)):
        raise UsageError(f"{key}: {location} lies in a bucket. Give a path on a mounted disk.")
    return Path(location)


def uri_of(bucket: str, key: str) -> str:
    return f"{bucket}/{key}" if key else bucket


def bucket_and_key(uri: str) -> tuple[str, str]:
    """The bucket has its scheme, as in s3://name."""
    parts = uri.split("/", 3)
    return "/".join(parts[:3]), "".join(parts[3:])


def host_of(location: str, host: str) -> str:
    """A bucket is its own host, so that its runs are the same from every machine."""
    return bucket_and_key(location)[0] if is_uri(location) else host


def lies_in(location: str, folder: str) -> bool:
    """Or is that folder."""
    return f"{location}/".startswith(f"{folder.rstrip('/')}/")
