"""Opens a run by its name."""

from dataclasses import replace

from ckptflow.archive.registry import Registry
from ckptflow.errors import StoreError
from ckptflow.log import log
from ckptflow.runs.naming import is_its_folder
from ckptflow.runs.search import configured_source, folder_at
from ckptflow.runs.state import Run
from ckptflow.runs.workspace import Workspace
from ckptflow.workdir.pruning import has_leftovers


def open_run(workspace: Workspace, registry: Registry, name: str) -> Run:
    """With its folder, if that is on this host or in a bucket; else as the archive knows it."""
    registry.require(name, workspace.archive.uri())
    run, places, folder = run_in_archive(workspace, registry, name), registry.runs[name], None
    home = places[-1] if places and places[-1] == workspace.place(places[-1].path) else None
    if home and is_its_folder(registry, name, home) and not has_leftovers(home.path):
        try:
            folder = folder_at(workspace.settings, home.path)
        except StoreError as error:  # like a disk of another host
            log.warning(f"Going by the archive alone. {error}")
    return replace(run, folder=folder, scanned_at=workspace.now())


def run_in_archive(workspace: Workspace, registry: Registry, name: str) -> Run:
    """Without its folder, but with the settings of the source that it came from."""
    settings = workspace.settings
    tables = (configured_source(settings, place.path) for place in reversed(registry.runs[name]))
    if table := next(filter(None, tables), None):
        settings = settings.for_source(table)
    run = Run.of(workspace, name)
    return replace(run, settings=settings, wanted_name=registry.wanted.get(name))
