"""How saves that were moved out of a trainer's sight are named, found and read.

Each file or folder of such a save becomes `.ckptflow-<key>-<path>.<state>`, which no trainer's
pattern matches. That takes only a rename, so it works on a full disk.
"""

import posixpath
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import BinaryIO, Literal, NamedTuple, cast
from urllib.parse import unquote

from ckptflow.model.access import Access
from ckptflow.model.checkpoints import OWN_PREFIX, Aside, AsideKind
from ckptflow.sources.base import FileSource, Listing, Status
from ckptflow.sources.local import LocalSource

# Some trainers sort all that lies beside their saves by a number in its name, and fail without.
FOLDER = f"{OWN_PREFIX}aside-0"
# aside: on its way, and goes back after a crash. gone: is being deleted.
State = Literal["aside", "gone"] | AsideKind
COPY_DIGITS = 2  # end the key of a save that is set aside, since one version can be that twice
_NAME = re.compile(rf"{re.escape(OWN_PREFIX)}([0-9a-f]+)-(.+)\.(aside|gone|kept|named|cut)", re.S)


class Entry(NamedTuple):
    path: str  # within the run folder
    unit: str  # the path that it had
    state: State


def entry_name(key: str, unit: str, state: State) -> str:
    return f"{OWN_PREFIX}{key}-{unit.replace('%', '%25').replace('/', '%2F')}.{state}"


def entries_by_key(source: FileSource, root: str, names: Collection[str]) -> dict[str, list[Entry]]:
    """`names` are those in the run folder."""
    paths, found = list(names), dict[str, list[Entry]]()
    with suppress(OSError):
        if FOLDER in names and source.stat(f"{root}/{FOLDER}").kind == "folder":
            paths += [f"{FOLDER}/{name}" for name, _ in source.list(f"{root}/{FOLDER}")]
    for path in sorted(path for path in paths if path[0] == "."):
        if match := _NAME.fullmatch(posixpath.basename(path)):
            unit = unquote(match[2])
            # A name is no proof that ckptflow gave it.
            if {"", ".", ".."}.isdisjoint(unit.split("/")):
                found.setdefault(match[1], []).append(Entry(path, unit, cast(State, match[3])))
    return found


def kind_of(parts: Iterable[Entry]) -> AsideKind | None:
    """None unless one of them is set aside for good."""
    return next((e.state for e in parts if e.state != "aside" and e.state != "gone"), None)


def saves_aside(source: FileSource, root: str, names: Collection[str]) -> tuple[Aside, ...]:
    return tuple(
        Aside(key[:-COPY_DIGITS], tuple((entry.unit, entry.path) for entry in parts), kind)
        for key, parts in entries_by_key(source, root, names).items()
        if (kind := kind_of(parts)) and all(entry.state == kind for entry in parts)
    )


class AsIfBack(LocalSource):
    """The run folder with these saves where they were."""

    def __init__(self, root: str, saves: Iterable[Aside]) -> None:
        self._root = root
        self._moved: Mapping[str, str] = {
            f"{root}/{unit}": f"{root}/{path}" for save in saves for unit, path in save.places
        }

    def list(self, location: str) -> Listing:
        below = [at for at in self._moved if at.startswith(f"{location}/")]
        try:
            found = dict(super().list(self._real(location)))
        except FileNotFoundError:
            if not below:
                raise
            found = {}
        for name in {at[len(location) + 1 :].partition("/")[0] for at in below}:
            found[name] = self.stat(f"{location}/{name}").kind
        return [*found.items()]

    def stat(self, location: str, *, follow: bool = False) -> Status:
        try:
            return super().stat(self._real(location), follow=follow)
        except FileNotFoundError:
            if any(at.startswith(f"{location}/") for at in self._moved):
                return super().stat(self._root)  # a folder that the save had left empty
            raise

    def open(self, location: str) -> BinaryIO:
        return super().open(self._real(location))

    def read_range(self, location: str, start: int, size: int, chunk_size: int) -> Iterator[bytes]:
        return super().read_range(self._real(location), start, size, chunk_size)

    def access_reader(self, root: str) -> Callable[[str], Access]:
        read = super().access_reader(root)
        return lambda location: read(self._real(location))

    def _real(self, location: str) -> str:
        unit = location
        while unit and unit not in self._moved:
            unit = unit.rpartition("/")[0]
        return self._moved[unit] + location[len(unit) :] if unit else location
