"""Opens a run by its name."""

from dataclasses import replace

from ckptflow.archive.registry import Registry
from ckptflow.runs.naming import is_its_folder
from ckptflow.runs.search import configured_source, folder_at
from ckptflow.runs.state import Run
from ckptflow.runs.workspace import Workspace
from ckptflow.workdir.pruning import has_leftovers


def open_run(workspace: Workspace, registry: Registry, name: str) -> Run:
    """With its folder, if that is on this host; else as the archive and the catalog know it."""
    registry.require(name, workspace.archive.uri())
    places, settings = registry.runs[name], workspace.settings
    folder = None
    home = places[-1] if places and places[-1].host == workspace.host else None
    if home and is_its_folder(registry, name, home) and not has_leftovers(home.path):
        folder = folder_at(settings, home.path)
    tables = (configured_source(settings, place.path) for place in reversed(places))
    if table := next(filter(None, tables), None):
        settings = settings.for_source(table)
    run = Run.of(workspace, name, folder)
    return replace(run, settings=settings, wanted_name=registry.wanted.get(name))
