"""What follows from a rename: the catalog moves, and jobs may still give the former name."""

from collections.abc import Callable, Collection
from dataclasses import replace

from ckptflow.archive.registry import Registry
from ckptflow.catalog.run_keys import move_run
from ckptflow.errors import UsageError
from ckptflow.runs.workspace import Workspace
from ckptflow.stores.base import Lock
from ckptflow.text import some


def move_catalog(workspace: Workspace, run: str, lock: Lock) -> Registry:
    """The second half of a rename. Needs the run's lock."""
    registry = workspace.registry()
    if (old := registry.cataloged_as.get(run)) is None:
        return registry
    lock.check()
    move_run(workspace.catalog, old, run)

    def moved(now: Registry) -> Registry:
        return replace(now, cataloged_as={k: v for k, v in now.cataloged_as.items() if k != run})

    return workspace.update_registry(moved)


def finish_renames(workspace: Workspace, registry: Registry) -> Registry:
    """Those that were killed, before a new run can find another's rows under its name."""
    for run in list(registry.cataloged_as):
        with workspace.lock(run) as lock:
            registry = move_catalog(workspace, run, lock)
    return registry


def name_now(
    workspace: Workspace, registry: Registry, name: str, fits: Callable[[str], bool]
) -> str:
    """The run that once had this name, if the job `fits` that and not the one that has it now."""
    renamed = registry.once_named(name)
    if not renamed or (name in registry.runs and fits(name)):
        return name
    if (run := next(filter(fits, renamed), None)) is None:
        return name
    workspace.warn_once(f"{name} was renamed, and this job goes on as {run}. Give it that name.")
    return run


def refuse_a_former_name(
    workspace: Workspace, registry: Registry, name: str, root: str, going_on: Collection[str] = ()
) -> None:
    """Of an empty folder in a new place, nothing tells whether its job is the renamed one."""
    for run, names in registry.formerly.items():
        for old in (each for each in names if f"{each}/".startswith(f"{name}/")):
            is_in_doubt = old not in registry.runs and run not in going_on
            if is_in_doubt and workspace.has_saves(run):
                folder = root + old.removeprefix(name)
                raise UsageError(
                    f"{root} is empty, and {old} was renamed to {run}. To go on with that run: "
                    f"{workspace.settings.commands.line('resume', folder, name=run)}\n"
                    f"To start a new run as {name}, give --fresh.",
                    way_on="--fresh",
                )
    places = registry.runs.get(name, ())
    if (renamed := registry.once_named(name)) and places and root not in {p.path for p in places}:
        workspace.warn_once(
            f"{root} is taken for the run that is now called {name}. An earlier run of that name "
            f"was renamed to {some(renamed)}: a job of that one must give the new name."
        )
