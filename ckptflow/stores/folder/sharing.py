"""A folder that its group may write to stays so throughout, whatever each user's umask is."""

import os
import stat
from contextlib import suppress
from pathlib import Path

from ckptflow.stores.keys import LOCKS


def is_shared(status: os.stat_result) -> bool:
    """A sticky folder, such as /tmp, is meant to keep its users apart."""
    return status.st_mode & (stat.S_IWGRP | stat.S_ISVTX) == stat.S_IWGRP


def share(root: Path, file: Path) -> None:
    """Open a new file, and the folders between it and the root, to the root's group."""
    # The default catalog is a store of its own, which is made inside the archive.
    is_catalog = root.name == "catalog" and os.path.isdir(root.parent / LOCKS)
    top = root.parent if is_catalog else root
    try:
        model = top.stat()
    except OSError:
        return
    if not is_shared(model):
        return
    for path in (file, *(each for each in file.parents if top in each.parents)):
        with suppress(OSError):  # it is another user's, or gone
            status = path.lstat()
            if stat.S_ISLNK(status.st_mode):
                continue
            if status.st_gid != model.st_gid:
                os.chown(path, -1, model.st_gid)
            wanted = 0o060 if path is file else model.st_mode & (stat.S_IRWXG | stat.S_ISGID)
            if wanted & ~status.st_mode:
                path.chmod(stat.S_IMODE(status.st_mode) | wanted)
