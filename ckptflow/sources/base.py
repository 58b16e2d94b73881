"""The one way in which run folders are read. Nothing here writes.

A location is an absolute path or a bucket's URI, with `/` between its parts. Methods may be called
from several threads. They raise `OSError` for one file, and `StoreError` if a whole store fails.
"""

from collections.abc import Iterator
from typing import BinaryIO, Literal, NamedTuple, Protocol

from ckptflow.model.checkpoints import ChangeToken, FolderId

Kind = Literal["file", "folder", "link", "special"]  # special: a pipe, a socket or a device
Listing = list[tuple[str, Kind]]  # inside a source, `list` is the method
Locations = list[str]


class Status(NamedTuple):
    kind: Kind
    size: int
    mtime_ns: int
    token: ChangeToken


class NotAFileError(OSError):
    """A link, a folder or a pipe lies where a file was seen."""


class FileSource(Protocol):
    def list(self, location: str) -> Listing:
        """A folder's names, in any order. Links are not followed."""

    def stat(self, location: str, *, follow: bool = False) -> Status:
        """Of a link itself, unless `follow` is set."""

    def open(self, location: str) -> BinaryIO:
        """A regular file, to seek in. Raises `NotAFileError` rather than follow or wait."""

    def read_range(self, location: str, start: int, size: int, chunk_size: int) -> Iterator[bytes]:
        """Full chunks and then the rest. It ends early if the file does, and never waits."""

    def resolve(self, location: str) -> str:
        """The location with its links followed, as far as it exists. Never raises."""

    def match(self, pattern: str) -> Locations:
        """The locations that fit a glob pattern, sorted."""

    def changed_before(self, one: ChangeToken, other: ChangeToken) -> bool:
        """Whether the tokens of two files show that the first was changed earlier."""
        return one[0] < other[0]

    def identity(self, token: ChangeToken) -> int:
        """What stays of a token when its file or folder is renamed or written to."""

    def changed_at(self, token: ChangeToken) -> float | None:
        """When the file last changed, by a time that no program can set. None if unknown."""
        return token[0] / 1e9 or None

    def folder_id(self, location: str) -> FolderId | None:
        """None if there is no folder that can be read. Links are followed. Never raises."""


def status_at(source: FileSource, location: str, *, follow: bool = False) -> Status | None:
    """None if there is nothing that can be examined."""
    try:
        return source.stat(location, follow=follow)
    except (OSError, ValueError):
        return None


def kind_at(source: FileSource, location: str, *, follow: bool = False) -> Kind | None:
    status = status_at(source, location, follow=follow)
    return status.kind if status else None
