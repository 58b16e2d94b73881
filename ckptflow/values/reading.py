"""Reads a save's values, from the bytes that an upload passes on or else from the files."""

import posixpath
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from ckptflow import pulse
from ckptflow.formats.common.damage import MIB, DamageError, corrupt
from ckptflow.formats.common.decoding import escape_non_utf8
from ckptflow.formats.common.roles import role_of
from ckptflow.model.checkpoints import Checkpoint, FileEntry
from ckptflow.model.values import READERS, Values
from ckptflow.stores.parallel import in_parallel
from ckptflow.text import abridged
from ckptflow.values.headers import Headers
from ckptflow.values.kinds import guess
from ckptflow.values.layout import Counted, Layout, Packed, UnreadError
from ckptflow.values.members import UNNAMED, Members
from ckptflow.values.ranges import Ranges, Region, cause_of, open_stream

if TYPE_CHECKING:
    from ckptflow.values.tally import Tally

_PATIENCE_SECONDS = 2.0  # for another thread's reading of headers: a request is open meanwhile
_MAX_DEPTH = 3  # of files within files

Tallies = list[tuple[FileEntry, Counted]]


class Partial(NamedTuple):
    """What was read of some of a save's files."""

    tallies: Tallies
    unread: str | None = None
    retry: bool = False


def values_of(partials: Sequence[Partial]) -> Values:
    unread = next((each.unread for each in partials if each.unread), None)
    if any(each.retry for each in partials):
        return Values(unread=unread, retry=True)
    try:
        from ckptflow.values.summary import summarise

        values = summarise([tally for each in partials for tally in each.tallies], unread)
    except Exception as error:
        return Values(unread=cause_of(error), retry=True)
    return replace(values, readers=READERS) if values.unread else values


def read_values(source: Ranges, root: str, save: Checkpoint) -> Values:
    """Uses only the source's `read_range`, and the paths, roles and sizes of the save's files."""
    return begin_reading(source, root, save).result()


def begin_reading(source: Ranges, root: str, save: Checkpoint) -> "Reading":
    """Costs nothing: a file's headers are read when its first bytes come."""
    return Reading(source, root, save)


class _File:
    def __init__(self, entry: FileEntry) -> None:
        self.entry = entry
        self.opening = threading.Lock()
        self.tally: Tally | None = None
        self.failure: Exception | None = None


