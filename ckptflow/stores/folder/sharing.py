"""Who may use what a folder store makes.

What all runs use is open to a group that may write to the store, whatever each user's umask is.
What is one run's is that only as far as the group could read its source.
"""

import os
import stat
import tempfile
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from ckptflow.model.access import FILE, OPEN, Access, Limit
from ckptflow.stores import disk, permissions
from ckptflow.stores.keys import LOCKS

_RECORDS = "_meta"
Guard = Callable[[], None]  # raises if nothing may be made, as the store's folder is gone


def is_shared(status: os.stat_result) -> bool:
    """A sticky folder, such as /tmp, is meant to keep its users apart."""
    return status.st_mode & (stat.S_IWGRP | stat.S_ISVTX) == stat.S_IWGRP


def own_folders(root: Path, file: Path) -> list[Path]:
    """Those on the way to a file that are one run's alone, from `runs/RUN/_KIND` down."""
    names = file.relative_to(root).parts[:-1]
    starts = (n for n, name in enumerate(names) if name[0] == "_" and names[0] == "runs")
    return [root.joinpath(*names[: n + 1]) for n in range(next(starts, len(names)), len(names))]


def access_at(paths: Iterable[Path]) -> Access:
    """By their own modes. Those that are absent keep nobody out."""
    groups = set()
    for path in paths:
        with suppress(OSError):
            groups.add(permissions.limit_of(path, path.stat()))
    return Access(limits=tuple(Limit(FILE, group) for group in groups if group is not None))


def restrict(root: Path, path: Path, access: Access, guard: Guard, *, make: bool) -> None:
    if make and permissions.audience(access, path) is not True and not path.is_dir():
        with suppress(OSError):  # the first write will say what is wrong
            disk.make_folder(path, _maker(root, [path], access, guard))
    permissions.restrict(path, access)


def create(root: Path, file: Path, access: Access | None, guard: Guard) -> None:
    """A new, empty file. Without an `access`, it is as open as its run's folder."""
    guard()
    own = own_folders(root, file)
    for_folders = access.of_folders if access else access_at(own[:1])
    access = access._replace(mode=access.mode & 0o666) if access else for_folders
    os.close(disk.create(file, os.O_EXCL, access, _maker(root, own, for_folders, guard)))
    share(root, file, access)


def _maker(root: Path, own: list[Path], access: Access, guard: Guard) -> Callable[[Path], None]:
    def make(folder: Path) -> None:
        guard()
        permissions.make_folder(folder, access if folder in own else OPEN)
        if folder in own:
            share(root, folder, access)
        set_owner(folder, owner_of(own[0].with_name(_RECORDS) if folder in own else folder.parent))

    return make


def owner_of(path: Path) -> int | None:
    with suppress(OSError):
        return path.stat().st_uid
    return None


def set_owner(new: Path, owner: int | None) -> None:
    """Or what root writes would shut a user out of their own run or archive."""
    if owner and os.geteuid() == 0:
        with suppress(OSError):
            status = new.lstat()  # a hard link may be one to any file
            if not status.st_uid and (status.st_nlink == 1 or stat.S_ISDIR(status.st_mode)):
                os.chown(new, owner, -1, follow_symlinks=False)


def keep_owner(root: Path, new: Path, path: Path) -> None:
    """A file for this path gets the owner of its run's records, or of the file it replaces."""
    if os.geteuid() == 0:
        own = own_folders(root, path)
        set_owner(new, owner_of(own[0].with_name(_RECORDS) if own else path))


def shuts_out(folder: Path, access: Access, source: Path) -> bool:
    with suppress(OSError):
        status, user = folder.stat(), os.geteuid() or owner_of(source)
        if not user or status.st_uid in (0, user):
            return False
        readers = permissions.audience(access, folder)
        if readers is True or (readers is not False and readers == status.st_gid):
            return False
        # Some mounts show one owner for all that is written, whoever writes it.
        with tempfile.TemporaryFile(dir=folder.parent) as probe:
            return os.fstat(probe.fileno()).st_uid != status.st_uid
    return False


def share(root: Path, new: Path, access: Access = OPEN) -> None:
    """Open a new file or folder, and those above it that all runs use, to the root's group."""
    # The default catalog is a store of its own, which is made inside the archive.
    is_catalog = root.name == "catalog" and os.path.isdir(root.parent / LOCKS)
    top = root.parent if is_catalog else root
    try:
        model = top.stat()
    except OSError:
        return
    if not is_shared(model):
        return
    own, readers = own_folders(root, new), permissions.audience(access, new)
    paths = [each for each in new.parents if top in each.parents and each not in own]
    if readers is True or (readers is not False and readers == model.st_gid):
        paths.append(new)
    for path in paths:
        with suppress(OSError):  # it is another user's, or gone
            status = path.lstat()
            if stat.S_ISLNK(status.st_mode):
                continue
            if status.st_gid != model.st_gid:
                os.chown(path, -1, model.st_gid)
            is_folder = stat.S_ISDIR(status.st_mode)
            wanted = model.st_mode & (stat.S_IRWXG | stat.S_ISGID) if is_folder else 0o060
            if wanted & ~status.st_mode:
                path.chmod(stat.S_IMODE(status.st_mode) | wanted)
