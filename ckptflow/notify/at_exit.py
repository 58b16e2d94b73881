"""Tells the webhook what `archive` found, since no pass may follow on a machine that is going."""

from collections.abc import Sequence

from ckptflow.catalog.told_notes import read_note
from ckptflow.errors import collecting
from ckptflow.log import log
from ckptflow.notify.findings import finding_id
from ckptflow.notify.outbox import Known, Outbox
from ckptflow.pipeline.catalog import write_catalog
from ckptflow.pipeline.results import PassResult, RunResult
from ckptflow.pipeline.validate import validate
from ckptflow.runs.loading import load, refreshed
from ckptflow.runs.workspace import Workspace

_PATIENCE = 10.0  # seconds


def announce_at_exit(workspace: Workspace, runs: Sequence[Known]) -> None:
    """Only a run with something new to tell is cataloged. A failure does not fail the job."""
    outbox, cataloged = Outbox(workspace), []
    for run in (each.run for each in runs if workspace.settings.webhook and _may_owe(each)):
        with collecting(outbox.errors, run.name):
            [state] = validate(PassResult([RunResult(run, load(run))])).states
            urgent = {finding_id(f) for f in state.history.unacknowledged if f.severity != "info"}
            told = read_note(workspace.catalog, "posted", run.name) if urgent else None
            if urgent.difference(told.findings if told else ()):
                with workspace.lock(run.name, _PATIENCE) as lock:
                    cataloged.append(write_catalog(refreshed(state), lock))
    outbox.announce(cataloged)
    for error in outbox.errors:
        log.warning(f"The alerts are left for the next pass: {error}")


def _may_owe(known: Known) -> bool:
    """A run that was skipped can only owe what the webhook did not take."""
    has_warnings = known.last_pass and known.last_pass.outcome.warnings
    return bool(known.history or has_warnings or known.run.last_pass().findings)
