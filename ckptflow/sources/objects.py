"""A bucket's objects, and their keys as folders and files."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple
from urllib.parse import quote

from ckptflow.model.checkpoints import NO_TOKEN
from ckptflow.sources.base import Kind, Status
from ckptflow.stores.buckets.base import Object
from ckptflow.stores.keys import is_key


class Access(NamedTuple):
    endpoint: str | None  # None: as for the archive, or as the profile says
    profile: str | None
    timeout: float
    requester_pays: bool


class ReplacedError(OSError):
    """The object is no longer the one that was listed."""


class Node:
    """A folder. Its time is that of the newest object below it."""

    def __init__(self) -> None:
        self.folders: dict[str, Node] = {}
        self.files: dict[str, Object] = {}
        self.odd: dict[str, Object] = {}  # objects that no file could stand for
        self.mtime_ns = 0

    @classmethod
    def of(cls, prefix: str, objects: Iterable[Object]) -> "Node":
        top = cls()
        for each in objects:
            top._add(each.key.removeprefix(prefix), each)
        return top

    def _add(self, path: str, added: Object) -> None:
        node = self
        while True:
            node.mtime_ns = max(node.mtime_ns, added.mtime_ns)
            name, slash, rest = path.partition("/")
            if not (path or added.size):
                return  # consoles and s3fs mark a folder with an empty `name/`
            if not is_key(name):
                node.odd[quote(path or "/", safe="").replace(".", "%2E")] = added
                return
            if slash:
                node.folders[name] = node.folders.get(name) or Node()
            else:
                node.files[name] = added
            if name in node.folders and (namesake := node.files.pop(name, None)) and namesake.size:
                node.odd[f"{name} (an object)"] = namesake
            if not slash:
                return
            node, path = node.folders[name], rest

    def below(self, path: str) -> "Node | None":
        node: Node | None = self
        for name in filter(None, path.split("/")):
            node = node and node.folders.get(name)
        return node

    def all_odd(self) -> Iterator[Object]:
        yield from self.odd.values()
        for folder in self.folders.values():
            yield from folder.all_odd()

    def status_of(self, name: str) -> Status | None:
        if name in self.folders:
            return self.folders[name].status
        if found := self.files.get(name) or self.odd.get(name):
            kind: Kind = "file" if name in self.files else "special"
            return Status(kind, found.size, found.mtime_ns, found.token)
        return None

    @property
    def status(self) -> Status:
        return Status("folder", 0, self.mtime_ns, NO_TOKEN)
