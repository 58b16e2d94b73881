"""Tells the archive what a run folder holds, and which starts the run has had."""

import getpass
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace

from ckptflow.archive.layout import short_hash
from ckptflow.archive.records import FOLDERS
from ckptflow.archive.registry import Registry
from ckptflow.archive.starts import write_starts
from ckptflow.archive.view import read_report, write_folder_report
from ckptflow.errors import StoreError
from ckptflow.lineage.folders import is_same_directory, left_behind, with_sightings
from ckptflow.lineage.inference import next_number
from ckptflow.log import log
from ckptflow.model.history import FolderReport
from ckptflow.model.starts import Launch, Parent, Start
from ckptflow.model.versions import Group, Place, Version, newest_arrival
from ckptflow.runs.forks import record_if_forked
from ckptflow.runs.state import Run, RunState
from ckptflow.sources.locations import open_source
from ckptflow.workdir.occupancy import enclosing_job

_REPORTS_KEPT = 32  # beyond that, those of folders that were left behind or never used go
_TOGETHER = 60.0  # seconds within which another rank's `resume` is of the same start


def report_folder(state: RunState, held: Iterable[str] | None = None) -> RunState:
    """With the starts that were inferred, which go first. Writes only what has changed.

    `held` are the versions on its disk, if those are no longer the ones that were scanned.
    """
    ledger, was_current = state.ledger, state.ledger_digest == state.ledger.digest
    record_if_forked(state)
    if not (node := state.run.node):  # one host sees too little to infer a start
        write_starts(ledger, state.history.starts)
        state = replace(state, archive=replace(state.archive, starts=state.history.starts))
    if state.disk and (report := state.disk.report) and not (node and node.number):
        state = _report(
            state, report if held is None else report._replace(versions=frozenset(held))
        )
    return replace(state, ledger_digest=ledger.digest) if was_current else state


def _report(state: RunState, report: FolderReport) -> RunState:
    history, ledger = state.history, state.ledger
    versions = history.versions
    if state.run.node:  # the first host speaks for all, of the saves that are whole
        versions = tuple(row for row in versions if row.has_manifest)
        saves = {row.standing.save for row in versions if row.id in report.versions}
        report = report._replace(
            versions=frozenset(v.id for v in versions if v.standing.save in saves)
        )
    report = with_sightings(report, versions)
    others = [each for each in state.archive.folders if each.writer != report.writer]
    behind = left_behind([*others, report], history.starts, versions)
    replaced = [each.writer for each in others if each.place == report.place]
    if report in state.archive.folders and report.writer not in behind and not replaced:
        return state
    # This takes no lock, and another process may have seen newer saves since this one loaded.
    if (current := read_report(ledger, report.writer)) and current not in state.archive.folders:
        report = with_sightings(report._replace(sightings=current.sightings), versions)
    arrivals = [newest_arrival(versions), *(each.arrival for each in report.sightings)]
    report = report._replace(seen=max(arrivals))
    write_folder_report(ledger, report)
    oldest = sorted(others, key=lambda each: -each.seen)[_REPORTS_KEPT:]
    writers = {version.writer for version in versions}
    unused = {each.writer for each in oldest if not (each.versions or each.writer in writers)}
    dropped = {*replaced, *unused, *(each.writer for each in oldest if each.writer in behind)}
    ledger.remove(FOLDERS, dropped)
    folders = [*(each for each in others if each.writer not in dropped), report]
    return replace(
        state,
        archive=replace(state.archive, folders=folders),
        disk=state.disk and replace(state.disk, report=report),
    )


@contextmanager
def if_writable() -> Iterator[None]:
    """Read-only credentials are enough to restore and to resume."""
    try:
        yield
    except StoreError as error:
        log.info(f"The archive was not told of this folder: {error}")


