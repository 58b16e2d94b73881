"""Queries on a catalog in a folder or on S3."""

import os
from typing import TYPE_CHECKING

from ckptflow.errors import UsageError

if TYPE_CHECKING:
    import pyarrow as pa


class Catalog:
    def __init__(self, location: str) -> None:
        from ckptflow.stores.locations import open_store

        self.location = location
        self._store = open_store(location)

    def table(self, name: str) -> "pa.Table":
        import pyarrow as pa
        import pyarrow.parquet as pq

        keys = sorted(self._store.list(f"{name}/"))
        if not keys:
            raise UsageError(f"{self.location} holds no table {name!r}.")
        return pa.concat_tables(pq.read_table(pa.BufferReader(self._store.get(k))) for k in keys)

    def sql(self, query: str) -> "pa.Table":
        import duckdb

        from ckptflow.catalog.run_files import TABLES

        connection = duckdb.connect(config={"autoinstall_known_extensions": False})
        for name in TABLES:
            connection.register(name, self.table(name))
        try:
            return connection.execute(query).to_arrow_table()
        except duckdb.Error as error:
            raise UsageError(str(error)) from None


def open_catalog(location: str | os.PathLike[str]) -> Catalog:
    return Catalog(os.fspath(location))
