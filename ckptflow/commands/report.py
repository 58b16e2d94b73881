"""`report`: the runs' histories as one HTML page."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ckptflow.catalog.reader import Catalog
from ckptflow.commands.status import all_meant
from ckptflow.errors import CkptflowError
from ckptflow.report.page import write_report
from ckptflow.runs.workspace import Workspace
from ckptflow.settings import Settings
from ckptflow.sources.uris import local_path
from ckptflow.stores.mounts import require_mounted

_RUNS = "SELECT run FROM checkpoints UNION SELECT run FROM findings UNION SELECT run FROM starts"


def report(settings: Settings, out: str, runs: Sequence[str] = ()) -> Path:
    """Of these runs, trees and patterns, or else of all. Returns the page's absolute path."""
    path = local_path(out, "--out", is_target=True)
    require_mounted(path)
    catalog = Catalog(settings.catalog_location, settings=settings)
    if runs:
        catalog.among = all_meant(settings, runs, _known_runs(catalog), {})
    return write_report(catalog, path)


def _known_runs(catalog: Catalog) -> set[str]:
    """The archive may be out of reach, or else the file of another run damaged."""
    known: set[str] = set()
    with suppress(CkptflowError):
        settings = replace(catalog.settings, archive=catalog.commands.archive or "")
        known.update(Workspace(settings).registry().readable)
    try:
        tables = ["checkpoints", "findings", "starts"]
        known.update(run for (run,) in catalog.read(tables, lambda c: c.sql(_RUNS).fetchall()))
    except CkptflowError:
        if not known:
            raise
    return known
