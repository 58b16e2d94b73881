"""How much room a run folder's disk has."""

import os
import shutil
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
