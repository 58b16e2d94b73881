"""The `files` table, which can be far larger than memory should be. It is handled in pieces."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from itertools import chain, groupby, pairwise, repeat
from operator import attrgetter, itemgetter
from typing import Any, BinaryIO, NamedTuple, cast

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ckptflow.catalog.arrays import array_of
from ckptflow.catalog.schemas import SCHEMAS
from ckptflow.catalog.spelling import exact, spelled
from ckptflow.model import shelved
from ckptflow.model.checkpoints import FileEntry
from ckptflow.model.shelved import Shelved
from ckptflow.model.versions import Slimming, Version
from ckptflow.stores.spilling import set_aside

_ROWS_AT_ONCE = 8192
_SCHEMA = SCHEMAS["files"]
_OF_A_FILE = pa.schema(list(_SCHEMA)[3:-1])  # between those that are worked out from the version
IN_PIECES = {"read_dictionary": ["version"], "buffer_size": 1 << 16, "pre_buffer": False}
_PACKING = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)


class FileList(NamedTuple):
    files: tuple[FileEntry, ...] = ()
    digests: tuple[str, ...] = ()


def _list_of(rows: Iterable[Sequence[Any]]) -> FileList:
    files, digests = [], []
    for path, role, size, digest, mtime, ctime, inode in rows:
        files.append(FileEntry(path, role, size, mtime, (ctime, inode)))
        if digest:
            digests.append(digest)
    return FileList(tuple(files), tuple(digests))


def _rows(piece: pa.Table | pa.RecordBatch) -> Iterator[tuple[Any, ...]]:
    paths, *others = (piece[name].to_pylist() for name in _OF_A_FILE.names)
    return zip(exact(paths), *others, strict=True)


@lru_cache(maxsize=8)
def _unpacked(fetch: Callable[[], bytes]) -> FileList:
    return _list_of(_rows(_table_in(fetch)))


def _table_in(fetch: Callable[[], bytes]) -> pa.Table:
    return pa.ipc.open_stream(fetch(), options=pa.ipc.IpcReadOptions(use_threads=False)).read_all()


class _FromCatalog(Shelved[FileEntry]):
    """Its rows go back into the catalog without becoming Python objects."""

    __slots__ = ("digests", "fetch")

    def __init__(self, piece: pa.Table) -> None:
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, piece.schema, options=_PACKING) as writer:
            writer.write_table(piece)
        self.fetch = fetch = set_aside(sink.getvalue().to_pybytes())
        sizes, hashed = piece["size_bytes"], len(piece) - piece["digest"].null_count
        size = None if sizes.null_count else sum(sum(_numbers(c).tolist()) for c in sizes.chunks)
        super().__init__(lambda: _unpacked(fetch).files, len(piece), size)
        self.digests = Shelved(lambda: _unpacked(fetch).digests, hashed).as_tuple()


def _numbers(array: pa.Array) -> Any:
    """`to_numpy` would import pandas."""
    whole = np.frombuffer(array.buffers()[1], f"i{array.type.byte_width}")
    return whole[array.offset : array.offset + len(array)]


@contextmanager
def frugally() -> Iterator[None]:
    """Arrow's own allocator holds on to some 50 MB more than the system's."""
    before, system = pa.default_memory_pool(), pa.system_memory_pool()
    pa.set_memory_pool(system)
    try:
        yield
    finally:
        if before.backend_name != system.backend_name:  # else another thread puts it back
            pa.set_memory_pool(before)


def read_file_lists(table: pq.ParquetFile) -> dict[str, FileList]:
    """By version. The table was opened with `IN_PIECES`."""
    lists: dict[str, FileList] = {}
    is_long = table.metadata.num_rows > shelved.MANY_FILES
    for version_id, group in groupby(_pieces(table, is_long), itemgetter(0)):
        pieces = [piece for _, piece in group]
        if version_id in lists or any(isinstance(piece, FileList) for piece in pieces):
            parts = [
                each if isinstance(each, FileList) else _list_of(_rows(each)) for each in pieces
            ]
            files, digests = zip(lists.get(version_id, FileList()), *parts, strict=True)
            lists[version_id] = FileList(sum(files, ()), sum(digests, ()))
        else:
            aside = _FromCatalog(pa.Table.from_batches(pieces))
            lists[version_id] = FileList(aside.as_tuple(), aside.digests)
    return lists


def _pieces(
    table: pq.ParquetFile, is_long: bool
) -> Iterator[tuple[str, FileList | pa.RecordBatch]]:
    """Runs of rows of one version. They stay in Arrow's form if they are worth setting aside."""
    columns = ["version", *_OF_A_FILE.names]
    for batch in table.iter_batches(_ROWS_AT_ONCE, columns=columns, use_threads=False):
        versions = batch["version"]
        if versions.null_count:
            raise ValueError("a row has no version")
        numbers = _numbers(versions.indices)
        edges = [0, *(np.flatnonzero(numbers[1:] != numbers[:-1]) + 1).tolist(), len(batch)]
        if is_long and len(batch) > shelved.FEW_FILES * (len(edges) - 1):
            batch = batch.select(_OF_A_FILE.names)
            for start, end in pairwise(edges):
                yield versions[start].as_py(), batch.slice(start, end - start)
        else:
            rows = list(_rows(batch))
            for start, end in pairwise(edges):
                yield versions[start].as_py(), _list_of(rows[start:end])


