"""One run's part of the catalog: a Parquet file in each table, and a note of the last pass.

Writers hold the run's lock. Each file is replaced whole, and the note goes last.
"""

import json
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING

from ckptflow.archive.layout import encode, require_known_format, run_token
from ckptflow.errors import DamagedObjectError
from ckptflow.model.history import Finding, History
from ckptflow.stores.base import Store

if TYPE_CHECKING:
    import pyarrow as pa

TABLES = ("checkpoints", "files", "findings", "metrics", "events")


@dataclass(frozen=True, slots=True, kw_only=True)
class Totals:
    """A run in one line."""

    statuses: dict[str, int] = field(default_factory=dict)
    on_disk: int = 0
    archived: int = 0
    latest: str | None = None

    @classmethod
    def of(cls, history: History) -> "Totals":
        statuses: dict[str, int] = {}
        on_disk = archived = 0
        for row in history.versions:
            statuses[row.status] = statuses.get(row.status, 0) + 1
            on_disk += row.on_disk
            archived += row.archive_uri is not None
        latest = next((row.name for row in history.latest), None)
        return cls(statuses=statuses, on_disk=on_disk, archived=archived, latest=latest)


@dataclass(frozen=True, slots=True, kw_only=True)
class PassNote:
    """Enough of the last pass to skip a run that has not changed without opening its tables."""

    inputs: str | None = None  # a digest of disk, archive and settings; None if work is left
    due_at: float | None = None  # when the run stalls if nothing changes
    retained: str | None = None  # a digest of the policies that were applied to this state
    validated: dict[str, str] = field(default_factory=dict)  # series -> digest
    totals: Totals = Totals()
    findings: list[Finding] = field(default_factory=list)  # the open ones
    pointers: tuple[str, ...] = ()
    linked: tuple[str, ...] = ()
    first_seen: float | None = None
    scanned_at: float = 0.0
    revision: int = 0


class RunFiles:
    def __init__(self, store: Store, run: str) -> None:
        self.store, self.run = store, run
        self.damage: DamagedObjectError | None = None
        self._token = run_token(run)
        self._note_key = f"_passes/{self._token}.json"

    def key(self, table: str) -> str:
        return f"{table}/{self._token}.parquet"

    def read_note(self) -> PassNote:
        """The note only saves work, so one that cannot be read counts as none."""
        try:
            record = json.loads(self.store.get(self._note_key) or b"")
            record["totals"] = Totals(**record["totals"])
            record["findings"] = [Finding(**finding) for finding in record["findings"]]
            for name in ("pointers", "linked"):
                record[name] = tuple(record[name])
            return PassNote(**record)
        except (ValueError, KeyError, TypeError):
            return PassNote()

    def write_note(self, note: PassNote) -> None:
        self.store.put(self._note_key, encode(asdict(note)))

    def read(self, note: PassNote) -> History:
        """A damaged table sets `damage` and is left for the archive and the disk to fill again."""
        history, self.damage = History(), None
        # Checkpoints first: they are written last, so the other files are at least as new.
        if (checkpoints := self.store.get(self.key("checkpoints"))) is not None:
            from ckptflow.catalog.schemas import SCHEMAS
            from ckptflow.catalog.tables import from_tables

            tables = {}
            for name in TABLES:
                data = checkpoints if name == "checkpoints" else self.store.get(self.key(name))
                try:
                    tables[name] = self._decode(name, data)
                except DamagedObjectError as error:
                    tables[name], self.damage = SCHEMAS[name].empty_table(), error
            history = from_tables(tables)
            for row in history.versions if self.damage else ():
                row.archive_uri = row.archived_at = row.expired_at = None
        history.pointers, history.linked = note.pointers, note.linked
        history.first_seen = note.first_seen
        return history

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
            raise DamagedObjectError(
                f"{where} cannot be read: {error}. `ckptflow rebuild` recreates it."
            ) from None

    def require_sound(self) -> None:
        """Only `rebuild` may write over what someone might still recover."""
        if self.damage:
            raise self.damage

    def write(self, history: History) -> None:
        """Replace the files whose rows changed. Empty ones are written too, for their columns."""
        self.require_sound()
        import pyarrow as pa
        import pyarrow.parquet as pq

        from ckptflow.catalog.tables import to_tables

        for name, table in to_tables(self.run, history).items():
            sink = pa.BufferOutputStream()
            pq.write_table(table, sink, compression="zstd", write_page_checksum=True)
            data = sink.getvalue().to_pybytes()
            if self.store.get(self.key(name)) != data:
                self.store.put(self.key(name), data)
