"""A pass over the archive alone, which goes on when a machine vanishes with its watcher."""

from dataclasses import replace
from functools import partial

from ckptflow.commands.run import Stages
from ckptflow.commands.steps import DIRECT, Steps
from ckptflow.pipeline.parse import load_run, skip_cataloged
from ckptflow.pipeline.results import PassResult, RunResult
from ckptflow.pipeline.validate import Validate
from ckptflow.runs.opening import run_in_archive
from ckptflow.runs.workspace import Workspace


def monitor(
    workspace: Workspace, *, validate: Validate, steps: Steps = DIRECT, only: str | None = None
) -> PassResult:
    """Validates and catalogs what others have archived, and raises `stalled`. Deletes nothing."""
    stages = Stages(validate, steps.outbox(workspace), steps)
    parsed = stages.begin(steps.call("parse", "the archive", partial(_parse, workspace, only)))
    return stages.conclude(stages.validate(parsed).through(stages.catalog, stages.hand_over))


def _parse(workspace: Workspace, only: str | None) -> PassResult:
    workspace.require_folders()
    registry = workspace.registry()
    names = [name for name in sorted(registry.readable) if only in (None, name)]
    runs = [replace(run_in_archive(workspace, registry, n), in_full_pass=True) for n in names]
    return skip_cataloged(workspace, PassResult(list(map(RunResult, runs)))).through(load_run)
