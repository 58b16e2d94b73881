"""Where things lie in an archive. Changing any of it changes the format version."""

import hashlib
import re
from functools import lru_cache
from typing import NewType

from ckptflow.errors import StoreError

FORMAT_VERSION = 3
CATALOG_FORMAT = 1  # its files only gain columns
FORMAT_KEY = "ckptflow.json"
REGISTRY_KEY = "runs.json"
META = "_meta"

# What a run's keys are made from: the name that it had first, unless another run's keys have that.
Home = NewType("Home", str)


def short_hash(*parts: object, size: int = 8) -> str:
    text = "\0".join(map(str, parts)).encode(errors="surrogateescape")
    return hashlib.blake2b(text, digest_size=size).hexdigest()


def _slug(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9._-]+", "-", text)[:80].strip("._-")


@lru_cache(maxsize=64)
def run_prefix(run: Home) -> str:
    """No part starts with an underscore, so runs `a` and `a/b` cannot collide."""
    parts = [
        part
        if part and _slug(part) == part
        else f"{_slug(part) or 'run'}-{short_hash(part, size=4)}"
        for part in run.split("/")
    ]
    return f"runs/{'/'.join(parts)}/"


def run_token(run: str) -> str:
    """A run's name as one safe file name."""
    return f"{_slug(run) or 'run'}-{short_hash(run, size=6)}"


def data_prefix(run: Home, name: str, version: str) -> str:
    return f"{run_prefix(run)}_data/{_slug(name) or 'model'}-{version}/"


def pieces_prefix(below_run: str) -> str:
    """Of the run that has this prefix for its records, or for a version's data."""
    return re.split(rf"/(?:{META}|_data)/", below_run)[0] + "/_data/_pieces/"


def is_piece(key: str) -> bool:
    return key.partition("/_data/")[2].startswith("_pieces/")


def require_known_format(found: object, where: str, newest: int = FORMAT_VERSION) -> None:
    if not isinstance(found, int):
        raise StoreError(f"{where}: holds no format version, so it is damaged or not ckptflow's.")
    if found > newest:
        raise StoreError(
            f"{where}: has format version {found}, newer than the version {newest} that "
            "this ckptflow reads. Upgrade ckptflow."
        )
