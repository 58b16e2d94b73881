"""What differs between two saves, from the catalog. No file of theirs is read."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from itertools import chain, repeat
from typing import TYPE_CHECKING, NamedTuple

from ckptflow.catalog.last_pass import read_last_pass
from ckptflow.catalog.reader import Catalog
from ckptflow.catalog.run_tables import RunTables
from ckptflow.errors import CkptflowError, UsageError
from ckptflow.lineage.tree import arranged
from ckptflow.model.history import History
from ckptflow.model.labels import Naming
from ckptflow.model.tensors import Change, Figures, changes
from ckptflow.model.versions import Group, Version
from ckptflow.report.freshness import bring_up_to_date
from ckptflow.rules.selection import Selection, on_record
from ckptflow.runs.saves import split_save
from ckptflow.settings import Settings
from ckptflow.stores.locations import open_configured
from ckptflow.text import near_names

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection as Connection


class Side(NamedTuple):
    run: str
    save: Group
    figures: list[Figures]

    @property
    def why_no_figures(self) -> str | None:
        values = self.save[0].values
        if self.figures:
            return None
        if values is None or values.unread:
            return f"its values were not read{f': {values.unread}' if values else ''}"
        return "it was archived by a release that did not keep them"


@dataclass(frozen=True, slots=True)
class Difference:
    a: Side
    b: Side
    tensors: list[Change]  # none unless both have figures
    same: int  # tensors
    metrics: dict[str, tuple[float | None, float | None]]
    files: dict[str, str]  # by path within the save: changed, added or removed


def diff(settings: Settings, first: str, second: str) -> Difference:
    catalog = Catalog(settings.catalog_location, settings=settings)
    store = open_configured(catalog.location, settings)

    @cache
    def history_of(run: str) -> History | None:
        bring_up_to_date(catalog, run)
        if (history := catalog.newer.get(run)) and history.starts:
            return history
        return _as_cataloged(catalog, RunTables(store, run))

    a, b = (_side(catalog, given, history_of) for given in (first, second))
    tensors = changes(a.figures, b.figures) if a.figures and b.figures else []
    same = len(b.figures) - sum(each.after is not None for each in tensors) if a.figures else 0
    old, new = a.save[0].metrics, b.save[0].metrics
    pairs = {name: (old.get(name), new.get(name)) for name in sorted(old | new)}
    metrics = {name: pair for name, pair in pairs.items() if repr(pair[0]) != repr(pair[1])}
    return Difference(a, b, tensors, same, metrics, _files(a.save, b.save))


def _as_cataloged(catalog: Catalog, tables: RunTables) -> History | None:
    history, damage = tables.read()
    if damage:
        raise damage.with_remedy(catalog.commands.hint("rebuild"))
    if not history.versions:
        return None
    query = "SELECT name, version FROM names WHERE removed_at IS NULL"
    names = catalog.read(["names"], lambda each: each.sql(query).fetchall(), run=tables.run)
    namings = tuple(Naming(name, (version,), 0) for name, version in names)
    starts = read_last_pass(tables.store, tables.run).starts
    if not {row.start for row in history.versions} <= {start.id for start in starts}:
        raise CkptflowError(
            f"The catalog of {tables.run} is not up to date, and its archive is out of reach. "
            f"With the archive, run {catalog.commands.hint('rebuild')}."
        )
    history = arranged(replace(history, starts=starts, namings=namings))
    latest = [row for row in history.versions if row.is_latest]
    whole = history.save_of(latest[0]).pick(lambda _: True) if latest else []
    return replace(history, choice=history.choice._replace(group=whole))


def _side(catalog: Catalog, given: str, history_of: Callable[[str], History | None]) -> Side:
    run, selection = split_save(given, lambda name: history_of(name) is not None, Selection())
    if (history := history_of(run := run.rstrip("/"))) is None:
        bring_up_to_date(catalog, None)
        known = catalog.sql("SELECT DISTINCT run FROM checkpoints")["run"].to_pylist()
        raise UsageError(f"{catalog.location} has no run {run!r}. {near_names(run, known)}")
    save = on_record(run, history, selection, catalog.commands)
    catalog.newer = {run: history}  # it may have saves that are not cataloged yet

    def read(connection: "Connection") -> list[Figures]:
        query = f"SELECT DISTINCT ON (tensor) {', '.join(Figures._fields)} FROM tensors"
        query += " WHERE version = ? ORDER BY tensor"
        own = [list(map(Figures._make, connection.execute(query, [v.id]).fetchall())) for v in save]
        return _of_all_parts(save, own)

    return Side(run, save, catalog.read(["tensors"], read, run=run))


def _of_all_parts(save: Group, figures: list[list[Figures]]) -> list[Figures]:
    """A name that an earlier rank or part has too is told apart."""
    found: dict[str, Figures] = {}
    for row, own in zip(save, figures, strict=True):
        for each in own:
            name = f"{_part(row)}:{each.tensor}" if each.tensor in found else each.tensor
            found[name] = each._replace(tensor=name)
    return list(found.values())


def _part(row: Version) -> str:
    return row.series if row.rank is None else f"rank {row.rank}"


def _files(a: Group, b: Group) -> dict[str, str]:
    old, new = _contents(a), _contents(b)

    def change(path: str) -> str | None:
        if path not in old or path not in new:
            return "added" if path in new else "removed"
        (size, digest), (new_size, new_digest) = old[path], new[path]
        differs = digest != new_digest if digest and new_digest else size != new_size
        return "changed" if differs else None

    return {path: found for path in sorted(old | new) if (found := change(path))}


def _contents(save: Group) -> dict[str, tuple[int | None, str]]:
    contents = {}
    for row in save:
        part = f"{_part(row)}:" if len(save) > 1 else ""
        for file, digest in zip(row.checkpoint.files, chain(row.digests, repeat("")), strict=False):
            contents[part + (row.path_within(file) or "the file")] = file.size, digest
    return contents
