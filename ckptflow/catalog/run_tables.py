"""One run's Parquet file in each table. Writers hold the run's lock, and replace files whole."""

from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from ckptflow.archive.layout import require_known_format, run_token
from ckptflow.errors import RebuildableError
from ckptflow.model.history import History
from ckptflow.stores.base import Store

if TYPE_CHECKING:
    import pyarrow as pa

TABLES = ("checkpoints", "files", "findings", "metrics", "events")


class RunTables(NamedTuple):
    store: Store
    run: str

    def key(self, table: str) -> str:
        return f"{table}/{run_token(self.run)}.parquet"

    def read(self) -> tuple[History, RebuildableError | None]:
        """The rows of a damaged table are left for the archive and the disk to fill in again."""
        # Checkpoints first: they are written last, so the other files are at least as new.
        if (checkpoints := self.store.get(self.key("checkpoints"))) is None:
            return History(), None
        import pyarrow as pa

        from ckptflow.catalog.schemas import SCHEMAS
        from ckptflow.catalog.tables import from_tables

        tables, damage = {}, None
        for name in TABLES:
            data = checkpoints if name == "checkpoints" else self.store.get(self.key(name))
            try:
                tables[name] = self._decode(name, data)
            except RebuildableError as error:
                tables[name], damage = pa.Table.from_batches([], SCHEMAS[name]), error
        history = from_tables(tables)
        if damage:
            rows = (
                row._replace(archive_uri=None, archived_at=None, expired_at=None)
                for row in history.versions
            )
            history = replace(history, versions=tuple(rows))
        return history, damage

    def _decode(self, table: str, data: bytes | None) -> "pa.Table":
        import pyarrow as pa
        import pyarrow.parquet as pq

        from ckptflow.catalog.schemas import FORMAT_FIELD

        where = self.store.uri(self.key(table))
        try:
            if data is None:
                raise ValueError("it is missing")
            file = pq.ParquetFile(pa.BufferReader(data), page_checksum_verification=True)
            require_known_format(int((file.schema_arrow.metadata or {})[FORMAT_FIELD]), where)
            return file.read(use_threads=False)
        except (pa.ArrowException, OSError, ValueError, KeyError) as error:
            raise RebuildableError(f"{where} cannot be read: {error}.") from None

    def write(self, history: History) -> None:
        """Replace the files whose rows changed. Empty ones are written too, for their columns."""
        import pyarrow as pa
        import pyarrow.parquet as pq

        from ckptflow.catalog.tables import to_tables

        for name, table in to_tables(self.run, history).items():
            sink = pa.BufferOutputStream()
            pq.write_table(table, sink, compression="zstd", write_page_checksum=True)
            data = sink.getvalue().to_pybytes()
            if self.store.get(self.key(name)) != data:
                self.store.put(self.key(name), data)
