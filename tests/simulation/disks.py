"""The hosts' disks. One at a time is at the path that all hosts use, and the rest out of sight."""

import os
import re
import shutil
from dataclasses import dataclass, field
from typing import NamedTuple
from urllib.parse import unquote

from tests.simulation.layouts import name_of

OWN_FILES = ".ckptflow-"
_ASIDE = re.compile(r"^(?:[^/]+/)?\.ckptflow-([0-9a-f]+)-([^/]+)\.(aside|gone|kept|named|cut)\b")


def _as_a_folder(match):
    return f"{OWN_FILES}{match[3]}/{match[1]}/{unquote(match[2])}"


@dataclass(eq=False)
class Folder:
    """A run folder, and the state of the trainer that saves into it."""

    host: str
    name: str
    job: object
    step: int = 90  # steps have three digits, so that their text order is no sign of a copy
    skew: float = 0
    caught_up: int = 0  # the serial of the newest save that it wrote or resumed from
    known: bool = False  # a command has recorded it, at this path
    known_on: str | None = None  # and under this host name
    prepared: bool = False
    exists: bool = True
    place: object = field(default_factory=object)  # shared with those that were deleted there
    start: object = None  # of its trainer
    launch: object = None  # the last start there that `resume` may have recorded
    moves_pointer: bool = True

    def __str__(self):
        return f"{self.host}:{self.name}"


class Listing(NamedTuple):
    files: dict  # what a trainer sees
    hidden: dict  # what lies in ckptflow's own folders
    mtimes: dict

    def set_aside(self):
        """The files of each whole save that `resume` has moved away."""
        saves = {}
        for path, data in self.hidden.items():
            if path.startswith((f"{OWN_FILES}kept/", f"{OWN_FILES}named/")):
                _, key, inner = path.split("/", 2)
                saves.setdefault(key, {})[inner] = data
        return list(saves.values())


def read_folder(root):
    listing = Listing({}, {}, {})
    for parent, _, names in os.walk(root):
        below = parent[len(str(root)) + 1 :]
        listing.mtimes[below] = os.stat(parent).st_mtime_ns
        for path in (os.path.join(below, name) for name in names):
            with open(os.path.join(root, path), "rb") as file:
                place = listing.hidden if path.startswith(OWN_FILES) else listing.files
                place[_ASIDE.sub(_as_a_folder, path)] = file.read()
                listing.mtimes[path] = os.fstat(file.fileno()).st_mtime_ns
    return listing


class Disks:
    def __init__(self, root, shared):
        self._root, self._shared = root, shared
        self.mount = root / "scratch"
        self.mount.mkdir()
        self._mounted = "a"

    def go_to(self, host):
        if not self.sees(host):
            self.mount.rename(self._root / f"disk-{self._mounted}")
            (self._root / f"disk-{host}").mkdir(exist_ok=True)
            (self._root / f"disk-{host}").rename(self.mount)
            self._mounted = host

    def sees(self, host):
        return self._shared or host == self._mounted

    def path(self, folder):
        self.go_to(folder.host)
        return self.mount / folder.name

    def read(self, folder):
        disk = self.mount if self.sees(folder.host) else self._root / f"disk-{folder.host}"
        return read_folder(disk / folder.name)

    def write(self, folder, files, mtime):
        root = self.path(folder)
        for path, data in files.items():
            (root / path).parent.mkdir(parents=True, exist_ok=True)
            (root / path).write_bytes(data)
        self.touch(folder, {*files, *map(name_of, files)}, mtime)

    def touch(self, folder, paths, mtime):
        for path in paths:
            os.utime(self.path(folder) / path, (mtime, mtime))

    def remove(self, folder, *paths):
        for path in (self.path(folder) / path for path in paths):
            shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
