"""Keeps what grows with a run's history in nameless temporary files, not in memory.

Where no such file can be written, memory is used after all.
"""

import hashlib
import io
import os
import tempfile
import threading
import weakref
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import BinaryIO

from ckptflow.errors import DamagedObjectError
from ckptflow.stores.base import Head, Store
from ckptflow.stores.checksums import md5, object_checksum

_CHUNK = 1 << 20


def spilled(fill: Callable[[BinaryIO], object]) -> BinaryIO:
    """A file with what `fill` writes. It may be called twice."""
    file: BinaryIO | None = None
    try:
        fill(file := tempfile.TemporaryFile())  # noqa: SIM115 - the caller closes it
        file.flush()
    except OSError:
        if file:
            with suppress(OSError):
                file.close()
        fill(file := io.BytesIO())
    return file


def chunks_of(file: BinaryIO) -> Iterator[bytes]:
    file.seek(0)
    while chunk := file.read(_CHUNK):
        yield chunk


def sums_of(file: BinaryIO) -> tuple[int, int, bytes]:
    """Its size, CRC-32 and MD5."""
    size, crc32, digest = 0, 0, md5()
    for chunk in chunks_of(file):
        size, crc32 = size + len(chunk), zlib.crc32(chunk, crc32)
        digest.update(chunk)
    return size, crc32, digest.digest()


def _is_described_by(head: Head, file: BinaryIO) -> bool:
    size, crc32, digest = sums_of(file)
    is_alike = head.has_checksum(object_checksum([crc32])) or head.etag == digest.hex()
    return size == head.size and is_alike


def fetch_file(store: Store, key: str) -> BinaryIO | None:
    """As `Store.get`, for an object that may be large."""
    if (head := store.head(key)) is None:
        return None
    has_digests = store.traits.has_digests
    if has_digests or not store.traits.keeps_checksums:  # or only `get` can check it
        with suppress(DamagedObjectError):
            file = spilled(lambda sink: sink.writelines(store.read(key, 0, head.size, _CHUNK)))
            if _is_described_by(head, file) if has_digests else store.head(key) == head:
                return file
            file.close()
    # It was replaced meanwhile, or nothing shows that it came through unharmed.
    return None if (data := store.get(key)) is None else io.BytesIO(data)


def holds_file(store: Store, key: str, file: BinaryIO) -> bool:
    """Whether the object is known to have this content."""
    if (head := store.head(key)) is None or head.size != file.seek(0, os.SEEK_END):
        return False
    if store.traits.has_digests:
        return _is_described_by(head, file)
    file.seek(0)
    with suppress(DamagedObjectError):
        return all(each == file.read(len(each)) for each in store.read(key, 0, head.size, _CHUNK))
    return False


class _Shelf:
    """One file for all that a process sets aside. It goes when nothing on it is needed any more."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._starts: dict[bytes, int] = {}  # by hash, since a run is loaded again and again
        self._end = 0

    def put(self, data: bytes) -> Callable[[], bytes]:
        size, name = len(data), hashlib.blake2b(data, digest_size=16).digest()
        if name not in self._starts:
            if os.pwrite(self._file.fileno(), data, self._end) < size:
                raise OSError("the disk is full")
            self._starts[name], self._end = self._end, self._end + size
        return lambda: os.pread(self._file.fileno(), size, self._starts[name])


# By process: a forked child must not write where its parent does.
_shelves: weakref.WeakValueDictionary[int, _Shelf] = weakref.WeakValueDictionary()
_turns: dict[int, threading.Lock] = {}


def set_aside(data: bytes) -> Callable[[], bytes]:
    """Returns the way to get it back."""
    process = os.getpid()
    with _turns.setdefault(process, threading.Lock()):
        try:
            shelf = _shelves[process] = _shelves.get(process) or _Shelf()
            return shelf.put(data)
        except OSError:
            return lambda: data
