"""Run folders in a bucket, as one listing showed them. A change token is a time and an ETag.

Bytes are only ever read from the object that was listed. If it has been replaced, the read fails,
and from then on `stat` tells of the new one.
"""

import errno
import glob
import io
import json
import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import cached_property
from hashlib import blake2b
from itertools import takewhile
from typing import TYPE_CHECKING, BinaryIO, NamedTuple

from ckptflow.errors import AccessDeniedError, StoreError, TransientStoreError
from ckptflow.model.checkpoints import OWN_PREFIX, ChangeToken, FolderId
from ckptflow.sources.base import FileSource, Listing, Locations, NotAFileError, Status, status_at
from ckptflow.sources.object_file import ObjectFile
from ckptflow.sources.objects import Access, Node, ReplacedError
from ckptflow.sources.uris import bucket_and_key, lies_in, uri_of
from ckptflow.stores.buckets.base import Object

if TYPE_CHECKING:
    from ckptflow.sources.requests import Requests

NOTE_PREFIX = f"{OWN_PREFIX}pruned-"  # and a version's id
_MAX_NOTE_BYTES = 64 << 20
_OPENINGS = 3


class Doomed(NamedTuple):
    """The note that a prune leaves while it deletes a save, as no rename can hide one.

    These objects were proved to be archived. While they are as they were, they count as gone.
    """

    archive: str
    run: str  # its home, which a rename does not change
    version: str
    tokens: Mapping[str, ChangeToken]  # by the path from the note's folder, in the order to delete

    @classmethod
    def decoded(cls, data: bytes) -> "Doomed | None":
        try:
            archive, run, version, tokens = cls(**json.loads(data))
            paths = {path: (int(a), int(b)) for path, (a, b) in tokens.items()}
            return cls(str(archive), str(run), str(version), paths)
        except (ValueError, TypeError, AttributeError, OverflowError, RecursionError):
            return None


class Leftover(NamedTuple):
    """What a prune has begun to delete."""

    note: Object
    doomed: Doomed
    objects: dict[str, Object]  # those that remain, by their paths in the note


class _Snapshot(NamedTuple):
    top: Node
    objects: Sequence[Object]
    leftovers: Sequence[Leftover]


def _error(number: int, location: str) -> OSError:
    return OSError(number, os.strerror(number), location)


