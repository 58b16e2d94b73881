"""A folder's names, from the disk or from a listing, so that one set of rules reads both."""

import os
import stat
from collections.abc import Iterable
from functools import cached_property
from typing import BinaryIO

from ckptflow.formats.common.damage import DamageError, LimitError
from ckptflow.formats.common.decoding import escape_non_utf8
from ckptflow.model.saves import OWN_PREFIX, FileEntry, Role


def open_regular(location: str) -> BinaryIO:
    """Open a file without following a link or waiting on a pipe that has taken its place."""
    if not stat.S_ISREG(os.lstat(location).st_mode):
        raise DamageError("unreadable", "not a regular file")
    return open(
        location,
        "rb",
        opener=lambda path, flags: os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK),
    )


def describe_os_error(error: OSError) -> str:
    cause = f"cannot be read ({error.strerror or error})"
    return f"{cause}; grant read access" if isinstance(error, PermissionError) else cause


class Folder:
    """One level of a tree. Links are noted and never followed."""

    def __init__(self, name: str, location: str | None, exclude: frozenset[str] = frozenset()):
        self.name = name
        self.location = location  # None: a folder that is only named by a listing
        self.files: dict[str, os.DirEntry[str] | None] = {}
        self.links: list[str] = []
        self.specials: list[str] = []  # pipes, sockets and devices
        self.garbled: list[str] = []  # printable forms of the names that are not UTF-8
        self.error: OSError | None = None
        self._exclude = exclude
        self._children: dict[str, str] = {}
        if location is not None:
            try:
                self._list(location)
            except OSError as error:
                self.error = error

    @classmethod
    def from_paths(cls, paths: Iterable[str]) -> "Folder":
        root = cls("", None)
        for path in paths:
            folder = root
            *parents, name = path.split("/")
            for parent in parents:
                if parent not in folder.subfolders:
                    folder.subfolders[parent] = cls(parent, None)
                folder = folder.subfolders[parent]
            folder.files[name] = None
        return root

    def _list(self, location: str) -> None:
        with os.scandir(location) as entries:
            for entry in entries:
                name = entry.name
                if name[0] == "." and name.startswith(OWN_PREFIX):
                    continue
                if not name.isascii() and (shown := escape_non_utf8(name)) != name:
                    name = shown
                    self.garbled.append(name)
                if entry.is_file(follow_symlinks=False):
                    self.files[name] = entry
                elif entry.is_dir(follow_symlinks=False):
                    if entry.path not in self._exclude:
                        self._children[name] = entry.path
                elif entry.is_symlink():
                    self.links.append(name)
                else:
                    self.specials.append(name)

    @cached_property
    def subfolders(self) -> dict[str, "Folder"]:
        listed = (Folder(name, path, self._exclude) for name, path in self._children.items())
        return {
            child.name: child
            for child in listed
            if not child.is_archive and not isinstance(child.error, FileNotFoundError)
        }

    @property
    def is_archive(self) -> bool:
        return "ckptflow.json" in self.files and "runs" in self._children

    @property
    def is_environment(self) -> bool:
        return "pyvenv.cfg" in self.files or "conda-meta" in self._children

    @property
    def is_empty(self) -> bool:
        return not self.subfolders and all(name.startswith(".") for name in self.files)

    @property
    def listed(self) -> bool:
        return self.location is None

    def descend(self) -> list[tuple[str, "Folder"]]:
        """This folder and all below it, each with the prefix of its files' paths."""
        found = [("", self)]
        for prefix, folder in found:
            if folder._children or folder.location is None:
                found += [(f"{prefix}{name}/", child) for name, child in folder.subfolders.items()]
        return found

    def entry(self, name: str, role: Role, path: str | None = None) -> FileEntry | None:
        """A file's status, or None if it has vanished since the folder was listed."""
        found = self.files[name]
        if found is None:
            return FileEntry(path or name, role)
        try:
            status = found.stat(follow_symlinks=False)
        except FileNotFoundError:
            return None
        except OSError:
            return FileEntry(path or name, role, 0)  # no inode: reported as unreadable
        return FileEntry(
            path or name,
            role,
            status.st_size,
            status.st_mtime_ns,
            (status.st_ctime_ns, status.st_ino),
        )

    def modified_at(self) -> float | None:
        try:
            return None if self.location is None else os.lstat(self.location).st_mtime
        except OSError:
            return None

    def read(self, name: str, limit: int) -> bytes:
        """A whole state or pointer file."""
        found = self.files[name]
        if found is None:
            raise DamageError("unreadable", "only named by a listing")
        try:
            with open_regular(found.path) as file:
                if os.fstat(file.fileno()).st_size > limit:
                    raise LimitError("its size", limit)
                return file.read()
        except OSError as error:
            raise DamageError("unreadable", describe_os_error(error)) from None

    def peek(self, name: str, count: int) -> bytes:
        """A file's first bytes, or its last if `count` is negative; none if it cannot be read."""
        found = self.files[name]
        if found is None:
            return b""
        try:
            with open_regular(found.path) as file:
                if count < 0:
                    file.seek(count, os.SEEK_END)
                return file.read(abs(count))
        except (OSError, DamageError):
            return b""
