"""A run's files in the table `tensors`. It has several, so that a new save rewrites only one."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from ckptflow.archive.layout import short_hash
from ckptflow.archive.ledger import Ledger
from ckptflow.archive.records import VALUES
from ckptflow.catalog.run_tables import RunTables, as_parquet, keys_in, table_key
from ckptflow.errors import DamagedObjectError
from ckptflow.model.access import Access
from ckptflow.model.tensors import Figures, unpacked
from ckptflow.model.versions import Version
from ckptflow.stores.parallel import in_parallel

if TYPE_CHECKING:
    import pyarrow as pa

_ROWS_A_FILE = 50_000


def figures_in(row: Version) -> list[Figures]:
    return unpacked(row.values.figures) if row.values and row.values.figures else []


def figures_of(ledger: Ledger, row: Version, *, again: bool = False) -> list[Figures]:
    """From its records in the archive, unless the row has them. `again`: it will ask again."""
    if not (row.values and row.values.tensors) or row.values.figures:
        return figures_in(row)
    with suppress(DamagedObjectError):
        if ledger.has(VALUES, row.id) and (late := ledger.read(VALUES, row.id)):
            return unpacked(late.values.figures)
        if row.has_manifest and again:
            return figures_in(ledger.manifest(row.id).version)
        if row.has_manifest:
            return figures_in(ledger.read_manifest(ledger.kind_of(row.id), row.id).version)
    return []


def write_tensors(
    tables: RunTables,
    versions: Iterable[Version],
    fetch: Callable[[Version], list[Figures]],
    written: Sequence[str],
    access: Access,
) -> tuple[str, ...]:
    """Returns a digest of each file's versions. `written` is what the last call returned."""
    groups = list(_in_files(versions))
    digests = tuple(short_hash(tables.run, [(v.id, v.values) for v in rows]) for rows in groups)
    for number, rows in enumerate(groups):
        if digests[number] not in written[number : number + 1]:
            table = _table(tables, number, rows, fetch)
            tables.store.put(table_key("tensors", tables.run, number), as_parquet(table), access)
    if len(groups) < len(written) or (groups and not written):
        for key in reversed(keys_in(tables.store, "tensors", tables.run)[len(groups) :]):
            tables.store.delete([key])
    return digests


def _in_files(versions: Iterable[Version]) -> Iterator[list[Version]]:
    rows, size = list[Version](), 0
    for row in sorted(versions, key=lambda row: (row.archived_at or row.first_seen or 0, row.id)):
        if row.values and row.values.tensors:
            rows.append(row)
            if (size := size + row.values.tensors) >= _ROWS_A_FILE:
                yield rows
                rows, size = [], 0
    yield from filter(None, [rows])


def _table(
    tables: RunTables, number: int, rows: list[Version], fetch: Callable[[Version], list[Figures]]
) -> "pa.Table":
    """The file's own rows are used again, which spares a request for each version."""
    import pyarrow as pa

    from ckptflow.catalog.schemas import SCHEMAS
    from ckptflow.catalog.tables import tensors_table

    old, pieces = tables.read_tensors(number), dict[str, "pa.Table"]()
    if old is not None and old.schema == SCHEMAS["tensors"]:
        ids = old["version"].to_pylist()
        firsts = {version: at for at, version in reversed(list(enumerate(ids)))}
        ends = {version: at + 1 for at, version in enumerate(ids)}
        pieces = {version: old.slice(at, ends[version] - at) for version, at in firsts.items()}
    new = [v for v in rows if v.id not in pieces or (v.values and v.values.figures)]
    ids_of_new = {row.id for row in new}
    kept = [pieces[row.id] for row in rows if row.id not in ids_of_new]
    added = tensors_table(tables.run, list(zip(new, in_parallel(fetch, new), strict=True)))
    return pa.concat_tables([*kept, added])
