"""Records that a pass did not find a run's folder."""

from ckptflow.catalog.last_pass import LastPass
from ckptflow.lifecycle.catalog import write_catalog
from ckptflow.runs.loading import load, refreshed
from ckptflow.runs.state import Run

_PATIENCE = 10.0  # seconds


def record_absence(run: Run) -> LastPass:
    """Writes only what is new, so that the passes which follow stay idle."""
    assert run.absent
    note = run.last_pass()
    if any(f.kind == "source_absent" and f.name == run.absent.path for f in note.findings):
        return note
    state = load(run)
    if not any(finding.kind == "source_absent" for finding in state.history.unacknowledged):
        return note
    with run.workspace.lock(run.name, _PATIENCE) as lock:
        return write_catalog(refreshed(state), lock).last_pass
