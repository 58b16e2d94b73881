"""Which runs an argument means (a name, a tree or a pattern), and opening one of them."""

from collections.abc import Collection
from dataclasses import replace
from fnmatch import fnmatchcase

from ckptflow.archive.registry import Registry
from ckptflow.errors import StoreError, UsageError
from ckptflow.log import log
from ckptflow.runs.naming import is_its_folder
from ckptflow.runs.search import configured_source, folder_at
from ckptflow.runs.state import Run
from ckptflow.runs.workspace import Workspace
from ckptflow.text import near_names
from ckptflow.workdir.pruning import has_leftovers


def runs_in_tree(name: str, known: Collection[str]) -> list[str]:
    return [run for run in known if run.startswith(f"{name}/")]


def runs_meant(given: str, known: Collection[str], where: str) -> list[str]:
    """Sorted, and never empty. `where` is the archive or catalog that has the `known` runs.

    A name counts before a pattern, so a run or tree with `*` or `[` in its name means itself.
    """
    name = given.rstrip("/")
    if exact := [each for each in (given, name) if each in known]:
        return exact[:1]
    found = runs_in_tree(name, known) or [
        run for run in known if name and (fnmatchcase(run, name) or fnmatchcase(run, f"{name}/*"))
    ]
    if not found:
        raise UsageError(f"{where} has no run {given!r}. {near_names(given, known)}")
    return sorted(found)


def archived_runs_meant(given: str, registry: Registry, archive: str) -> list[str]:
    """Of a former name the error gives the new one, and not a similar run's."""
    try:
        return runs_meant(given, registry.readable, archive)
    except UsageError:
        raise registry.lack_of(given, archive) from None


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
