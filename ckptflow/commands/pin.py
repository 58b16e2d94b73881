"""Exempts a save from retention. A pin lives in the archive, so it outlasts the catalog."""

from ckptflow.archive.claims import live_claims
from ckptflow.archive.ledger import Ledger
from ckptflow.archive.records import MANIFESTS, MARKS, PINS, PinRecord
from ckptflow.errors import CkptflowError, UsageError
from ckptflow.log import log
from ckptflow.model.saves import ranks_of
from ckptflow.model.versions import Version
from ckptflow.pipeline.catalog import write_catalog
from ckptflow.rules.selection import Selection
from ckptflow.runs.loading import after_writing, load, scanned_again
from ckptflow.runs.opening import open_run
from ckptflow.runs.workspace import Workspace
from ckptflow.text import some


def set_pin(workspace: Workspace, name: str, selection: Selection, pinned: bool) -> list[Version]:
    """Pin or unpin one save with all its ranks, and return its versions."""
    if selection.is_default:
        raise UsageError("Say which checkpoint, with --step, --checkpoint or --best.")
    run = open_run(workspace, workspace.require_archive(), name)
    with workspace.lock(name) as lock:
        state = load(scanned_again(run))
        history, ledger = state.history, state.ledger
        group = state.select(selection)
        rows = group if selection.step is not None else ranks_of(group)
        if not pinned and selection.version is None:  # the pin may be on an older version
            names = {row.name for row in rows}
            rows = [v for v in history.versions if v.pinned and v.name in names] or rows
        lock.check()
        if pinned:
            _pin(ledger, rows)
        else:
            ledger.remove(PINS, [row.id for row in rows])
        for row in rows:
            if row.pinned != pinned:
                ledger.log(workspace.event("pinned" if pinned else "unpinned", row))
        write_catalog(after_writing(state), lock)
    if pinned and (slimmed := some(row.name for row in rows if row.slimming)):
        log.warning(f"{slimmed} was slimmed already, so training cannot resume from it.")
    return rows


def _pin(ledger: Ledger, rows: list[Version]) -> None:
    """An expiry lists the pins after it has removed a manifest. So if the manifest is still there
    once the pin is written, the version stays, whatever became of either's lease.
    """
    new = [row for row in rows if not row.pinned]
    for row in new:
        ledger.write(PINS, row.id, PinRecord(row.name))
    deleting = {v for claim in live_claims(ledger) for v in claim.record.deleting}
    for row in rows:
        is_needed = row.stored or row.id in deleting
        if is_needed and ledger.store.head(ledger.key(MANIFESTS, row.id)) is None:
            ledger.remove(PINS, [each.id for each in new])
            raise CkptflowError(f"{row.name} was not pinned: another process has just expired it.")
    ledger.remove(MARKS, [row.id for row in rows])