class BucketSource(FileSource):
    def __init__(self, uri: str, access: Access, own_folders: Sequence[str] = ()) -> None:
        """All below `uri`, which may be a pattern, is listed at once; the rest level by level."""
        self._bucket, key = bucket_and_key(uri)
        self._top = "/".join(takewhile(lambda part: not glob.has_magic(part), key.split("/")))
        self._access = access
        own = (bucket_and_key(each) for each in own_folders)
        self._skip = [f"{key}/" for bucket, key in own if bucket == self._bucket and key]
        self._levels: dict[str, Node] = {}
        self._taken: _Snapshot | None = None
        self._has_strayed = False  # it has listed something else, or a read has failed
        self._mutex = threading.Lock()

    @cached_property
    def objects(self) -> "Requests":
        from ckptflow.sources.requests import Requests  # the SDKs are slow to import

        return Requests(self._bucket, self._access)

    @property
    def listed(self) -> Sequence[Object]:
        """All that lies below its URI, folder markers included."""
        return self._snapshot().objects

    @property
    def leftovers(self) -> Sequence[Leftover]:
        return self._snapshot().leftovers

    @property
    def follows_from_listing(self) -> bool:
        """Whether it would give the same answers again, as long as `listed` is the same."""
        return not self._has_strayed

    def uri_of(self, listed: Object) -> str:
        return uri_of(self._bucket, listed.key)

    def odd_objects(self, location: str) -> Sequence[str]:
        """The URIs of those below a listed folder that hold bytes, and that no scan can read."""
        node = self._folder(key) if self._is_listed(key := self._key(location)) else None
        return [self.uri_of(each) for each in node.all_odd() if each.size] if node else []

    def list(self, location: str) -> Listing:
        key = self._key(location)
        if (node := self._folder(key)) is None:
            self.stat(location)
            raise _error(errno.ENOTDIR, location)
        listing: Listing = [(name, "folder") for name in node.folders]
        listing += [(name, "file") for name in [*node.files]]
        listing += [(name, "special") for name in node.odd]
        return listing

    def stat(self, location: str, *, follow: bool = False) -> Status:
        key = self._key(location)
        if (not key or self._is_listed(key)) and (node := self._folder(key)):
            return node.status
        parent, _, name = key.rpartition("/")
        is_beside = key.startswith(self._top) and parent == self._top.rpartition("/")[0]
        is_beside = is_beside and bool(self._top) and parent not in self._levels
        node = self._beside if is_beside else self._folder(parent)
        if node is None or (status := node.status_of(name)) is None:
            raise _error(errno.ENOENT, location)
        return status

    def open(self, location: str) -> BinaryIO:
        for _ in range(_OPENINGS):
            with suppress(ReplacedError):
                return self._open(self._object(location))
        raise TransientStoreError(f"{location} keeps being replaced. Run again.")

    def read_range(self, location: str, start: int, size: int, chunk_size: int) -> Iterator[bytes]:
        seen = self._object(location)
        yield from self._read(seen, start, min(start + size, seen.size), chunk_size)

    def resolve(self, location: str) -> str:
        return location.rstrip("/")

    def match(self, pattern: str) -> Locations:
        if status_at(self, pattern):  # as on a disk, `exp[1]` is then a name, and not `exp1`
            return [pattern]
        parts = self._key(pattern).removeprefix(self._top).strip("/").split("/")
        found = self._matches(uri_of(self._bucket, self._top), self._snapshot().top, parts)
        return sorted(set(found))

    def identity(self, token: ChangeToken) -> int:
        return token[0] ^ token[1]  # an object is never written to, only replaced

    def folder_id(self, location: str) -> FolderId | None:
        """A prefix has nothing but its name, so one that is emptied and used again looks alike."""
        name = blake2b(location.encode(errors="backslashreplace"), digest_size=8).hexdigest()
        return FolderId(f"s3-{name}", "", is_sure=False)

    def _key(self, location: str) -> str:
        if not lies_in(location, uri_of(self._bucket, "")):
            raise _error(errno.ENOENT, location)
        return bucket_and_key(location)[1].rstrip("/")

    def _is_listed(self, key: str) -> bool:
        return not self._top or lies_in(key, self._top)

    def _folder(self, key: str) -> Node | None:
        if self._is_listed(key):
            taken = self._snapshot()
            exists = taken.objects or not self._top
            return taken.top.below(key[len(self._top) :]) if exists else None
        if key not in self._levels:
            self._has_strayed = True
            self._levels[key] = self._level(f"{key}/" if key else "")
        node = self._levels[key]
        return node if node.folders or node.files or node.odd or node.mtime_ns or not key else None

    @cached_property
    def _beside(self) -> Node:
        """The names that begin as its own does. All of the parent may be very much, or denied."""
        self._has_strayed = True
        with suppress(PermissionError):
            return self._level(self._top)
        return Node()

    def _level(self, prefix: str) -> Node:
        listed = self.objects.list(prefix, one_level=True, skip=self._skip)
        markers = (Object(folder, 0, 0, "") for folder in listed.folders)
        objects = [*self._remaining(listed.objects)[0], *markers]
        return Node.of(prefix[: prefix.rfind("/") + 1], objects)

    def _snapshot(self) -> _Snapshot:
        with self._mutex:
            if self._taken is None:
                prefix = f"{self._top}/" if self._top else ""
                try:
                    listed = self.objects.list(prefix, skip=self._skip)
                except PermissionError:
                    raise AccessDeniedError(
                        f"Cannot list {uri_of(self._bucket, self._top)}: access was denied. "
                        "Check the credentials, and that they allow listing (on S3, s3:ListBucket)."
                    ) from None
                objects, leftovers = self._remaining(listed.objects)
                self._taken = _Snapshot(Node.of(prefix, objects), objects, leftovers)
            return self._taken

    def _remaining(self, objects: Sequence[Object]) -> tuple[Sequence[Object], Sequence[Leftover]]:
        """Without what a prune is deleting: the rest of a save could pass for a new version."""
        by_key, leftovers = {each.key: each for each in objects}, []
        for note in objects:
            name = note.key.rpartition("/")[2]
            if not name.startswith(NOTE_PREFIX) or note.size > _MAX_NOTE_BYTES:
                continue
            try:
                data = self.objects.get(note)
            except (FileNotFoundError, ReplacedError):  # that prune has ended since the listing
                continue
            except OSError as error:  # as an `OSError` it would make the whole prefix look absent
                raise StoreError(
                    f"Cannot tell what a prune has left: {self.uri_of(note)}: {error.strerror}. "
                    "Make that object readable."
                ) from None
            if doomed := Doomed.decoded(data):
                folder = note.key.removesuffix(name)
                left = {p: by_key[folder + p] for p in doomed.tokens if folder + p in by_key}
                # Whoever wrote to the save since may count on the rest of it.
                is_wanted = any(each.token != doomed.tokens[p] for p, each in left.items())
                leftovers.append(Leftover(note, doomed, {} if is_wanted else left))
        gone = {each.key for leftover in leftovers for each in leftover.objects.values()}
        return [each for each in objects if each.key not in gone], leftovers

    def _object(self, location: str) -> Object:
        if self.stat(location).kind != "file":
            raise NotAFileError(errno.EINVAL, "not a regular file", location)
        parent, _, name = self._key(location).rpartition("/")
        if (node := self._folder(parent)) is None or (found := node.files.get(name)) is None:
            raise _error(errno.ENOENT, location)
        return found

    def _open(self, seen: Object) -> BinaryIO:
        def fetch(start: int, end: int) -> bytes:
            return b"".join(self._read(seen, start, end, end - start))

        raw = ObjectFile((self._access, self._bucket, seen), seen.size, fetch)
        return io.BufferedReader(raw, buffer_size=512)

    def _read(self, seen: Object, start: int, end: int, chunk_size: int) -> Iterator[bytes]:
        try:
            yield from self.objects.read(seen, start, end, chunk_size)
        except OSError as error:
            self._has_strayed = True
            if isinstance(error, ReplacedError | FileNotFoundError):
                self._look_again(seen.key)
            raise

    def _look_again(self, key: str) -> None:
        now, (parent, _, name) = self.objects.find(key), key.rpartition("/")
        if (node := self._folder(parent)) and now:
            node.files[name] = now
        elif node:
            node.files.pop(name, None)

    def _matches(self, location: str, node: Node, parts: Sequence[str]) -> Iterator[str]:
        """As `glob` would find them."""
        part, rest = parts[0], parts[1:]
        if part == "**":
            yield from self._matches(location, node, rest) if rest else [location]
        for name in (*node.folders, *node.files):
            if not fnmatchcase(name, part) or (name[0] == "." and part[0] != "."):
                continue
            yield from () if rest else [f"{location}/{name}"]
            if name in node.folders and (below := parts if part == "**" else rest):
                yield from self._matches(f"{location}/{name}", node.folders[name], below)
