"""A folder's names, from a source or from a listing, so that one set of rules reads both."""

import io
import posixpath
from collections.abc import Collection, Iterable
from functools import cached_property

from ckptflow.formats.common.damage import DamageError, LimitError
from ckptflow.model.checkpoints import OWN_PREFIX, FileEntry, Role
from ckptflow.sources.base import FileSource, Kind, NotAFileError, kind_at, status_at


def describe_os_error(error: OSError) -> str:
    if isinstance(error, NotAFileError):
        return "not a regular file"
    cause = f"cannot be read ({error.strerror or error})"
    return f"{cause}; grant read access" if isinstance(error, PermissionError) else cause


class Folder:
    """One level of a tree. Links are noted, and followed only on request."""

    def __init__(
        self,
        name: str,
        source: FileSource | None = None,  # None: a folder that is only named by a listing
        location: str = "",
        exclude: frozenset[str] = frozenset(),
    ) -> None:
        self.name = name
        self.location = location
        self.files: dict[str, str] = {}  # name -> location
        self.links: list[str] = []
        self.followed: dict[str, str] = {}  # links that count as files or folders -> target
        self.specials: list[str] = []  # pipes, sockets and devices
        self.own: list[str] = []  # what ckptflow keeps there
        self.error: OSError | None = None
        self.source = source
        self._exclude = exclude
        self._children: dict[str, str] = {}
        if source is not None:
            try:
                self._list(source)
            except OSError as error:
                self.error = error

    @classmethod
    def from_paths(cls, paths: Iterable[str]) -> "Folder":
        root = cls("")
        for path in paths:
            folder = root
            *parents, name = path.split("/")
            for parent in parents:
                if parent not in folder.subfolders:
                    folder.subfolders[parent] = cls(parent)
                folder = folder.subfolders[parent]
            folder.files[name] = path
        return root

    def _list(self, source: FileSource) -> None:
        prefix = self.location.removesuffix("/") + "/"
        for name, kind in source.list(self.location):
            if name[0] == "." and name.startswith(OWN_PREFIX):
                self.own.append(name)
                continue
            location = prefix + name
            if kind == "file":
                self.files[name] = location
            elif kind == "folder":
                if location not in self._exclude:
                    self._children[name] = location
            elif kind == "link":
                self.links.append(name)
            else:
                self.specials.append(name)

    def target_of(self, link: str) -> tuple[Kind | None, str]:
        """No kind if it leads nowhere, or into what is excluded."""
        if self.source is None:
            return None, ""
        target = self.source.resolve(posixpath.join(self.location, link))
        is_excluded = any(f"{target}/".startswith(f"{each}/") for each in self._exclude)
        return None if is_excluded else kind_at(self.source, target), target

    def follow(self, link: str, kind: Kind, target: str) -> None:
        """From now on the link counts as the file or folder that it leads to."""
        self.links.remove(link)
        self.followed[link] = target
        if kind == "file":
            self.files[link] = target
        else:
            self.subfolders[link] = Folder(link, self.source, target, self._exclude)
            self._children[link] = target

    @cached_property
    def subfolders(self) -> dict[str, "Folder"]:
        listed = (Folder(n, self.source, at, self._exclude) for n, at in self._children.items())
        return {
            child.name: child
            for child in listed
            if not child.is_archive and not isinstance(child.error, FileNotFoundError)
        }

    @property
    def folder_names(self) -> Collection[str]:
        """Unlike `subfolders`, it lists none of them."""
        return self.subfolders.keys() if self.source is None else self._children.keys()

    def release(self) -> None:
        """A large tree is not kept in memory. Its sub-folders are listed again if need be."""
        self.__dict__.pop("subfolders", None)

    def forget(self, names: Iterable[str]) -> None:
        """From now on these sub-folders are not there."""
        for name in list(names):
            del self._children[name]
            self.__dict__.get("subfolders", {}).pop(name, None)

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
        return self.source is None

    def descend(self) -> list[tuple[str, "Folder"]]:
        """This folder and all below it, each with the prefix of its files' paths."""
        found = [("", self)]
        for prefix, folder in found:
            if folder._children or folder.source is None:
                found += [(f"{prefix}{name}/", child) for name, child in folder.subfolders.items()]
        return found

    def entry(self, name: str, role: Role, path: str | None = None) -> FileEntry | None:
        """A file's status, or None if it has vanished since the folder was listed."""
        if self.source is None:
            return FileEntry(path or name, role)
        try:
            _, size, mtime_ns, token = self.source.stat(self.files[name])
        except FileNotFoundError:
            return None
        except OSError:
            return FileEntry(path or name, role, 0)  # no token: reported as unreadable
        return FileEntry(path or name, role, size, mtime_ns, token)

    def holds(self, path: str) -> bool:
        """Whether anything lies at this path within it, at any depth."""
        location = posixpath.join(self.location, path)
        return self.source is not None and status_at(self.source, location) is not None

    def modified_at(self) -> float | None:
        if self.source is None or not (status := status_at(self.source, self.location)):
            return None
        seconds, nanoseconds = divmod(status.mtime_ns, 10**9)
        return seconds + nanoseconds * 1e-9  # rounded as `st_mtime` is

    def read(self, name: str, limit: int) -> bytes:
        """A whole state or pointer file."""
        if self.source is None:
            raise DamageError("unreadable", "only named by a listing")
        try:
            with self.source.open(self.files[name]) as file:
                if file.seek(0, io.SEEK_END) > limit:
                    raise LimitError("its size", limit)
                file.seek(0)
                return file.read()
        except OSError as error:
            raise DamageError("unreadable", describe_os_error(error)) from None

    def peek(self, name: str, count: int) -> bytes:
        """A file's first bytes, or its last if `count` is negative; none if it cannot be read."""
        if self.source is None:
            return b""
        try:
            with self.source.open(self.files[name]) as file:
                if count < 0:
                    file.seek(count, io.SEEK_END)
                return file.read(abs(count))
        except OSError:
            return b""
