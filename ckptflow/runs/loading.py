"""Reads a run's state from catalog, archive and disk, and brings it up to date."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace

from ckptflow.archive.acks import with_acks
from ckptflow.archive.claims import reserved_ids
from ckptflow.archive.ledger import Ledger
from ckptflow.archive.records import FOLDERS
from ckptflow.archive.snapshots import take_snapshot
from ckptflow.archive.starts import STARTS
from ckptflow.archive.view import read_archive
from ckptflow.catalog.failures import FailureNotes
from ckptflow.catalog.old_formats import with_old_starts
from ckptflow.errors import CkptflowError, SourceChangedError
from ckptflow.formats.common.start_names import counter_aside
from ckptflow.lineage.folders import own_report
from ckptflow.lineage.subfolders import Candidate, goes_on
from ckptflow.model.findings import about_run
from ckptflow.model.history import ArchiveView, History
from ckptflow.model.versions import Place, Version
from ckptflow.rules.best import metric_findings
from ckptflow.rules.findings import (
    archive_findings,
    disk_findings,
    findings_on_starts,
    history_findings,
    judged_again,
    reconcile,
)
from ckptflow.rules.finishing import next_deadline
from ckptflow.rules.merge import merge
from ckptflow.rules.missed import missed_saves
from ckptflow.rules.unsafe import absence_findings, failure_findings
from ckptflow.runs.aside import named_before, saves_set_aside
from ckptflow.runs.disk_space import room_findings
from ckptflow.runs.forks import unrecorded_origin, with_todays_names
from ckptflow.runs.identify import read_rollback, view_disk
from ckptflow.runs.moved import with_what_moved
from ckptflow.runs.search import rescan
from ckptflow.runs.share_view import view_shares
from ckptflow.runs.state import Run, RunState, Verdict
from ckptflow.runs.verdicts import with_verdicts


def load(
    run: Run, ledger: Ledger | None = None, verdicts: Mapping[str, Verdict] | None = None
) -> RunState:
    last_pass = run.last_pass()
    if run.in_full_pass and last_pass.scanned_at > run.scanned_at:
        run = scanned_again(run)  # another pass has cataloged a newer view of the disk
    known, damage = run.tables.read()
    known = replace(
        known, pointers=last_pass.pointers, linked=last_pass.linked, first_seen=last_pass.first_seen
    )
    ledger = ledger or run.open_ledger()
    known = replace(known, starts=tuple(s for s in last_pass.starts if ledger.has(STARTS, s.id)))
    known, archive = with_old_starts(known, _read_whole(ledger, known), ledger)
    disk = snapshot = origin = None
    if run.folder:
        host = run.workspace.place(run.scan.root).host
        rows = [*known.versions, *archive.uncataloged]
        origin = None if archive.origin else unrecorded_origin(run, rows)
        with suppress(SourceChangedError):
            snapshot = take_snapshot(run.scan, Place(host, run.scan.origin))
        aside = saves_set_aside(run.scan, rows, run.settings) if run.scan.aside else {}
        if run.node:
            disk = view_shares(run.scan, host, run.node, rows, ledger, aside)
        else:
            disk = view_disk(
                replace(run.scan, digests=run.workspace.fetched),
                host,
                run.scanned_at,
                rows,
                ledger,
                reports=archive.folders,
                reserved=reserved_ids(ledger, Place(host, run.scan.root), run.scan.checkpoints),
                deep=run.deep,
                in_place=run.in_place,
                aside=aside,
                starts=archive.starts,
                quiet=run.settings.timers.quiet,
            )
            disk = replace(disk, report=own_report(disk, rows, archive))
        disk = replace(disk, named_before=named_before(run.scan, aside) & disk.aside)
    state = RunState(
        run=run,
        history=known,
        last_pass=last_pass,
        catalog_damage=damage and damage.with_remedy(run.settings.commands.hint("rebuild")),
        ledger=ledger,
        ledger_digest=ledger.digest,
        archive=archive,
        disk=disk,
        snapshot=snapshot,
        verdicts={},
        failure=FailureNotes(run.workspace.catalog).read(run.name),
        unrecorded_origin=origin,
    )
    return with_verdicts(merged_again(state), verdicts or {})


def _read_whole(ledger: Ledger, known: History) -> ArchiveView:
    """A listing takes time, so it may show a manifest without the records that came before it."""
    archive = read_archive(ledger, known)
    rows = (row for row in archive.uncataloged if row.start)
    starts, writers = {*ledger.names(STARTS)}, {*ledger.names(FOLDERS)}
    if all(row.start in starts and row.writer in writers for row in rows):
        return archive
    ledger.list_again()
    return read_archive(ledger, known) if ledger.overtaken else archive


def scanned_again(run: Run) -> Run:
    if run.folder is None:
        return run
    now, scan = run.workspace.now(), rescan(run.folder)
    if scan is None:
        raise SourceChangedError(f"{run.scan.origin} became empty or absent during the pass.")
    return replace(run, folder=replace(run.folder, scan=scan), scanned_at=now)


def refreshed(state: RunState, *, scan_again: bool = False) -> RunState:
    """Call it on taking the run's lock. It loads anew only if something has changed."""
    run, ledger = state.run, state.run.open_ledger()
    others_wrote = ledger.digest != state.ledger_digest or run.last_pass() != state.last_pass
    if state.ledger.is_in_use and not ledger.is_in_use:
        run.workspace.refuse_if_forgotten(run.name)
    if others_wrote or scan_again:
        run = scanned_again(run)
    if others_wrote or (scan_again and not _is_same_disk(run, state)):
        return load(run, ledger, state.verdicts)
    return state


