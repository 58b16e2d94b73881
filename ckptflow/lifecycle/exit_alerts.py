"""Tells the webhook what `archive` found, since no pass may follow on a machine that is going."""

from collections.abc import Sequence

from ckptflow.catalog.last_pass import LastPass
from ckptflow.errors import CkptflowError, collecting
from ckptflow.lifecycle.alerts import Announced, post_alerts
from ckptflow.lifecycle.catalog import write_catalog
from ckptflow.lifecycle.results import PassResult, RunResult
from ckptflow.lifecycle.validate import validate
from ckptflow.log import log
from ckptflow.runs.loading import load, refreshed
from ckptflow.runs.state import Run
from ckptflow.runs.workspace import Workspace

_PATIENCE = 10.0  # seconds


def alert_at_exit(workspace: Workspace, runs: Sequence[Run]) -> None:
    """Only a run with something new to tell is cataloged. A failure does not fail the job."""
    errors: list[CkptflowError] = []
    cataloged: dict[str, LastPass] = {}
    for run in runs if workspace.settings.webhook else ():
        with collecting(errors, run.name):
            [state] = validate(PassResult([RunResult(run, load(run))])).states
            urgent = [each for each in state.history.unacknowledged if each.severity != "info"]
            if urgent and Announced.read(workspace.catalog, "posted", run.name).lacks(urgent):
                with workspace.lock(run.name, _PATIENCE) as lock:
                    cataloged[run.name] = write_catalog(refreshed(state), lock).last_pass
    with collecting(errors, "alerts"):
        post_alerts(workspace, cataloged)
    for error in errors:
        log.warning(f"The alerts are left for the next pass: {error}")
