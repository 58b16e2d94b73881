"""An object as a file to seek in, of which little more is fetched than is read."""

import io
import os
import threading
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

_LEAST, _MOST = 4 << 10, 8 << 20  # bytes of one request beyond what was asked for
_KEPT_PIECE, _KEPT_IN_ALL = 1 << 20, 32 << 20


class _Recent:
    """Each scan reads the same pointer files and heads again. Their keys hold the ETag."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self._pieces: dict[Hashable, bytes] = {}
        self._size = 0
        self._mutex = threading.Lock()

    def get(self, key: Hashable, fetch: Callable[[], bytes]) -> bytes:
        if (piece := self._pieces.get(key)) is None:
            piece = fetch()
        if len(piece) <= _KEPT_PIECE:
            with self._mutex:
                self._size += len(piece) - len(self._pieces.pop(key, b""))
                self._pieces[key] = piece
                while self._size > _KEPT_IN_ALL:
                    self._size -= len(self._pieces.pop(next(iter(self._pieces))))
        return piece

    def after_fork(self) -> None:
        self._mutex = threading.Lock()


RECENT = _Recent()
os.register_at_fork(after_in_child=RECENT.after_fork)


class ObjectFile(io.RawIOBase):
    """Its head is fetched at once, so that one which cannot be read cannot be opened either."""

    def __init__(self, identity: Hashable, size: int, fetch: Callable[[int, int], bytes]) -> None:
        self._identity, self._size, self._fetch = identity, size, fetch
        self._position = self._start = self._streak = 0
        self._piece = b""
        if size:
            self._load(0, 1)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise OSError(22, "Invalid argument")
        self._position = position
        return position

    def readall(self) -> bytes:
        return self.read(max(0, self._size - self._position)) or b""

    def readinto(self, buffer: "WriteableBuffer") -> int:
        view, done = memoryview(buffer).cast("B"), 0
        wanted = min(len(view), self._size - self._position)
        while done < wanted:
            if not 0 <= self._position - self._start < len(self._piece):
                self._load(self._position, wanted - done)
            offset = self._position - self._start
            part = memoryview(self._piece)[offset : offset + wanted - done]
            view[done : done + len(part)] = part
            done, self._position = done + len(part), self._position + len(part)
        return done

    def _load(self, start: int, size: int) -> None:
        """It reads ahead by as much as was read in a row, so a long read takes few requests."""
        goes_on = start == self._start + len(self._piece)
        self._streak = self._streak + len(self._piece) if goes_on else 0
        end = min(self._size, start + max(size, _LEAST, min(self._streak, _MOST)))
        if end == self._size:  # a zip is read from its end backwards
            start = max(0, min(start, end - _LEAST))
        self._piece = RECENT.get((self._identity, start, end), lambda: self._fetch(start, end))
        self._start = start