def record_restore(
    state: RunState,
    fetched: Sequence[Version] = (),
    launch: Launch | None = None,
    parent: Group | None = None,
    *,
    top: str = "",
    goes_back: bool = False,
    held: Iterable[str] | None = None,
) -> Start | None:
    """That the state's folder continues the run. A `launch` is a start, which was given `top`."""
    run, start = state.run, None
    if state.disk and state.disk.report:
        bind_folder(run, run.scan.root)
        held = {*state.here, *(row.id for row in fetched)} if held is None else held
        writer, state = state.disk.report.writer, report_folder(state, held)
        if launch:
            place = run.workspace.place(top)
            start = record_start(state, launch, parent or [], place, writer, goes_back=goes_back)
    for row in fetched:
        state.ledger.log(run.workspace.event("restored", row))
    return start


def bind_folder(run: Run, root: str) -> None:
    here, folder_id = run.workspace.place(root), open_source(root).folder_id(root)

    def bound(registry: Registry) -> Registry:
        if registry.by_place().get(here) != run.name:
            registry = registry.with_places({here: run.name}, as_home=False)
        if folder_id is None or is_same_directory(
            registry.directory_at(here, run.name), folder_id, True
        ):
            return registry
        return registry.with_directories([(run.name, here, folder_id)])

    if bound(registry := run.workspace.registry()) is not registry:
        run.workspace.update_registry(bound)


def record_start(
    state: RunState,
    launch: Launch,
    parent: Group,
    place: Place,
    writer: str = "",
    *,
    goes_back: bool = False,
    seen: int = 0,
) -> Start:
    """After all that the archive knows of, whatever the clocks say. The folder has reported."""
    history, of = state.history, Parent.of(parent[0]) if parent else None
    last = history.starts[-1] if history.starts else None
    record_if_forked(state, is_launched=launch.by == "exec")
    if last and seen <= last.seen and _is_one_with(last, launch, writer, of, history.versions):
        return last
    if running := _running(history.starts, writer, place) if launch.by == "resume" else None:
        # Its saves stay its own, unless its own script takes it back to a rollback's target.
        is_sent_back = history.choice.why == "rollback" and running.lease == enclosing_job()
        if not is_sent_back:
            return running
    arrivals = [row.arrival for row in history.versions]
    arrivals += [each.seen for each in state.archive.folders] + [
        each.seen for each in history.starts
    ]
    seen = max([seen, *arrivals, *(start.order[0] for start in history.starts)])
    # Ranks that all find no folder hold no lock, and must still write one record.
    once = "" if launch.by == "resume" else launch.started_at
    start = Start(
        id=short_hash(writer, last and last.id, of, once),
        by=launch.by,
        seen=seen,
        order=(seen, next_number(history.starts)),
        place=place,
        writer=writer,
        parent=of,
        started_at=launch.started_at,
        ready_at=state.run.workspace.now(),
        user=user_name(),
        command=launch.command,
        lease=launch.lease,
        goes_back=goes_back,
        within=running.id if running else None,
    )
    write_starts(state.ledger, [*history.starts, start])
    return start


def _running(starts: Iterable[Start], writer: str, place: Place) -> Start | None:
    """The start under `exec` that saves into this folder now, or that this process is part of."""
    live = (start for start in starts if start.lease and not start.end)
    own = (s for s in live if s.writer == writer or s.place == place or s.lease == enclosing_job())
    return next(own, None)


def _is_one_with(
    last: Start, launch: Launch, writer: str, parent: Parent | None, rows: Iterable[Version]
) -> bool:
    is_alike = (last.writer, last.parent, last.end) == (writer, parent, None)
    if not is_alike or any(row.start == last.id for row in rows):
        return False
    if launch.by == "resume":
        return last.is_launch and launch.started_at < (last.ready_at or 0) + _TOGETHER
    return launch.by == last.by != "exec"  # a command that is repeated changes nothing


def user_name() -> str | None:
    with suppress(OSError, KeyError):  # a container's user may have no name
        return getpass.getuser()
    return None
