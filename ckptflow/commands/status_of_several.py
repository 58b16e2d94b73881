"""`status` with an argument that may be a tree's name or a pattern."""

from contextlib import suppress
from dataclasses import replace

from ckptflow.catalog.reader import Catalog
from ckptflow.commands.several import for_each_run
from ckptflow.commands.status import Status, status
from ckptflow.errors import CkptflowError, DamagedObjectError, Errors, UsageError
from ckptflow.report.standing import by_urgency
from ckptflow.runs.matching import runs_meant
from ckptflow.settings import Settings


def status_of(settings: Settings, given: str | None) -> tuple[Status, str | None, Errors]:
    """With the run that is shown in full. For a tree or a pattern it is None: each has a line."""
    if given is None:
        return status(settings), None, ()
    try:
        return status(settings, given), given, ()
    except (UsageError, DamagedObjectError) as error:
        as_one_run = error
    try:
        found = status(settings)
    except DamagedObjectError:
        return _one_by_one(settings, given, as_one_run)
    known = {row["run"] for row in found.runs} | {each.slot.run for each in found.pending}
    try:
        names = set(runs_meant(given, known, settings.catalog_location))
    except UsageError:
        raise _as_renamed(settings, given) or as_one_run from None
    if given.rstrip("/") in names:
        raise as_one_run
    runs = [row for row in found.runs if row["run"] in names]
    pending = [each for each in found.pending if each.slot.run in names]
    return replace(found, runs=runs, pending=pending), None, ()


def _one_by_one(
    settings: Settings, given: str, as_one_run: Exception
) -> tuple[Status, None, Errors]:
    """One damaged file fails a query over all runs."""
    from ckptflow.runs.workspace import Workspace

    names = runs_meant(given, Workspace(settings).registry().readable, settings.archive)
    if given.rstrip("/") in names:
        raise as_one_run
    found, errors = for_each_run(names, lambda name: status(settings, name))
    runs = by_urgency(row for each in found.values() for row in each.runs)
    pending = [save for each in found.values() for save in each.pending]
    return Status(runs, settings.commands, pending=pending), None, errors


def _as_renamed(settings: Settings, given: str) -> UsageError | None:
    """Only the archive knows former names, and this user may be allowed only the catalog."""
    from ckptflow.runs.workspace import Workspace

    commands, old = (
        Catalog(settings.catalog_location, settings=settings).commands,
        given.rstrip("/"),
    )
    with suppress(CkptflowError):
        registry = Workspace(replace(settings, archive=commands.archive or "")).registry()
        if old not in registry.runs and (renamed := registry.once_named(old)):
            error = registry.lack_of(old, commands.archive or "")
            return UsageError(f"{error} To see it: {commands.line('status', renamed[0])}")
    return None