class Reading:
    """No method raises: what goes wrong is given as the reason in `Values.unread`."""

    def __init__(self, source: Ranges, root: str, save: Checkpoint, depth: int = 0) -> None:
        self._source, self._root, self._depth = source, root, depth
        self._headers = Headers(source, root, save)
        self._files = {entry.path: _File(entry) for entry in save.files}
        if arrays := self._headers.arrays:
            self._files[""] = _File(arrays)
        self._failures: list[tuple[str, Exception]] = []

    def tap(self, path: str) -> Callable[[int, bytes], None]:
        """Takes offsets and chunks of one file: in any order, from any thread, twice or never."""
        return partial(self._feed, self._files[path])

    def result(self) -> Values:
        """Reads what it was not fed. Call it once the feeding has ended."""
        return values_of([self.partial_result()])

    def partial_result(self) -> "Partial":
        """For a save of which this is not all."""
        try:
            tallies = self.tallies()
        except Exception as error:
            return Partial([], cause_of(error), True)
        may_pass = any(not isinstance(e, UnreadError | DamageError) for _, e in self._failures)
        return Partial(tallies, self._reason(), may_pass)

    def tallies(self) -> Tallies:
        """The sums of all that can be read."""
        tallies: Tallies = []
        for file in self._files.values():
            self._feed(file, 0, b"")
            self._read_rest(file)
            if file.tally and not file.failure:
                entry, layout = file.entry, file.tally.layout
                tallies.append((entry, file.tally.counted()))
                for unpacked in in_parallel(partial(self._unpack, entry), layout.packed):
                    tallies += unpacked
                tallies += self._within(entry, layout)
            if failure := file.failure or (file.tally and file.tally.layout.failure):
                self._failures.append((file.entry.path, failure))
        return tallies

    def _feed(self, file: _File, offset: int, chunk: bytes) -> None:
        try:
            if not file.failure and (tally := file.tally or self._open(file)):
                tally.feed(offset, chunk)
        except Exception as error:
            file.failure = error.with_traceback(None)

    def _open(self, file: _File) -> "Tally | None":
        if not file.opening.acquire(timeout=_PATIENCE_SECONDS):
            return None  # this chunk will be read again
        try:
            if not (file.tally or file.failure):
                entry = file.entry
                file.tally = _tally_of(entry, self._headers.layout(entry), entry.size or 0)
            return file.tally
        finally:
            file.opening.release()

    def _read_rest(self, file: _File) -> None:
        if file.failure or not file.tally:
            return
        location = posixpath.join(self._root, file.entry.path)
        try:
            for offset, size in file.tally.unfed():
                for chunk in Region(self._source, location, offset, size).chunks():
                    pulse.beat()
                    file.tally.feed(offset, chunk)
                    offset += len(chunk)
        except Exception as error:
            file.failure = error

    def _unpack(self, entry: FileEntry, packed: Packed) -> Tallies:
        size = packed.tensor.span.end
        tally, offset = _tally_of(entry, Layout([packed.tensor]), size), 0
        try:
            stream = open_stream(packed.chunks())
            while offset <= size and (chunk := stream.read(min(MIB, size + 1 - offset))):
                pulse.beat()
                tally.feed(offset, chunk)
                offset += len(chunk)
            if offset != size:
                raise corrupt(f"the shape of tensor {packed.tensor.name} does not fit its bytes")
        except Exception as error:
            return self._fail(entry._replace(path=packed.path or entry.path), error)
        return [(entry, tally.counted())]

    def _within(self, outer: FileEntry, layout: Layout) -> Tallies:
        """The files in a tar or a zip are read like those of a folder."""
        if not layout.inner_files:
            return []
        try:
            if self._depth >= _MAX_DEPTH:
                raise UnreadError("it is packed too many times over")
            regions = {f"{outer.path}/{name}": each for name, each in layout.inner_files().items()}
        except Exception as error:
            return self._fail(outer, error)
        files = tuple(_inner_entry(outer, path, each.size) for path, each in regions.items())
        inner = Reading(
            Members(regions), "", Checkpoint(outer.path, "", "", files=files), self._depth + 1
        )
        tallies = inner.tallies()
        self._failures += inner._failures
        return tallies

    def _fail(self, entry: FileEntry, error: Exception) -> Tallies:
        """What cannot be unpacked cannot be loaded either, like a zip whose checks fail."""
        if isinstance(error, DamageError) and error.kind != "unreadable":
            return [(entry, Counted([], is_damaged=True, lacks_tensors=True))]
        # Without its frames, which may be in the middle of a request.
        kind = UnreadError if isinstance(error, UnreadError | DamageError) else Exception
        self._failures.append((entry.path, kind(cause_of(error))))
        return []

    def _reason(self) -> str | None:
        for path, error in self._failures:
            return abridged(escape_non_utf8(f"{path}: {cause_of(error)}"), 300)
        return None


def _tally_of(entry: FileEntry, layout: Layout, size: int) -> "Tally":
    from ckptflow.values.tally import Tally

    return Tally(layout, size, {t.span for t in layout.tensors if guess(entry, t) != "optimizer"})


def _inner_entry(outer: FileEntry, path: str, size: int) -> FileEntry:
    name = path.removeprefix(f"{outer.path}/")
    role = "weights" if name == UNNAMED or name.endswith((".npy", ".npz")) else role_of(name)
    return FileEntry(path, outer.role if role == "weights" else role, size)
