"""`status`: how every run stands, those of a tree or a pattern, or one run in full."""

import posixpath
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING

from ckptflow.archive.parts import Parts, runs_with_parts
from ckptflow.archive.run_files import noted_left_out
from ckptflow.catalog.reader import Catalog
from ckptflow.catalog.rows import Row, fetch_rows
from ckptflow.errors import CkptflowError, DamagedObjectError, Errors, UsageError
from ckptflow.model.advice import Advised
from ckptflow.model.command_lines import CommandLines
from ckptflow.report.freshness import Fresh, bring_up_to_date
from ckptflow.report.overview import TABLES, add_kin, advice_by_kind, run_rows, sql_text
from ckptflow.report.standing import by_urgency
from ckptflow.runs.loading import load
from ckptflow.runs.opening import for_each_run, runs_meant
from ckptflow.runs.search import left_out_of, scan_options, settings_for
from ckptflow.runs.state import Run
from ckptflow.runs.workspace import Workspace
from ckptflow.scan.discovery import discover
from ckptflow.scan.run_files import LeftOut
from ckptflow.settings import Settings
from ckptflow.stores.locations import open_configured

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection as Connection

    from ckptflow.pipeline.pending import Pending

_CHECKPOINTS = """
    SELECT saves.* EXCLUDE (newness), value AS metric_value FROM saves
    LEFT JOIN (SELECT version, value FROM metrics WHERE metric = {}) USING (version)
    -- Series take turns by time, but each keeps its own order whatever the clock did.
    ORDER BY max(saved_at) FILTER (time_source != 'copied') OVER (
        PARTITION BY series ORDER BY sequence
    ) NULLS FIRST, attempt, step, series, sequence
"""
_OPEN_FINDINGS = "FROM findings WHERE resolved_at IS NULL ORDER BY occurred_at, step, kind"


@dataclass(frozen=True, slots=True)
class Status:
    """Rows of the catalog's tables and views. All but `runs` are empty unless a run was named."""

    runs: list[Row]  # each with its `state`, the most urgent first
    commands: CommandLines
    attempts: list[Row] = field(default_factory=list)
    checkpoints: list[Row] = field(default_factory=list)
    findings: list[Row] = field(default_factory=list)  # the open ones
    advice: Mapping[str, Advised] = field(default_factory=dict)  # by kind of finding
    starts: list[Row] = field(default_factory=list)
    left_out: Sequence[LeftOut] | None = None  # None if neither the folder nor the archive tells
    pending: Sequence["Pending"] = ()  # saves of several hosts that are not whole yet


def status_of(settings: Settings, given: Sequence[str]) -> tuple[Status, str | None, Errors]:
    """With the run that is shown in full. For several, a tree or a pattern each has a line."""
    if not given:
        return status(settings), None, ()
    as_one_run: dict[str, Exception] = {}
    if len(given) == 1:
        try:
            return status(settings, given[0]), given[0], ()
        except (UsageError, DamagedObjectError) as error:
            as_one_run[given[0].rstrip("/")] = error
    try:
        found = status(settings)
    except DamagedObjectError:
        return _one_by_one(settings, given, as_one_run)
    known = {row["run"] for row in found.runs} | {each.slot.run for each in found.pending}
    names = all_meant(settings, given, known, as_one_run)
    runs = [row for row in found.runs if row["run"] in names]
    pending = [each for each in found.pending if each.slot.run in names]
    return replace(found, runs=runs, pending=pending), None, ()


def all_meant(
    settings: Settings,
    given: Sequence[str],
    known: Collection[str],
    failed: Mapping[str, Exception],
) -> set[str]:
    """`failed` has the errors of those that were already tried as one run."""
    names = set()
    for each in given:
        name = each.rstrip("/")
        try:
            names.update(runs_meant(each, known, settings.catalog_location))
        except UsageError as error:
            raise _as_renamed(settings, each) or failed.get(name, error) from None
        if name in failed and name in names:
            raise failed[name]
    return names


def _one_by_one(
    settings: Settings, given: Sequence[str], failed: Mapping[str, Exception]
) -> tuple[Status, None, Errors]:
    """One damaged file fails a query over all runs."""
    names = sorted(all_meant(settings, given, Workspace(settings).registry().readable, failed))
    found, errors = for_each_run(names, lambda name: status(settings, name))
    runs = by_urgency(row for each in found.values() for row in each.runs)
    pending = [save for each in found.values() for save in each.pending]
    return Status(runs, settings.commands, pending=pending), None, errors


