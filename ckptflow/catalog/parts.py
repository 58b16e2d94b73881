"""The Parquet files that one query reads, as local paths whose format was checked."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from ckptflow.archive.layout import require_known_format, run_token
from ckptflow.errors import DamagedObjectError
from ckptflow.stores.base import Store

_FETCHERS = 16
_MAGIC = b"PAR1"
_USUAL_FOOTER = 8192  # bytes that hold the key-value metadata, which ends a footer
# The key and its value as Thrift writes them. Parsing 1,000 footers with a Parquet library
# would take as long as the query.
_FORMAT = re.compile(rb"ckptflow\.format_version\x18.(\d+)", re.DOTALL)

Stamp = tuple[int, int, int]


def _stamp(status: os.stat_result) -> Stamp:
    return status.st_ino, status.st_size, status.st_mtime_ns


def damaged(where: str, cause: object) -> DamagedObjectError:
    return DamagedObjectError(
        f"{where} cannot be read: {str(cause).rstrip('. ')}. `ckptflow rebuild` recreates it."
    )


@dataclass
class Parts:
    """One table's files."""

    uris: dict[str, str] = field(default_factory=dict)  # by local path
    stamps: dict[str, Stamp] = field(default_factory=dict)
    schemas: set[bytes] = field(default_factory=set)

    def add(self, path: str, uri: str) -> None:
        with open(path, "rb", buffering=0) as file:
            status = os.fstat(file.fileno())
            file.seek(max(status.st_size - _USUAL_FOOTER, 0))
            tail = file.read()
            if not tail.endswith(_MAGIC):
                raise damaged(uri, "it is cut short or is not Parquet")
            if not (found := _FORMAT.search(tail)):
                file.seek(max(status.st_size - 8 - int.from_bytes(tail[-8:-4], "little"), 0))
                found = _FORMAT.search(tail := file.read())
        if not found:
            raise damaged(uri, "it holds no format version")
        require_known_format(int(found[1]), uri)
        self.uris[path], self.stamps[path] = uri, _stamp(status)
        self.schemas.add(tail[found.end() : -8])

    def were_replaced(self) -> bool:
        try:
            return any(_stamp(os.stat(path)) != stamp for path, stamp in self.stamps.items())
        except FileNotFoundError:
            return True

    def raise_damage(self) -> None:
        """Name the file that made a query fail, if one did."""
        import pyarrow as pa
        import pyarrow.parquet as pq

        for path, uri in self.uris.items():
            try:
                with open(path, "rb") as file:
                    pq.ParquetFile(file, page_checksum_verification=True).read(use_threads=False)
            except (pa.ArrowException, OSError, ValueError) as error:
                raise damaged(uri, " ".join(str(error).split())) from None


def list_keys(store: Store, table: str, run: str | None = None) -> list[str]:
    if run is not None:
        key = f"{table}/{run_token(run)}.parquet"
        return [key] if store.head(key) else []
    return [
        key
        for key in store.list(f"{table}/")
        # Such as the ._ files that macOS adds to a copy; pyarrow.dataset passes over them too.
        if key.endswith(".parquet") and not key.rpartition("/")[2].startswith((".", "_"))
    ]


def in_place(store: Store, keys: Iterable[str]) -> Parts:
    """A folder's own files. A pass may replace them at any time: see `were_replaced`."""
    parts, root = Parts(), store.uri()
    for key in keys:
        path = f"{root}/{key}"
        parts.add(path, path)
    return parts


def copied(store: Store, keys: list[str], folder: Path) -> Parts:
    """Private copies, each of one whole state of its file."""
    from concurrent.futures import ThreadPoolExecutor

    def fetch(number: int, key: str) -> str | None:
        if (data := store.get(key)) is None:
            return None
        path = folder / f"{number}.parquet"
        path.write_bytes(data)
        return str(path)

    folder.mkdir()
    parts, pool = Parts(), ThreadPoolExecutor(_FETCHERS)
    try:
        for key, path in zip(keys, pool.map(fetch, range(len(keys)), keys), strict=True):
            if path:
                parts.add(path, store.uri(key))
    finally:
        pool.shutdown(cancel_futures=True)
    return parts
