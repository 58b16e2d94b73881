"""Reads an `Access` off a disk, and holds a file or a folder to one."""

import grp
import hashlib
import os
import re
import stat
import struct
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

from ckptflow.model.access import FILE, INNER_FOLDER, PRIVATE, Access, Limit

_READ, _ENTER = stat.S_IROTH, stat.S_IXOTH
_ACL, _ACL_OWNER, _ACL_OTHERS = "system.posix_acl_access", 0x01, 0x20


def limit_of(path: str | Path, status: os.stat_result) -> str | None:
    """The group that may read the file or enter the folder: "" for none, None if everybody may."""
    needed = _ENTER if stat.S_ISDIR(status.st_mode) else _READ
    if not status.st_mode >> 3 & needed:
        return ""
    denied = {tag for tag, bits, _ in _acl_of(path) if not bits & needed} - {_ACL_OWNER}
    if status.st_mode & needed and not denied:
        return None
    # With an ACL, the group's bits are only a mask.
    return "" if denied - {_ACL_OTHERS} else _name_of(status.st_gid)


def _acl_of(path: str | Path) -> list[tuple[int, int, int]]:
    try:
        return list(struct.iter_unpack("<HHI", os.getxattr(path, _ACL)[4:]))
    except (AttributeError, OSError):
        return []


@cache
def _name_of(gid: int) -> str:
    """Another machine may number its groups otherwise."""
    try:
        return grp.getgrgid(gid).gr_name
    except KeyError:
        return str(gid)


@cache
def _gid_of(name: str) -> int | None:
    try:
        return int(name) if name.isdecimal() else grp.getgrnam(name).gr_gid
    except (KeyError, ValueError):
        return None


def _hash(folder: str | Path) -> str:
    return hashlib.blake2s(os.fsencode(folder), digest_size=4).hexdigest()


def access_reader(run: str | None = None) -> Callable[[str | Path], Access]:
    """Tells who can read each file or enter each folder, and looks at each folder on the way once.

    `run` is a real path. The function raises `OSError` for what it cannot examine.
    """

    @cache
    def of_folder(folder: str) -> Access:
        if (real := os.path.realpath(folder)) != folder:
            return of_folder(real)
        above = Access() if folder == "/" else of_folder(os.path.dirname(folder))
        if (group := limit_of(folder, os.stat(folder))) is None:
            return above
        by = INNER_FOLDER if run and folder.startswith(f"{run}/") else _hash(folder)
        return above & Access(limits=(Limit(by, group),))

    def of(path: str | Path) -> Access:
        status = os.lstat(path)
        if stat.S_ISLNK(status.st_mode):
            status = os.stat(path := os.path.realpath(path))
        if stat.S_ISDIR(status.st_mode):
            return of_folder(str(path))
        own = () if (group := limit_of(path, status)) is None else (Limit(FILE, group),)
        return Access(status.st_mode & 0o777, (*own, *of_folder(os.path.dirname(path)).limits))

    return of


def access_of_new_files(folder: Path) -> Access:
    """Of those that this user will write there, as far as the folder and the umask tell."""
    access, status, mask = access_reader()(folder), folder.stat(), _umask()
    with suppress(AttributeError, OSError):
        os.getxattr(folder, "system.posix_acl_default")  # it takes the umask's place
        return access
    if not mask & (stat.S_IRGRP | _READ):
        return access
    gid = status.st_gid if status.st_mode & stat.S_ISGID else os.getegid()
    return access & Access(limits=(Limit(FILE, "" if mask & stat.S_IRGRP else _name_of(gid)),))


def audience(access: Access, path: Path) -> int | bool:
    """Who may read a copy at this path: True for everybody, False for its owner, else a gid."""
    limits = set(access.limits)
    # A folder that the copy lies in too keeps the same people from both.
    named = {each.by for each in limits} - {FILE, INNER_FOLDER}
    for folder in Path(os.path.realpath(path)).parents if named else ():
        with suppress(OSError):
            if (by := _hash(folder)) in named:
                group = limit_of(folder, folder.stat())
                limits = {e for e in limits if e.by != by or group not in ("", e.group)}
    groups = {each.group for each in limits}
    if len(groups) != 1:
        return not groups
    gid = _gid_of(name) if (name := groups.pop()) else None
    return False if gid is None else gid


def create(path: Path, flags: int, access: Access) -> int:
    """Open a file, which is at no moment more open than that."""
    readers, mode = audience(access, path), access.mode & 0o777 | 0o600
    descriptor = os.open(path, flags | os.O_CREAT, mode if readers is True else mode & 0o700)
    if readers is not True:  # also if it was there
        _hold(descriptor, readers, mode & ~_umask())
    return descriptor


def make_folder(path: Path, access: Access) -> None:
    readers = audience(access, path)
    os.mkdir(path, 0o777 if readers is True else 0o700)
    if not isinstance(readers, bool):
        _hold(path, readers, 0o777 & ~_umask())


def make_folders(path: Path, access: Access) -> None:
    """Those that are missing."""
    if not path.is_dir():
        if not os.path.lexists(path.parent):
            make_folders(path.parent, access)
        try:
            make_folder(path, access)
        except FileExistsError:
            if not path.is_dir():
                raise


def restrict(
    path: Path, access: Access, *, bound_for: Path | None = None, regroup: bool = False
) -> None:
    """Take away what is too much, if it is there and this user's.

    With `regroup`, its group's rights pass to the readers' group even if that had none.
    """
    if (readers := audience(access, bound_for or path)) is not True:
        with suppress(OSError):
            status = path.lstat()
            if status.st_mode & 0o077 and not stat.S_ISLNK(status.st_mode):
                # Another group than its own has had the rights of everybody.
                mode = status.st_mode
                _hold(path, readers, mode if regroup or readers == status.st_gid else mode << 3)


def close_own_folder(folder: Path) -> None:
    """Not one such as /tmp, which is there for all."""
    if not folder.stat().st_mode & stat.S_ISVTX:
        restrict(folder.resolve(), PRIVATE)


def _hold(target: int | Path, readers: int | bool, mode: int) -> None:
    """Give the group's bits of `mode` to these readers, and none to anybody else."""
    with suppress(OSError):  # some file systems have no modes
        status, shared = os.stat(target), 0
        if readers is not False:
            with suppress(OSError, OverflowError):  # the user is not in that group
                if status.st_gid != readers:
                    os.chown(target, -1, readers)
                with suppress(AttributeError, OSError):  # an inherited list would let others in
                    os.removexattr(target, _ACL)
                shared = mode & 0o070
        if (wanted := stat.S_IMODE(status.st_mode) & ~0o077 | shared) != status.st_mode & 0o7777:
            os.chmod(target, wanted)


def _umask() -> int:
    """`os.umask` tells it only by changing it, for every thread."""
    with suppress(OSError):
        if found := re.search(rb"Umask:\s*(\d+)", Path("/proc/self/status").read_bytes()):
            return int(found[1], 8)
    return 0o022
