"""Who could read a source, which is all who may read a copy of it."""

from collections.abc import Iterable
from functools import reduce
from typing import NamedTuple

FILE, INNER_FOLDER = "", "."


class Limit(NamedTuple):
    """A file, or a folder on the way to it, that keeps somebody out."""

    by: str  # FILE, INNER_FOLDER for one within a run, else a hash of the folder's path
    group: str  # the one that it lets in beside its owner, by name or number; "" for none


class Access(NamedTuple):
    mode: int = 0o666
    limits: tuple[Limit, ...] = ()

    def __and__(self, other: "Access") -> "Access":
        """For what is made of both."""
        return Access(self.mode & other.mode, tuple(sorted({*self.limits, *other.limits})))

    def __or__(self, other: "Access") -> "Access":
        """For a folder that holds both."""
        return Access(self.mode | other.mode, tuple(e for e in self.limits if e in other.limits))

    @property
    def of_folders(self) -> "Access":
        return Access(limits=tuple(each for each in self.limits if each.by != FILE))

    @property
    def of_run_folder(self) -> "Access":
        return Access(limits=tuple(e for e in self.of_folders.limits if e.by != INNER_FOLDER))


OPEN = Access()
PRIVATE = Access(0o600, (Limit(INNER_FOLDER, ""),))  # also where nobody knows


def narrowest(all_of: Iterable[Access]) -> Access:
    return reduce(Access.__and__, set(all_of), OPEN)
