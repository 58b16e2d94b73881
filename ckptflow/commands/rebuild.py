"""Recreates the list of runs and the catalog from the archive. Readable rows are kept."""

from contextlib import suppress
from dataclasses import replace
from functools import partial

from ckptflow.errors import DamagedObjectError
from ckptflow.pipeline.catalog import catalog_run, write_catalog
from ckptflow.pipeline.results import PassResult, RunResult
from ckptflow.pipeline.validate import Validate
from ckptflow.runs.loading import load, scanned_again, without_folder
from ckptflow.runs.opening import open_run
from ckptflow.runs.recovery import completed
from ckptflow.runs.renames import finish_renames
from ckptflow.runs.workspace import Workspace


def rebuild(workspace: Workspace, *, validate: Validate) -> PassResult:
    with suppress(DamagedObjectError):
        workspace.require_archive()
    workspace.create_folders()  # the catalog's
    registry = workspace.update_registry(partial(completed, store=workspace.archive), salvage=True)
    registry = finish_renames(workspace, registry)
    runs = [RunResult(open_run(workspace, registry, name)) for name in sorted(registry.readable)]
    return validate(PassResult(runs).through(_reload)).through(catalog_run)


def _reload(result: RunResult) -> RunResult:
    run = result.run
    with run.workspace.lock(run.name) as lock:
        state = load(scanned_again(run))
        if run.folder is None and run.tables.store.get(run.tables.key("checkpoints")) is None:
            state = without_folder(state)
        state = replace(
            state, catalog_damage=None, last_pass=replace(state.last_pass, validated={}, tensors=())
        )
        return RunResult(run, write_catalog(state, lock), errors=state.record_errors)
