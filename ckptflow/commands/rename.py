"""Gives a run another name. Its keys in the archive stay, so no data is copied.

One write of the list of runs decides it. Before that the run's own record gets the name, for
`rebuild`; after it the catalog follows, which the next pass does if this process is killed.
"""

from dataclasses import replace

from ckptflow.archive.parts import Parts
from ckptflow.archive.registry import Registry
from ckptflow.errors import UsageError
from ckptflow.pipeline.catalog import catalog_if_possible, write_catalog
from ckptflow.rules.findings import reconcile
from ckptflow.runs.loading import load
from ckptflow.runs.opening import run_in_archive
from ckptflow.runs.renames import finish_renames, move_catalog
from ckptflow.runs.workspace import Workspace


def rename_run(workspace: Workspace, old: str, new: str) -> bool:
    """False if the run had been renamed before."""
    if not (new.strip("/ ") and new.isprintable()) or "" in new.strip("/").split("/"):
        raise UsageError(f"{new!r} is not a usable name for a run.")
    registry, new = finish_renames(workspace, workspace.require_archive()), new.strip("/")
    old = old if old in registry.runs else old.rstrip("/")
    if old not in registry.runs and old in registry.formerly.get(new, ()):
        return False
    _require_free(workspace, registry, old, new)
    run = run_in_archive(workspace, registry, old)
    if (ledger := workspace.ledger(new)).is_in_use or Parts.of(ledger).slots():
        raise UsageError(
            f"{workspace.archive.uri()} holds a run {new!r} that its list of runs lacks. "
            f"This lists it again: {workspace.settings.commands.line('rebuild')}"
        )
    with workspace.lock(old) as lock:
        load(run).require_sound()

        def renamed(now: Registry) -> Registry:
            _require_free(workspace, now, old, new)
            lock.check()
            return now.renamed(old, new)

        workspace.update_registry(renamed)
        after = replace(workspace)  # which has looked up no name, so `new` has meant nothing else
        run = run_in_archive(after, move_catalog(after, new, lock), new)
        run.open_ledger().log(after.event("renamed"))
        state = load(run)
        history = reconcile(
            state.history, [], lambda each: each.kind == "name_taken", run.settings, after.now()
        )
        write_catalog(replace(state, history=history), lock)
    for fork in {fork for row in history.versions for fork in row.forks}:  # their starts name it
        if fork in (registry := after.registry()).readable:
            catalog_if_possible(run_in_archive(after, registry, fork))
    return True


def _require_free(workspace: Workspace, registry: Registry, old: str, new: str) -> None:
    registry.require(old, workspace.archive.uri())
    if new in registry.runs or new in registry.cataloged_as.values():
        raise UsageError(f"{workspace.archive.uri()} already has a run {new!r}.")
