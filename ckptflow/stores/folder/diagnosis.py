"""Tries a folder as a store, with one hidden file that is removed again."""

import os
import shutil
import stat
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from ckptflow.model.command_lines import as_hint, quoted
from ckptflow.stores import disk
from ckptflow.stores.diagnosis import Check, clock_check
from ckptflow.stores.folder.sharing import is_shared
from ckptflow.stores.folder.store import FolderStore
from ckptflow.stores.keys import LOCKS
from ckptflow.stores.locks import file_lock
from ckptflow.text import human_size


def diagnose(store: FolderStore) -> Iterator[Check]:
    root = Path(store.uri())
    store.reach()
    folder = next(each for each in (root, *root.parents) if os.path.lexists(each))
    with disk.explained("write to", folder):
        free = shutil.disk_usage(folder).free
        with tempfile.NamedTemporaryFile(dir=folder, prefix=".ckptflow-doctor-") as trial:
            disk.write_at(trial.fileno(), b"ckptflow", 0)
            disk.sync_file(trial.fileno())
            ahead = time.time() - os.fstat(trial.fileno()).st_mtime
            with file_lock(Path(trial.name), 0) as lock:
                store.traits.lacks_locks = not lock.exclusive
    yield _permissions(root, folder)
    kind = store.traits.mount.kind if store.traits.mount else "An unknown kind"
    if doubt := store.traits.doubt():
        yield Check("locks" if store.traits.lacks_locks else "file system", "warning", doubt)
    else:
        yield Check("file system", "ok", f"{kind}, with {human_size(free)} free.")
        is_remote = store.traits.mount is not None and store.traits.mount.is_remote
        unseen = " Whether it reaches other hosts cannot be told from here." if is_remote else ""
        yield Check("locks", "ok", f"flock works.{unseen}")
    yield Check("checksums", "ok", "Files are read back after they are written.")
    yield clock_check(ahead)


def _permissions(root: Path, folder: Path) -> Check:
    if folder != root:
        return Check("permissions", "ok", f"It does not exist yet, and can be made in {folder}.")
    inside = [path for path in (*root.glob("*"), *root.glob("runs/*")) if path.is_dir()]
    inside += root.glob(f"{LOCKS}*")
    mending = as_hint(f"chmod -R g+rwX {quoted(str(root))}")
    if closed := [path for path in inside if not os.access(path, os.R_OK | os.W_OK)]:
        is_needed = any(path.parent != root / "runs" for path in closed)  # else others' runs
        return Check(
            "permissions",
            "error" if is_needed and closed[0].name != "lost+found" else "warning",
            f"{closed[0]} cannot be written. To share the folder, its owner runs {mending}.",
        )
    if is_shared(root.stat()):
        if private := [path for path in inside if not path.stat().st_mode & stat.S_IWGRP]:
            message = f"The group may write to {root}, but not to {private[0]}. Run {mending}."
            return Check("permissions", "warning", message)
        return Check("permissions", "ok", "It can be written, by its group too.")
    return Check("permissions", "ok", "It can be written.")
