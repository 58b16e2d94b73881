"""A pass over the archive alone, which goes on when a machine vanishes with its watcher."""

from dataclasses import replace
from functools import partial

from ckptflow.commands.results import PassResult
from ckptflow.commands.run import Pass, Validate
from ckptflow.commands.steps import DIRECT, Steps
from ckptflow.lifecycle.archive import Archived
from ckptflow.lifecycle.parse import Parsed, parse_run
from ckptflow.runs.opening import run_in_archive
from ckptflow.runs.state import RunState
from ckptflow.runs.workspace import Workspace


class _WithoutDisks(Pass):
    def archive(self, state: RunState) -> Archived:
        return Archived(state)


def monitor(
    workspace: Workspace, *, validate: Validate, steps: Steps = DIRECT, only: str | None = None
) -> PassResult:
    """Validates and catalogs what others have archived, and raises `stalled`. Deletes nothing."""
    parsed = steps.call("parse", "the archive", partial(_parse, workspace, only))
    return _WithoutDisks(workspace, validate, steps).carry_out(parsed)


def _parse(workspace: Workspace, only: str | None) -> Parsed:
    workspace.require_folders()
    registry, cataloged = workspace.registry(), workspace.catalog.list("checkpoints/")
    runs = (
        run_in_archive(workspace, registry, name)
        for name in sorted(registry.readable)
        if only in (None, name)
    )
    return Parsed(
        [
            parse_run(
                replace(run, in_full_pass=True), False, run.tables.key("checkpoints") in cataloged
            )
            for run in runs
        ]
    )