def _is_same_disk(run: Run, state: RunState) -> bool:
    if state.disk is None:
        return True
    return run.scan == state.run.scan and read_rollback(run.scan) == state.disk.rollback


def after_writing(state: RunState) -> RunState:
    """With what this command has just written to the archive."""
    archive = read_archive(state.ledger, state.history)
    return merged_again(replace(state, archive=archive, ledger_digest=state.ledger.digest))


def without_saves(state: RunState, pruned: Collection[Version]) -> RunState:
    """After a prune, which knows what it deleted and so needs no scan."""
    run, disk, ids = state.run, state.disk, {row.id for row in pruned}
    names = {row.name for row in pruned if row.id not in state.aside}
    assert run.folder and disk and disk.report
    report = disk.report
    scan = replace(
        run.scan, checkpoints=tuple(s for s in run.scan.checkpoints if s.name not in names)
    )
    gone = [each for each in scan.whole_aside() if each.version in ids]
    scan = replace(scan, aside=tuple(each for each in scan.aside if each not in gone))
    disk = replace(disk, checkpoints=[each for each in disk.checkpoints if each[0] not in ids])
    disk = replace(
        disk, aside=disk.aside - ids, report=report._replace(versions=report.versions - ids)
    )
    run = replace(run, folder=replace(run.folder, scan=scan))
    return after_writing(replace(state, run=run, disk=disk))


def without_folder(state: RunState) -> RunState:
    """For a run whose folder is gone. What other folders have reported still counts."""
    rows = tuple(row.off_every_disk() for row in state.history.versions)
    history = replace(state.history, versions=rows, pointers=(), linked=())
    settings, now = state.run.settings, state.run.workspace.now()
    history = reconcile(history, [], lambda finding: finding.origin == "disk", settings, now)
    return merged_again(
        replace(state, run=replace(state.run, folder=None), history=history, disk=None)
    )


def merged_again(state: RunState) -> RunState:
    run, known, disk = state.run, state.history, state.disk
    now, settings = run.scanned_at, run.settings
    values = {**state.archive.values, **run.workspace.values_read.get(run.name, {})}
    archive = with_todays_names(run.workspace, state.archive, state.unrecorded_origin)
    archive = replace(archive, values=values)
    history = merge(known, archive, disk, now, settings.settle, by_values=settings.reads_values)
    history = replace(with_what_moved(history, state.ledger), unlogged=state.unlogged)
    raised = list(archive_findings(history, state.archive))
    if disk:
        raised += disk_findings(history, disk, now, settings.settle)
        raised += history_findings(known, history, disk)
        raised += [*room_findings(history, run.scan), *metric_findings(history, settings, now)]
    if not run.in_full_pass:  # another command may have been given another config
        raised += [finding for finding in known.open_findings if finding.kind == "metric_missing"]
    raised += missed_saves(history.versions)
    raised += [*failure_findings(history, state.failure), *absence_findings(history, run.absent)]
    raised += findings_on_starts(history)
    if run.wanted_name:
        message = f"another folder is the run {run.wanted_name}, so this one is {run.name}"
        raised.append(about_run(None, "name_taken", message, "history"))
    # Any command that sees the folder can tell that a stall has ended.
    may_stall = run.in_full_pass or (disk and any(f.kind == "stalled" for f in known.open_findings))
    deadline = None
    if may_stall and not (disk and disk.only is not None):
        scheduled = run.folder is None or run.folder.scheduled
        deadline = next_deadline(history, settings.thresholds, scheduled, sees_disk=bool(disk))
    if deadline and now >= deadline.at and _has_gone_on_elsewhere(run, history):
        deadline = None
    stall = deadline.finding() if deadline and now >= deadline.at else None
    raised += [stall] if stall and run.in_full_pass else []
    rejudged = judged_again(history, disk, stall, now)
    history = reconcile(history, raised, rejudged, settings, run.workspace.now())
    return replace(
        state,
        history=with_acks(history, state.ledger),
        stalls_at=deadline.at if deadline and not stall else None,
    )


def _has_gone_on_elsewhere(run: Run, history: History) -> bool:
    """After a restart into the next `version_N`, it is that one which has to save."""
    if (shape := counter_aside(run.name)) is None:
        return False
    own = Candidate(run.name, history.versions)
    names = (name for name in run.workspace.registry().runs if counter_aside(name) == shape)
    for name in sorted(set(names) - {run.name}, reverse=True):
        with suppress(CkptflowError):
            if goes_on(own, Candidate(name, load(Run.of(run.workspace, name)).history.versions)):
                return True
    return False


def undo_command(run: Run) -> str:
    return run.settings.commands.line("rollback", run.name, undo=True)