def write_file_lists(run: str, versions: Iterable[Version], sink: BinaryIO) -> None:
    repeated = ["run", "name", "version", "role"]
    with pq.ParquetWriter(
        sink, _SCHEMA, compression="zstd", use_dictionary=repeated, write_page_checksum=True
    ) as writer:
        group: list[Version] = []
        rows = 0
        for version in versions:
            group.append(version)
            if (rows := rows + _row_count(version)) >= _ROWS_AT_ONCE:
                writer.write_table(_table_of(run, group))
                group, rows = [], 0
        if rows:
            writer.write_table(_table_of(run, group))


def _row_count(version: Version) -> int:
    return len(version.checkpoint.files) + (
        len(version.slimming.dropped) if version.slimming else 0
    )


def as_slimmed(row: Version, at: float, kept: int, size: int | None) -> Version:
    """The rows of the files that it lost follow those of the `kept` ones."""
    files, digests = row.checkpoint.files, row.digests
    dropped = Shelved(
        lambda: tuple(zip(files[kept:], digests[kept:], strict=False)), max(0, len(files) - kept)
    )
    kept = min(kept, len(files))
    return row._replace(
        checkpoint=row.checkpoint._replace(
            files=Shelved(lambda: files[:kept], kept, size).as_tuple()
        ),
        digests=Shelved(lambda: digests[:kept], kept).as_tuple(),
        slimming=Slimming(at, dropped.as_tuple()),
    )


def _is_as_cataloged(version: Version) -> bool:
    files: object = version.checkpoint.files
    return isinstance(files, _FromCatalog) and files.digests is version.digests


def _table_of(run: str, versions: Sequence[Version]) -> pa.Table:
    pieces = []
    for is_as_cataloged, group in groupby(versions, _is_as_cataloged):
        if is_as_cataloged:
            pieces += [_table_in(cast(_FromCatalog, v.checkpoint.files).fetch) for v in group]
        elif rows := [row for version in group for row in _rows_of(version)]:
            paths, *others = map(list, zip(*rows, strict=True))
            arrays = map(array_of, [spelled(paths), *others], _OF_A_FILE.types)
            pieces.append(pa.Table.from_arrays(list(arrays), schema=_OF_A_FILE))
    owners = [
        array_of([text for v in versions for text in [of(v)] * _row_count(v)], pa.string())
        for of in (lambda _: run, lambda v: spelled([v.name])[0], attrgetter("id"))
    ]
    dropped = [n >= len(v.checkpoint.files) for v in versions for n in range(_row_count(v))]
    # In one chunk, so that equal rows give equal bytes however they came.
    columns = (pa.concat_arrays([c for p in pieces for c in p[n].chunks]) for n in _OF_A_FILE.names)
    return pa.Table.from_arrays([*owners, *columns, array_of(dropped, pa.bool_())], schema=_SCHEMA)


def _rows_of(version: Version) -> Iterator[tuple[Any, ...]]:
    kept = zip(version.checkpoint.files, chain(version.digests, repeat(None)), strict=False)
    for file, digest in chain(kept, version.slimming.dropped if version.slimming else ()):
        yield file.path, file.role, file.size, digest, file.mtime_ns, *file.token
