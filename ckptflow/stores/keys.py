"""What may name an object. The same rules hold in every store, so archives can be moved."""

import os
import re

from ckptflow.errors import StoreError

LOCKS = "locks/"
SHORT_LIVED = f"{LOCKS}."  # how the keys of tickets and trials start
SCRATCH = f"{SHORT_LIVED}probe"


def scratch_key() -> str:
    return f"{SCRATCH}-{os.urandom(16).hex()}"


def is_key(key: str) -> bool:
    return "\0" not in key and {"", ".", ".."}.isdisjoint(key.split("/"))


def checked_key(key: str) -> str:
    if not is_key(key):
        raise StoreError(f"{key!r} is not a path inside the archive.")
    return key


def checked_prefix(prefix: str) -> str:
    if prefix and not (prefix.endswith("/") and is_key(prefix[:-1])):
        raise StoreError(f"{prefix!r} is not a folder inside the archive.")
    return prefix


def lock_key(name: str) -> str:
    if not re.fullmatch(r"[^/]+", name):
        raise StoreError(f"{name!r} is not a name for a lock.")
    return checked_key(LOCKS + name)
