"""Reads a save's values, from the bytes that an upload passes on or else from the files."""

import posixpath
import threading
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from ckptflow.formats.common.damage import MIB, DamageError
from ckptflow.formats.common.decoding import escape_non_utf8
from ckptflow.model.saves import FileEntry, Save
from ckptflow.model.values import Values
from ckptflow.sources.base import FileSource
from ckptflow.text import abridged
from ckptflow.values.headers import Headers
from ckptflow.values.kinds import guess
from ckptflow.values.layout import UnreadError
from ckptflow.values.ranges import SHRANK, SourceError, cause_of

if TYPE_CHECKING:
    from ckptflow.values.tally import Tally

_UNREAD_FORMATS = {"keras": "Keras", "orbax": "Orbax", "flax": "Flax"}
_PATIENCE_SECONDS = 2.0  # for another thread's reading of headers: a request is open meanwhile


def read_values(source: FileSource, root: str, save: Save) -> Values:
    """Uses only the source's `read_range`, and the paths, roles and sizes of the save's files."""
    return begin_reading(source, root, save).result()


def begin_reading(source: FileSource, root: str, save: Save) -> "Reading":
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

    def __init__(self, source: FileSource, root: str, save: Save) -> None:
        self._source, self._root, self._save = source, root, save
        self._headers = Headers(source, root, save)
        self._files = {entry.path: _File(entry) for entry in save.files}

    def tap(self, path: str) -> Callable[[int, bytes], None]:
        """Takes offsets and chunks of one file: in any order, from any thread, twice or never."""
        return partial(self._feed, self._files[path])

    def result(self) -> Values:
        """Reads what it was not fed. Call it once the feeding has ended."""
        try:
            from ckptflow.values.summary import summarise

            tallies = self.tallies()
            failures = [(path, f.failure) for path, f in self._files.items() if f.failure]
            values = summarise(tallies, self._reason(failures))
        except Exception as error:
            return Values(unread=cause_of(error), retry=True)
        if any(not isinstance(error, UnreadError | DamageError) for _, error in failures):
            return Values(unread=values.unread, retry=True)
        return values

    def tallies(self) -> list[tuple[FileEntry, "Tally"]]:
        """The sums of every file that can be read."""
        for file in self._files.values():
            self._feed(file, 0, b"")
            self._read_rest(file)
        return [(f.entry, f.tally) for f in self._files.values() if f.tally and not f.failure]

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
            from ckptflow.values.tally import Tally

            if not (file.tally or file.failure):
                entry = file.entry
                layout = self._headers.layout(entry)
                weights = {t.span for t in layout.tensors if guess(entry, t) != "optimizer"}
                file.tally = Tally(layout, entry.size or 0, weights)
            return file.tally
        finally:
            file.opening.release()

    def _read_rest(self, file: _File) -> None:
        if file.failure or not file.tally:
            return
        location = posixpath.join(self._root, file.entry.path)
        try:
            for offset, size in file.tally.unfed():
                for chunk in self._source.read_range(location, offset, size, MIB):
                    file.tally.feed(offset, chunk)
                    offset += len(chunk)
            if any(file.tally.unfed()):
                raise SourceError(SHRANK)
        except Exception as error:
            file.failure = error

    def _reason(self, failures: list[tuple[str, Exception]]) -> str | None:
        if name := _UNREAD_FORMATS.get(self._save.format):
            return f"ckptflow does not read the tensors of {name} checkpoints"
        for path, error in failures:
            return abridged(escape_non_utf8(f"{path}: {cause_of(error)}"), 300)
        return None
