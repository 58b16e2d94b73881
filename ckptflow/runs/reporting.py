"""Tells the archive what a run folder holds, so that commands on other hosts know it too."""

from collections.abc import Iterable
from dataclasses import replace

from ckptflow.archive.records import FOLDERS
from ckptflow.archive.view import read_report, write_folder_report
from ckptflow.history.folders import left_behind, newest_arrival, own_report, with_sightings
from ckptflow.model.history import DiskView, FolderReport
from ckptflow.model.versions import Group, Version
from ckptflow.runs.state import RunState
from ckptflow.sources.locations import open_source

_REPORTS_KEPT = 32  # beyond that, those of folders that were left behind or never used go


def report_folder(state: RunState) -> RunState:
    """Writes only if something has changed."""
    if state.disk is None or state.disk.report is None:
        return state
    return _report(state, state.disk.report)


def report_prepared(state: RunState, root: str, chosen: Group, fetched: Iterable[Version]) -> None:
    """From now on this directory continues the run, from the `chosen` save."""
    place, reports = state.run.workspace.place(root), state.archive.folders
    folder_id = open_source(root).folder_id(root)
    disk = state.disk or DiskView(place=place, saves=(), folder_id=folder_id)
    report = disk.report or own_report(disk, state.history.versions, reports)
    if state.disk is None:  # a copy made for a look should not hold back expiry
        known = (each for each in reports if each.writer == report.writer and report.folder_id)
        report = report._replace(versions=next((each.versions for each in known), frozenset()))
    else:
        report = report._replace(versions=report.versions | {row.id for row in fetched})
    if chosen and chosen[0].writer != report.writer:
        seen = [newest_arrival(state.history.versions), *(each.seen for each in reports)]
        report = report._replace(took_over=max(seen))
    # What follows a rollback to an earlier job's save is still the newest.
    job = max([report.job, *(row.job for row in chosen)])
    _report(state, report._replace(folder_id=folder_id, job=job))


def _report(state: RunState, report: FolderReport) -> RunState:
    versions, ledger = state.history.versions, state.ledger
    report = with_sightings(report, versions)
    others = [each for each in state.archive.folders if each.writer != report.writer]
    behind = left_behind([*others, report], versions)
    replaced = [each.writer for each in others if each.place == report.place]
    if report in state.archive.folders and report.writer not in behind and not replaced:
        return state
    # This takes no lock, and another process may have seen newer saves since this one loaded.
    if (current := read_report(ledger, report.writer)) and current not in state.archive.folders:
        report = with_sightings(report._replace(sightings=current.sightings), versions)
    arrivals = [newest_arrival(versions), *(each.arrival for each in report.sightings)]
    report = report._replace(seen=max(arrivals))
    digest = ledger.digest
    write_folder_report(ledger, report)
    oldest = sorted(others, key=lambda each: -each.seen)[_REPORTS_KEPT:]
    writers = {version.writer for version in versions}
    unused = {each.writer for each in oldest if not (each.versions or each.writer in writers)}
    dropped = {*replaced, *unused, *(each.writer for each in oldest if each.writer in behind)}
    ledger.remove(FOLDERS, dropped)
    folders = [*(each for each in others if each.writer not in dropped), report]
    was_current = state.ledger_digest == digest
    return replace(
        state,
        archive=replace(state.archive, folders=folders),
        disk=state.disk and replace(state.disk, report=report),
        ledger_digest=ledger.digest if was_current else state.ledger_digest,
    )
