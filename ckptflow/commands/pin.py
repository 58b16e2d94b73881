"""Exempts a save from retention. A pin lives in the archive, so it outlasts the catalog."""

from ckptflow.archive.records import PINS, PinRecord
from ckptflow.errors import UsageError
from ckptflow.history.selection import Selection, companions, select
from ckptflow.lifecycle.catalog import write_catalog
from ckptflow.model.versions import Version
from ckptflow.runs.loading import after_writing, load, scanned_again
from ckptflow.runs.opening import open_run
from ckptflow.runs.workspace import Workspace


def set_pin(workspace: Workspace, name: str, selection: Selection, pinned: bool) -> list[Version]:
    """Pin or unpin one save with all its ranks, and return its versions."""
    if selection.is_default:
        raise UsageError("Say which checkpoint, with --step, --checkpoint or --best.")
    run = open_run(workspace, workspace.require_archive(), name)
    with workspace.lock(name) as lock:
        state = load(scanned_again(run))
        history, ledger = state.history, state.ledger
        group = select(name, history, state.archive, selection)
        rows = [*group, *(companions(history, group) if selection.step is not None else ())]
        if not pinned and selection.version is None:  # the pin may be on an older version
            names = {row.name for row in rows}
            rows = [v for v in history.versions if v.pinned and v.name in names] or rows
        for row in rows:
            if row.pinned == pinned:
                continue
            if pinned:
                ledger.write(PINS, row.id, PinRecord(row.name))
            else:
                ledger.remove(PINS, [row.id])
            ledger.log(workspace.event("pinned" if pinned else "unpinned", row))
        write_catalog(after_writing(state), lock)
    return rows
