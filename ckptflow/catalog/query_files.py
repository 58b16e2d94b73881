"""The Parquet files that one query reads, as local paths, and the check of their format."""

import os
import re
from base64 import b64decode
from collections.abc import Collection, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from ckptflow.archive.layout import CATALOG_FORMAT, require_known_format
from ckptflow.catalog.old_formats import query_with_all_columns
from ckptflow.catalog.run_tables import damaged, keys_in
from ckptflow.catalog.tensor_files import figures_in
from ckptflow.catalog.views import DERIVED, FORMAT_FIELD
from ckptflow.model.history import History
from ckptflow.stores.base import Store

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection as Connection

_FETCHERS = 16
_MAGIC = b"PAR1"

Stamp = tuple[int, int, int]


def _stamp(status: os.stat_result) -> Stamp:
    return status.st_ino, status.st_size, status.st_mtime_ns


@dataclass
class QueryFiles:
    """One table's files."""

    uris: dict[str, str] = field(default_factory=dict)  # by local path
    stamps: dict[str, Stamp] = field(default_factory=dict)

    def add(self, path: str, uri: str) -> None:
        with open(path, "rb", buffering=0) as file:
            status = os.fstat(file.fileno())
            file.seek(max(status.st_size - len(_MAGIC), 0))
            if file.read() != _MAGIC:
                raise damaged(uri, "it is cut short or is not Parquet")
        self.uris[path], self.stamps[path] = uri, _stamp(status)

    def checked_query(self, table: str, connection: "Connection") -> str:
        """The SQL that reads them all. Raises if one has no format version, or a newer one."""
        if table in DERIVED and not self.uris:
            columns = ({"run": "VARCHAR"} | DERIVED[table]).items()
            nulls = ", ".join(f'NULL::{kind} AS "{name}"' for name, kind in columns)
            return f"SELECT {nulls} WHERE false"
        paths = _sql_list(self.uris)
        versions, schemas = _footers(connection, paths)
        known = (
            n for text, n in versions.items() if text.isdigit() and int(text) <= CATALOG_FORMAT
        )
        if sum(known) != len(self.uris):
            for path, uri in self.uris.items():
                version = min(_footers(connection, _sql_list([path]))[0], default=b"")
                if not version.isdigit():
                    raise damaged(uri, "it holds no format version")
                require_known_format(int(version), uri, CATALOG_FORMAT)
        # Matching columns by name is slow, and needed only where releases wrote different ones.
        mixed = list(schemas.values()) != [len(self.uris)]
        # DuckDB would take `a=b` in a path for a column.
        query = f"FROM read_parquet({paths}, hive_partitioning = false, union_by_name = {mixed})"
        return query_with_all_columns(table, query, [b64decode(schema) for schema in schemas])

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


def _sql_list(paths: Iterable[str]) -> str:
    # DuckDB takes every path for a pattern.
    escaped = (re.sub(r"[*?\[]", r"[\g<0>]", path).replace("'", "''") for path in paths)
    return "[" + ", ".join(f"'{path}'" for path in escaped) + "]"


def _footers(connection: "Connection", paths: str) -> list[dict[bytes, int]]:
    """How many of the files have each format version, and how many have each schema."""
    query = f"SELECT key, value, count(*) FROM parquet_kv_metadata({paths}) GROUP BY ALL"
    rows = connection.execute(query).fetchall()
    return [
        {value: files for key, value, files in rows if key == wanted}
        for wanted in (FORMAT_FIELD, b"ARROW:schema")
    ]


def list_keys(store: Store, table: str, run: str | None = None) -> list[str]:
    if run is not None:
        return [key for key in keys_in(store, table, run) if not store.permissions.is_closed(key)]
    return [
        key
        for key in store.list(f"{table}/")
        # Such as the ._ files that macOS adds to a copy; pyarrow.dataset passes over them too.
        if key.endswith(".parquet") and not key.rpartition("/")[2].startswith((".", "_"))
        if not store.permissions.is_closed(key)
    ]


def in_place(store: Store, keys: Iterable[str]) -> QueryFiles:
    """A folder's own files. A pass may replace them at any time: see `were_replaced`."""
    files, root = QueryFiles(), store.uri()
    for key in keys:
        path = f"{root}/{key}"
        files.add(path, path)
    return files


def copied(store: Store, keys: list[str], folder: Path) -> QueryFiles:
    """Private copies, each of one whole state of its file."""

    def fetch(number: int, key: str) -> str | None:
        if (data := store.get(key)) is None:
            return None
        path = folder / f"{number}.parquet"
        path.write_bytes(data)
        return str(path)

    folder.mkdir()
    files, pool = QueryFiles(), ThreadPoolExecutor(_FETCHERS)
    try:
        for key, path in zip(keys, pool.map(fetch, range(len(keys)), keys), strict=True):
            if path:
                files.add(path, store.uri(key))
    finally:
        pool.shutdown(cancel_futures=True)
    return files


def written(
    histories: Mapping[str, History], tables: Collection[str], folder: Path
) -> list[tuple[str, str]]:
    """Private files for runs that the catalog lags behind: each table's name, and a path."""
    if not histories:
        return []
    import pyarrow as pa
    import pyarrow.parquet as pq

    from ckptflow.catalog.tables import tensors_table, to_tables

    of_runs = [to_tables(run, history) for run, history in histories.items()]
    for own, (run, history) in zip(of_runs, histories.items(), strict=True):
        if "tensors" in tables:  # of the versions that the catalog lacks
            own["tensors"] = tensors_table(run, [(v, figures_in(v)) for v in history.versions])
    files = [(table, str(folder / f"newer-{table}.parquet")) for table in tables]
    for table, path in files:
        pq.write_table(pa.concat_tables(each[table] for each in of_runs), path)
    return files
