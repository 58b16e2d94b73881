"""Which runs an argument means (a name, a folder, a tree or a pattern), and opening them."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import TypeVar

from ckptflow.archive.registry import Registry
from ckptflow.errors import CkptflowError, Errors, StoreError, UsageError, collecting
from ckptflow.formats.common.start_names import are_alike, is_named_like_a_start
from ckptflow.log import log
from ckptflow.model.versions import Place
from ckptflow.runs.locating import Below
from ckptflow.runs.naming import is_its_folder
from ckptflow.runs.search import configured_source, folder_at
from ckptflow.runs.state import Run
from ckptflow.runs.workspace import Workspace
from ckptflow.stores.keys import is_key
from ckptflow.text import near_names
from ckptflow.workdir.pruning import has_leftovers

T = TypeVar("T")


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


def runs_at(registry: Registry, folder: str, host: str | None) -> list[Below]:
    """Those that were seen below a folder. Without a host, on any."""
    return [
        Below(place.path[len(folder) + 1 :], run)
        for place, run in registry.by_place().items()
        if place.path.startswith(f"{folder}/") and host in (None, place.host)
    ]


def runs_named(registry: Registry, name: str) -> list[Below]:
    """`exp/weights` for `exp`. A name that was given to the folder above them counts too."""
    found = [Below(run[len(name) + 1 :], run) for run in runs_in_tree(name, registry.readable)]
    found = [each for each in found if _tells_its_folder(registry, each)]
    if registry.stands_alone(name):
        return [each for each in found if is_key(each.path)]
    # A start on another machine was named after the folder there, beside one that was restored.
    tops = set(registry.runs.get(name, ()))
    found += [each for top in sorted(tops) for each in runs_at(registry, top.path, top.host)]
    for path, run in found:
        for place in registry.runs[run] if is_named_like_a_start(path) else ():
            top = Place(place.host, place.path.removesuffix(f"/{path}"))
            if top != place and top not in tops:
                tops.add(top)
                beside = runs_at(registry, top.path, top.host)
                found += [each for each in beside if are_alike(each.path, path)]
    others = {run for run, top in registry.tops.items() if top.is_alone}
    found = [each for each in found if each.run not in others]
    return list({each.run: each for each in reversed(found) if is_key(each.path)}.values())


def _tells_its_folder(registry: Registry, below: Below) -> bool:
    """A run that was renamed to `exp/old` was not saved into a folder `old` by the job `exp`."""
    names = (registry.home_of(below.run), *registry.formerly.get(below.run, ()))
    has_first_name = below.run not in registry.formerly or names[0].startswith(below.run)
    return has_first_name or any(name.endswith(f"/{below.path}") for name in names)


def renamed_away(registry: Registry, name: str, runs: Iterable[Below]) -> set[str]:
    """Their folders still lie there, but the name no longer stands for them."""
    renamed = {each.run for each in runs if each.run in registry.formerly}
    return renamed.difference(runs_in_tree(name, renamed))


def for_each_run(names: Sequence[str], work: Callable[[str], T]) -> tuple[dict[str, T], Errors]:
    """One run's error does not stop the others. That of an only run is raised."""
    if len(names) == 1:
        return {names[0]: work(names[0])}, ()
    done, errors = {}, list[CkptflowError]()
    for name in names:
        own: list[CkptflowError] = []
        with collecting(own, name):
            done[name] = work(name)
        errors += [naming(name, error) for error in own]
    return done, tuple(errors)


def naming(run: str, error: CkptflowError) -> CkptflowError:
    """The error, with the run that it is about."""
    kind = UsageError if isinstance(error, UsageError) else CkptflowError
    return kind(f"{run}: {str(error).removeprefix(f'{run}: ')}", way_on=error.way_on)
