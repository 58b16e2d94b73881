"""One run's Parquet file in each table. Writers hold the run's lock, and replace files whole."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from io import BytesIO
from itertools import count, takewhile
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple

from ckptflow.archive.layout import CATALOG_FORMAT, require_known_format, run_token
from ckptflow.catalog.old_formats import table_with_all_columns
from ckptflow.catalog.views import DERIVED, FORMAT_FIELD, TABLES
from ckptflow.errors import AccessDeniedError, RebuildableError
from ckptflow.model import shelved
from ckptflow.model.access import OPEN, Access
from ckptflow.model.history import History
from ckptflow.stores.base import Store
from ckptflow.stores.spilling import fetch_file, holds_file, spilled

if TYPE_CHECKING:
    import pyarrow as pa
    import pyarrow.parquet as pq

    from ckptflow.catalog.file_lists import FileList


def damaged(where: str, cause: object) -> RebuildableError:
    return RebuildableError(f"{where} cannot be read: {str(cause).rstrip('. ')}.")


def table_key(table: str, run: str, number: int = 0) -> str:
    return f"{table}/{run_token(run)}{f'.{number}' if number else ''}.parquet"


def of_runs(keys: Iterable[str], runs: Iterable[str]) -> list[str]:
    tokens = set(map(run_token, runs))
    return [key for key in keys if re.sub(r"^\w+/|(\.\d+)?\.parquet$", "", key) in tokens]


def keys_in(store: Store, table: str, run: str) -> list[str]:
    """The run's files. Only `tensors` can have several."""
    numbers = count() if table == "tensors" else [0]
    return list(takewhile(store.head, (table_key(table, run, number) for number in numbers)))


def as_parquet(table: "pa.Table") -> bytes:
    import pyarrow.parquet as pq

    pq.write_table(table, sink := BytesIO(), compression="zstd", write_page_checksum=True)
    return sink.getvalue()


class RunTables(NamedTuple):
    store: Store
    run: str
    is_new: bool = False  # no files are expected, so a write does not ask whether it changes one

    def key(self, table: str) -> str:
        return table_key(table, self.run)

    def read(self) -> tuple[History, RebuildableError | None]:
        """The rows of a damaged table are left for the archive and the disk to fill in again."""
        try:
            return self._read()
        except AccessDeniedError as error:
            return History(), RebuildableError(str(error))

    def _read(self) -> tuple[History, RebuildableError | None]:
        # Checkpoints first: they are written last, so the other files are at least as new.
        if (checkpoints := self.store.get(self.key("checkpoints"))) is None:
            return History(), None
        import pyarrow as pa

        from ckptflow.catalog.schemas import SCHEMAS
        from ckptflow.catalog.tables import from_tables

        tables, damage = {}, None
        for name in (each for each in TABLES if each not in ("files", *DERIVED)):
            data = checkpoints if name == "checkpoints" else self.store.get(self.key(name))
            try:
                tables[name] = table_with_all_columns(name, self._decode(name, data))
            except RebuildableError as error:
                tables[name], damage = pa.Table.from_batches([], SCHEMAS[name]), error
        try:
            lists = self._file_lists(tables["checkpoints"])
        except RebuildableError as error:
            lists, damage = {}, error
        history = from_tables(tables, lists)
        if damage:
            rows = (
                row._replace(archive_uri=None, archived_at=None, expired_at=None)
                for row in history.versions
            )
            history = replace(history, versions=tuple(rows))
        return history, damage

    def checkpoint_rows(self) -> list[dict[str, Any]]:
        """With one request, if this release has written them."""
        from ckptflow.catalog.schemas import SCHEMAS
        from ckptflow.catalog.tables import checkpoints_table

        with suppress(RebuildableError, AccessDeniedError):
            table = self._decode("checkpoints", self.store.get(self.key("checkpoints")))
            if table.schema == SCHEMAS["checkpoints"]:
                return list(table.to_pylist())
        return list(checkpoints_table(self.run, self.read()[0].versions).to_pylist())

    def _file_lists(self, checkpoints: "pa.Table") -> dict[str, "FileList"]:
        from ckptflow.catalog.file_lists import IN_PIECES, frugally, read_file_lists

        is_long = sum(filter(None, checkpoints["file_count"].to_pylist())) > shelved.MANY_FILES
        key = self.key("files")
        source = fetch_file(self.store, key) if is_long else self.store.get(key)
        with frugally(), self._opened("files", source, **IN_PIECES) as file:
            return read_file_lists(file)

    def _decode(self, table: str, data: bytes | None) -> "pa.Table":
        with self._opened(table, data) as file:
            return file.read(use_threads=False)

    @contextmanager
    def _opened(
        self, table: str, source: bytes | BinaryIO | None, **options: Any
    ) -> Iterator["pq.ParquetFile"]:
        """Whatever goes wrong while it is read is raised as damage."""
        import pyarrow as pa
        import pyarrow.parquet as pq

        where = self.store.uri(self.key(table))
        if source is None:
            raise damaged(where, "it is missing")
        try:
            with pa.BufferReader(source) if isinstance(source, bytes) else source as stream:
                file = pq.ParquetFile(stream, page_checksum_verification=True, **options)
                version = int((file.schema_arrow.metadata or {})[FORMAT_FIELD])
                require_known_format(version, where, CATALOG_FORMAT)
                yield file
        except (pa.ArrowException, OSError, ValueError, KeyError) as error:
            raise damaged(where, error) from None

    def write(self, history: History, access: Access = OPEN) -> None:
        """Replace the files whose rows changed. Empty ones are written too, for their columns."""
        from ckptflow.catalog.file_lists import frugally, write_file_lists
        from ckptflow.catalog.tables import to_tables

        tables, key = to_tables(self.run, history), self.key("files")
        write_files = partial(write_file_lists, self.run, history.versions)
        if sum(len(row.checkpoint.files) for row in history.versions) > shelved.MANY_FILES:
            with frugally(), spilled(write_files) as file:
                if self.store.permissions.is_closed(key) or not holds_file(self.store, key, file):
                    self.store.put(key, file, access)
        else:
            write_files(buffer := BytesIO())
            self._replace_file("files", buffer.getvalue(), access)
        for name, table in tables.items():
            if name != "names" or history.namings:
                self._write_table(name, table, access)

    def read_tensors(self, number: int) -> "pa.Table | None":
        """One of the run's files, if it is there and sound."""
        key = table_key("tensors", self.run, number)
        with suppress(RebuildableError, AccessDeniedError):
            return self._decode("tensors", self.store.get(key))
        return None

    def copy_starts(self, source: "RunTables", access: Access) -> None:
        """Under this run's name. If they cannot be read, the next pass writes them."""
        from ckptflow.catalog.arrays import array_of

        with suppress(RebuildableError):
            table = source._decode("starts", self.store.get(source.key("starts")))
            for name in ("run", "parent_run"):
                runs = [self.run if r == source.run else r for r in table[name].to_pylist()]
                renamed = array_of(runs, table[name].type)
                table = table.set_column(table.column_names.index(name), name, renamed)
            self._write_table("starts", table, access)

    def _write_table(self, name: str, table: "pa.Table", access: Access) -> None:
        self._replace_file(name, as_parquet(table), access)

    def _replace_file(self, table: str, data: bytes, access: Access) -> None:
        key = self.key(table)
        if self.is_new or self.store.permissions.is_closed(key) or self.store.get(key) != data:
            self.store.put(key, data, access)
