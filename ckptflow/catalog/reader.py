"""Queries on a catalog in a folder or a bucket. DuckDB and pyarrow are imported on use."""

import os
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, TypeVar

from ckptflow.archive.format_version import format_of
from ckptflow.archive.layout import run_prefix
from ckptflow.catalog.last_pass import read_last_pass
from ckptflow.catalog.query_files import QueryFiles, copied, in_place, list_keys, written
from ckptflow.catalog.run_tables import damaged, of_runs, table_key
from ckptflow.catalog.views import DERIVED, TABLES, VIEWS, named_in, tables_behind, view_query
from ckptflow.config.loading import read_settings
from ckptflow.errors import AccessDeniedError, CkptflowError, RebuildableError, UsageError
from ckptflow.model.access import OPEN, PRIVATE, Access, narrowest
from ckptflow.model.command_lines import CommandLines
from ckptflow.model.history import History
from ckptflow.settings import DEFAULT_ARCHIVE, Settings
from ckptflow.sources.uris import as_location, is_uri
from ckptflow.stores.locations import open_configured
from ckptflow.stores.parallel import in_parallel
from ckptflow.text import near_names

if TYPE_CHECKING:
    import pyarrow as pa
    from duckdb import DuckDBPyConnection as Connection

Result = TypeVar("Result")
Parameters = Sequence[Any] | Mapping[str, Any]


class _Overtaken(Exception):
    """A pass replaced a file while it was being read."""


class _NoCatalog(CkptflowError):
    pass


class _BadQuery(CkptflowError):
    pass


class Catalog:
    """Holds nothing open: every call sees the catalog as it is then, from any thread."""

    def __init__(self, location: str, *, settings: Settings | None = None) -> None:
        settings = settings or (read_settings(None) if is_uri(location) else Settings())
        self._store, self.settings = open_configured(location, settings), settings
        self.newer: Mapping[str, History] = {}  # by run; they are read in place of its files
        self.newer_access: Mapping[str, Access] = {}
        self.among: Collection[str] | None = None  # the only runs whose files are read
        self.location = self._store.uri().rstrip("/") or "/"
        # DuckDB takes a backslash for a separator, and wants its paths in UTF-8.
        is_plain = "\\" not in self.location and self.location.isprintable()
        self._can_read_in_place = is_plain and not is_uri(location)
        # What lies above a catalog of another name is none of its business.
        above, _, name = self.location.rpartition("/")
        is_default = name == "catalog" and above and is_uri(above) == is_uri(location)
        self._archive = open_configured(above, settings) if is_default else None

    def __repr__(self) -> str:
        return f"Catalog({self.location!r})"

    @cached_property
    def commands(self) -> CommandLines:
        """Whoever names only a catalog means the archive that it describes."""
        commands = replace(self.settings.commands, catalog=self.location)
        is_named = commands.archive not in (DEFAULT_ARCHIVE, os.path.abspath(DEFAULT_ARCHIVE))
        if is_named:
            return commands
        with suppress(CkptflowError):
            if self._archive and self._has_archive():
                return replace(commands, archive=self._archive.uri().rstrip("/"))
            return replace(commands, archive=self._archive_in_the_rows() or commands.archive)
        return commands

    def _archive_in_the_rows(self) -> str | None:
        query = "SELECT run, archive_uri FROM checkpoints WHERE archive_uri IS NOT NULL LIMIT 1"
        rows = self._read(["checkpoints"], lambda each: each.sql(query).fetchall(), None, False)
        return next((uri.rpartition(f"/{run_prefix(run)}")[0] for run, uri in rows), None)

    def access(self, runs: Collection[str]) -> Access:
        """Who may read what is made of these runs' rows."""

        def of_run(run: str) -> Access:
            if run in self.newer_access:
                return self.newer_access[run] & (read_last_pass(self._store, run).access or OPEN)
            own = self._store.permissions.access(table_key("checkpoints", run))
            return (read_last_pass(self._store, run).access or PRIVATE) & (own or OPEN)

        return Access(limits=narrowest(in_parallel(of_run, runs)).limits)

    def sql(self, query: str, parameters: Parameters | None = None) -> "pa.Table":
        """Run DuckDB SQL. `parameters` fill its `?` or `$name` placeholders."""

        def answer(connection: "Connection") -> "pa.Table":
            import pyarrow as pa

            result = connection.sql(query, params=parameters)
            return pa.table({}) if result is None else result.to_arrow_table()

        return self.read(named_in(query), answer)

    def table(self, name: str) -> "pa.Table":
        """All of a table or a view."""
        if name not in (known := [*TABLES, *VIEWS]):
            raise UsageError(f"The catalog has no table {name!r}. {near_names(name, known)}")
        return self.sql(f"FROM {name}")

    def read(
        self,
        names: Collection[str],
        work: Callable[["Connection"], Result],
        *,
        run: str | None = None,
        load: bool = False,
    ) -> Result:
        """Call `work` with a connection that has these tables and views. It may be called twice.

        With `run`, only that run's rows are read. With `load`, tables and views are computed
        once and held in memory, for work that asks them many questions.
        """
        try:
            return self._read(names, work, run, load)
        except RebuildableError as error:
            raise error.with_remedy(self.commands.hint("rebuild")) from None
        except _NoCatalog:
            raise self._absence() from None
        except _BadQuery as error:
            listing = self.commands.hint("query")
            raise UsageError(f"{error}\n{listing} lists the tables and their columns.") from None

    def _read(
        self,
        names: Collection[str],
        work: Callable[["Connection"], Result],
        run: str | None,
        load: bool,
    ) -> Result:
        newer = {name: each for name, each in self.newer.items() if run in (None, name)}
        keys = self._find(names, run, newer)
        with TemporaryDirectory(prefix="ckptflow-") as scratch:
            files = written(newer, keys, Path(scratch))

            def answer(tables: Mapping[str, QueryFiles]) -> Result:
                for table, path in files:
                    tables[table].add(path, path)
                return _answer(tables, names, work, scratch, load)

            # DuckDB opens a file more than once, so it could mix two states of it. Most queries
            # meet no pass, and only those that did pay for copies.
            if self._can_read_in_place:
                try:
                    return answer({name: in_place(self._store, keys[name]) for name in keys})
                except (_Overtaken, FileNotFoundError):
                    pass
            return answer({t: copied(self._store, keys[t], Path(scratch, t)) for t in keys})

    def _find(
        self, names: Collection[str], run: str | None, newer: Mapping[str, History]
    ) -> dict[str, list[str]]:
        """The keys of each table that is needed, after checking that this is a usable catalog."""
        self._has_archive()

        def keys_of(table: str) -> list[str]:
            # A history that was read from the catalog alone has no starts, and no names.
            replaced = (n for n in newer if table not in DERIVED or newer[n].starts)
            hidden = {table_key(table, name) for name in replaced if table != "tensors"}
            keys = [key for key in list_keys(self._store, table, run) if key not in hidden]
            return keys if self.among is None else of_runs(keys, self.among)

        cataloged = keys_of("checkpoints")
        if not (cataloged or newer):
            if run is None:
                raise _NoCatalog
            runs = self.sql("SELECT DISTINCT run FROM checkpoints")["run"].to_pylist()
            raise UsageError(f"{self.location} has no run {run!r}. {near_names(run, runs)}")
        keys = {}
        for table in tables_behind(names):
            keys[table] = cataloged if table == "checkpoints" else keys_of(table)
            due = {table + key.removeprefix("checkpoints") for key in cataloged}
            if (lost := due.difference(keys[table])) and table not in DERIVED:
                raise damaged(self._store.uri(min(lost)), "it is missing")
        return keys

    def _has_archive(self) -> bool:
        """Raises if the archive around this catalog has a newer format."""
        try:
            return self._archive is not None and format_of(self._archive) is not None
        except AccessDeniedError:  # analysts may be allowed the catalog and nothing else
            return False

    def _absence(self) -> UsageError:
        remedy = "The first pass over a run makes one; --archive or --catalog names another."
        named = self.settings.catalog and open_configured(self.settings.archive, self.settings)
        if self._store.list("catalog/checkpoints/"):
            remedy = f"That is an archive; its catalog is {self.location}/catalog."
        elif self._has_archive() or (named and format_of(named)):
            remedy = f"{self.commands.hint('rebuild')} makes it from the archive."
        return UsageError(f"There is no catalog at {self.location}. {remedy}")