def _as_renamed(settings: Settings, given: str) -> UsageError | None:
    """Only the archive knows former names, and this user may be allowed only the catalog."""
    commands = Catalog(settings.catalog_location, settings=settings).commands
    old = given.rstrip("/")
    with suppress(CkptflowError):
        registry = Workspace(replace(settings, archive=commands.archive or "")).registry()
        if old not in registry.runs and (renamed := registry.once_named(old)):
            error = registry.lack_of(old, commands.archive or "")
            return UsageError(f"{error} To see it: {commands.line('status', renamed[0])}")
    return None


def status(settings: Settings, run: str | None = None) -> Status:
    pending = _pending(settings, run and run.rstrip("/"))
    try:
        found = _from_the_catalog(settings, run)
    except UsageError:
        if not pending:
            raise
        return Status([], settings.commands, pending=pending)  # no save has become whole yet
    overdue = {each.slot.run for each in pending if each.is_overdue}
    overdue -= {row["run"] for row in found.runs if row["open_errors"] or row["stalled"]}
    runs = (
        row | {"open_errors": 1, "state": "1 error"} if row["run"] in overdue else row
        for row in found.runs
    )
    return replace(found, runs=by_urgency(runs) if overdue else found.runs, pending=pending)


def _pending(settings: Settings, run: str | None) -> list["Pending"]:
    """The catalog may be all that this user can read."""
    with suppress(CkptflowError):
        store = open_configured(settings.archive, settings)
        if names := [name for name in runs_with_parts(store) if run in (None, name)]:
            from ckptflow.pipeline.pending import pending_saves

            states = (load(Run.of(Workspace(settings), name)) for name in names)
            return [
                _with_folder(Parts.of(state.ledger), each)
                for state in states
                for each in pending_saves(state)
            ]
    return []


def _with_folder(parts: Parts, pending: "Pending") -> "Pending":
    came = set(range(pending.slot.nodes)).difference(pending.awaited)
    part = parts.part(pending.slot, min(came)) if came and not pending.is_hopeless else None
    return replace(pending, folder=part.path) if part else pending


def _from_the_catalog(settings: Settings, run: str | None) -> Status:
    catalog = Catalog(settings.catalog_location, settings=settings)
    run = run and run.rstrip("/")
    fresh, commands = bring_up_to_date(catalog, run), catalog.commands
    if run is None:
        return Status(
            catalog.read(TABLES, lambda c: run_rows(c, commands, fresh), load=True), commands
        )
    in_full = partial(_in_full, commands, fresh)
    found = catalog.read([*TABLES, "attempts", "names"], in_full, run=run, load=True)
    if not found.runs:
        raise UsageError(f"The run {run!r} has no checkpoint and no finding yet.")
    here = (r for r in found.checkpoints if r["on_disk"] and r["host"] == settings.host_name)
    return replace(found, left_out=_left_out(settings, run, [row["run_path"] for row in here]))


def _left_out(settings: Settings, run: str, folders: Sequence[str]) -> Sequence[LeftOut] | None:
    """In its last folder or, if that is out of sight, as the last upload saw it."""
    for root in folders[-1:]:
        location, name, options = root, run, scan_options(settings)
        # A run named `exp/weights` was found from further up, with the settings that lie there.
        while "/" in name and posixpath.basename(name) == posixpath.basename(location):
            location, name = posixpath.dirname(location), posixpath.dirname(name)
        with suppress(UsageError):
            for scan in discover(location, options):
                if scan.origin == root:
                    return left_out_of(scan, settings_for(settings, root), options)
    with suppress(CkptflowError):
        return noted_left_out(Workspace(settings).ledger(run))
    return None


def _in_full(
    commands: CommandLines, fresh: Mapping[str, Fresh], connection: "Connection"
) -> Status:
    if not (runs := run_rows(connection, commands, fresh)):
        return Status([], commands)
    add_kin(connection, runs, fresh)
    metric = sql_text((runs[0]["best"] or {}).get("metric"))
    queries = ("FROM attempts", _CHECKPOINTS.format(metric), _OPEN_FINDINGS)
    attempts, checkpoints, findings = (fetch_rows(connection.sql(query)) for query in queries)
    timed = [f | {"time": f["occurred_at"] and f["occurred_at"].timestamp()} for f in findings]
    advice = advice_by_kind(commands, runs[0], timed, checkpoints)
    starts = fetch_rows(connection.sql("FROM starts ORDER BY number"))
    return Status(runs, commands, attempts, checkpoints, findings, advice, starts)
