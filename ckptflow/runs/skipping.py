"""How a pass knows that a run is as the last pass left it."""

from ckptflow.archive.layout import short_hash
from ckptflow.archive.ledger import Ledger
from ckptflow.archive.records import INTENTS
from ckptflow.archive.snapshots import is_archived
from ckptflow.catalog.last_pass import LastPass, Totals, stored_digest
from ckptflow.model.history import History
from ckptflow.runs.fingerprints import rules_digest, scan_digest
from ckptflow.runs.room import room_for_saves
from ckptflow.runs.state import Run, RunState
from ckptflow.runs.verdicts import unvalidated_series, validated_digests


def unchanged_since(run: Run, ledger: Ledger) -> LastPass | None:
    """The last pass, if disk, archive and settings are as then and no stall is due."""
    last = run.last_pass()
    overdue = last.due_at is not None and run.scanned_at >= last.due_at
    then, now = (last.inputs, _inputs) if run.folder else (last.judged, archive_inputs)
    return last if then and not overdue and then == now(run, ledger) else None


def note_of_pass(state: RunState, *, finished: bool, retained: str | None) -> LastPass:
    history = state.history
    is_settled = finished and state.run.in_full_pass and not _has_work_left(state)
    is_judged = state.run.in_full_pass and not unvalidated_series(state)
    is_judged = is_judged and not (state.disk and state.disk.only)
    return LastPass(
        inputs=_inputs(state.run, state.ledger) if is_settled else None,
        due_at=state.stalls_at,
        retained=retained,
        validated=validated_digests(state),
        totals=Totals.of(history),
        findings=history.unacknowledged,
        pointers=history.pointers,
        linked=history.linked,
        first_seen=history.first_seen,
        scanned_at=state.run.scanned_at,
        revision=state.last_pass.revision + 1,
        stored=stored_digest(history),
        judged=archive_inputs(state.run, state.ledger) if is_judged else None,
        reflects=archive_inputs(state.run, state.ledger),
        seen_at=state.run.scanned_at if state.disk else state.last_pass.last_seen,
    )


def archive_inputs(run: Run, ledger: Ledger) -> str:
    return short_hash(ledger.digest, run.workspace.archive.uri())


def _inputs(run: Run, ledger: Ledger) -> str | None:
    if run.folder is None or run.scan.only:
        return None
    return short_hash(
        scan_digest(run.scan),
        run.folder.run_files,
        run.scan.unrecognised,
        ledger.digest,
        rules_digest(run.settings),
        run.folder.scheduled,
        *(["in place"] if run.in_place else []),
        room_for_saves(run.scan),
        run.workspace.place(run.scan.root).host,
        run.workspace.archive.uri(),
    )


def _has_work_left(state: RunState) -> bool:
    versions = state.history.versions
    is_unsent = any(v.status == "complete" and not v.restorable and v.on_disk for v in versions)
    is_unsent = is_unsent or not (state.snapshot and is_archived(state.ledger, state.snapshot))
    return bool(
        state.ledger.names(INTENTS)
        or any(v.status == "writing" for v in versions)
        or (is_unsent and not state.run.in_place)
        or unvalidated_series(state)
        or _ranks_differ(state.history)
    )


def _ranks_differ(history: History) -> bool:
    """A lag becomes a finding by time alone, so such a run is not skipped."""
    newest = {v.save.series: v for v in history.versions if v.save.rank is not None and v.on_disk}
    return len({(v.save.family, v.save.step) for v in newest.values()}) > len(
        {v.save.family for v in newest.values()}
    )