def _connect(scratch: str) -> "Connection":
    import duckdb

    connection = duckdb.connect(
        config={
            "autoinstall_known_extensions": False,
            "autoload_known_extensions": False,
            "python_enable_replacements": False,
            "temp_directory": os.path.join(scratch, "spill"),
        }
    )
    connection.execute("SET TimeZone = 'UTC'; SET Calendar = 'gregorian'")
    connection.execute("SET enable_progress_bar = false")
    return connection


def _answer(
    tables: Mapping[str, QueryFiles],
    names: Collection[str],
    work: Callable[["Connection"], Result],
    scratch: str,
    load: bool,
) -> Result:
    import duckdb

    defined = False

    def ask() -> Result:
        nonlocal defined
        queries = {name: each.checked_query(name, connection) for name, each in tables.items()}
        queries |= {name: view_query(name) for name in VIEWS if name in names}
        for name, query in queries.items():
            connection.execute(f"CREATE {'TABLE' if load else 'VIEW'} {name} AS {query}")
        defined = True
        return work(connection)

    # DuckDB can stay deaf to Ctrl-C for a whole query, so this thread only waits.
    with _connect(scratch) as connection, ThreadPoolExecutor(1) as pool:
        answer = pool.submit(ask)
        try:
            failure = answer.exception()
        finally:
            while not answer.done():
                connection.interrupt()
                wait([answer], timeout=0.05)
    # Checked before the failure: two states of a file, mixed, can fail in any way.
    if any(each.were_replaced() for each in tables.values()):
        raise _Overtaken
    if failure is None:
        return answer.result()
    if isinstance(failure, CkptflowError):
        raise failure
    in_the_sql = duckdb.ParserException, duckdb.BinderException, duckdb.CatalogException
    if not (defined and isinstance(failure, in_the_sql)):
        for each in tables.values():
            each.raise_damage()
    if isinstance(failure, duckdb.Error):
        raise _explained(failure, defined) from None
    raise failure


def _explained(error: Exception, defined: bool) -> CkptflowError:
    import duckdb

    message = re.sub(r"\n\s*\n", "\n", str(error).strip())
    if not defined or isinstance(error, duckdb.OutOfMemoryException | duckdb.InternalException):
        return CkptflowError(f"The catalog could not be queried: {message}")
    # DuckDB knows only the tables that the query named, so its own guesses mislead.
    if unknown := re.match(r"Catalog Error: Table with name (.+) does not exist", message):
        known = ", ".join([*TABLES, *VIEWS])
        return UsageError(f"The catalog has no table {unknown[1]}. It has {known}.")
    return _BadQuery(message)


def open_catalog(location: str | os.PathLike[str]) -> Catalog:
    """The catalog in a folder or a bucket; by default it is `<archive>/catalog`.

    The CKPTFLOW_S3__* variables apply.
    """
    return Catalog(as_location(location, "catalog"))
