"""How much room a run folder's disk has."""

import os
import shutil
from contextlib import suppress
from typing import NamedTuple


class Disk(NamedTuple):
    device: int
    free: int  # bytes that a user without privileges can still write


def disk_of(folder: str) -> Disk | None:
    """None if it does not say, as some network and FUSE file systems do not."""
    try:
        usage = shutil.disk_usage(folder)
        return Disk(os.stat(folder).st_dev, usage.free) if usage.total else None
    except OSError:
        return None


def size_at(location: str) -> int:
    """Of a file, or of all files in a folder."""
    total = 0
    inner = [] if os.path.islink(location) else os.walk(location)
    for path in [location, *(f"{at}/{name}" for at, _, names in inner for name in names)]:
        with suppress(OSError):
            total += 0 if os.path.isdir(path) else os.lstat(path).st_size
    return total
