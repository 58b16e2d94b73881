"""Opens a run by its name."""

from pathlib import Path

from ckptflow.archive.registry import Registry
from ckptflow.errors import UsageError
from ckptflow.lifecycle.aside import has_leftovers
from ckptflow.lifecycle.run_work import RunWork
from ckptflow.lifecycle.sources import Found, configured_source, settings_for
from ckptflow.lifecycle.workspace import Workspace, scan_options
from ckptflow.scan.discovery import discover


def found_at(workspace: Workspace, path: Path) -> Found | None:
    """The run whose own folder this is, if it holds anything."""
    try:
        scans = discover(path, scan_options(workspace.settings))
    except UsageError:
        return None
    scan = next((scan for scan in scans if scan.origin == path), None)
    return Found(scan, path, settings_for(workspace.settings, str(path))) if scan else None


def open_run(workspace: Workspace, registry: Registry, name: str) -> RunWork:
    """With its folder, if that is on this host; else as the archive and the catalog know it."""
    registry.require(name, workspace.archive.uri())
    places = registry.runs[name]
    found = None
    if places and places[-1].host == workspace.host and not has_leftovers(Path(places[-1].path)):
        found = found_at(workspace, Path(places[-1].path))
    run = RunWork(workspace, name, found)
    tables = (configured_source(workspace.settings, place.path) for place in reversed(places))
    if table := next(filter(None, tables), None):
        run.settings = workspace.settings.for_source(table)
    run.wanted_name = registry.wanted.get(name)
    return run
