"""The first stage: find the runs, skip those that are unchanged, check and merge the rest."""

from collections import Counter
from collections.abc import Container, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from ckptflow.archive.layout import Home
from ckptflow.archive.records import MANIFESTS
from ckptflow.archive.registry import Registry
from ckptflow.catalog.last_pass import LastPass, read_last_pass
from ckptflow.errors import (
    AccessDeniedError,
    CkptflowError,
    Errors,
    LockError,
    StoreError,
    collecting,
)
from ckptflow.history.starts import counter_aside
from ckptflow.lifecycle.absence import record_absence
from ckptflow.lifecycle.failures import note_outage
from ckptflow.lifecycle.later_starts import digest_of_other_starts
from ckptflow.lifecycle.values import with_values_of
from ckptflow.log import log
from ckptflow.runs.loading import load, scanned_again
from ckptflow.runs.naming import name_runs
from ckptflow.runs.opening import run_in_archive
from ckptflow.runs.scan_memory import ScanMemory
from ckptflow.runs.search import (
    SearchResult,
    configured_source,
    distinct_folders,
    scan_options,
    search,
    within,
)
from ckptflow.runs.skipping import Glances, unchanged_since, unchanged_since_upload
from ckptflow.runs.state import Run, RunState
from ckptflow.runs.workspace import Workspace
from ckptflow.scan.unknown import possible_saves
from ckptflow.sources.bucket import BucketSource
from ckptflow.sources.uris import is_uri
from ckptflow.workdir import bucket_pruning
from ckptflow.workdir.locking import folder_lock
from ckptflow.workdir.pruning import has_leftovers, put_back

# pass: everything follows. upload: only the archive is written. look: nothing is written.
# exit: as upload, but a run that is as a pass left it is skipped. brief exit: or as an exit did.
Purpose = Literal["pass", "upload", "look", "exit", "brief exit"]
_PATIENCE = 10.0  # seconds


@dataclass(frozen=True, slots=True)
class ParsedRun:
    """It has a state, or it is unchanged, or it could not be read."""

    run: Run
    state: RunState | None = None
    unchanged_since: LastPass | None = None
    errors: Errors = ()


@dataclass(frozen=True, slots=True)
class Parsed:
    runs: Sequence[ParsedRun]
    errors: Errors = ()  # those of no one run
    absent: Sequence[ParsedRun] = ()  # a pass did not find their folders, and has recorded that

    @property
    def states(self) -> list[RunState]:
        return [each.state for each in self.runs if each.state]


def parse(
    workspace: Workspace,
    sources: Sequence[str],
    name: str | None = None,
    purpose: Purpose = "pass",
    *,
    deep: bool = False,
    only: Container[str] | None = None,
    patient: bool = False,
    creates: bool = False,
) -> Parsed:
    """Raises only if no source can be worked on; other errors are kept in the result.

    `only` has the origins of the runs that are wanted. To the `patient`, as to a scheduled pass, a
    source that has not saved yet is no error. Only with `creates` is a missing archive made.
    """
    began, memory = workspace.now(), ScanMemory(workspace.catalog, workspace.settings)
    results = search(
        sources, workspace.settings, name, memory=memory if purpose == "pass" else None
    )
    folders, writes = distinct_folders(results), purpose != "look"
    tables = workspace.settings.sources.values()
    scheduled = {
        table.path for table in tables if purpose == "pass" and (table.every or table.cron)
    }
    try:
        if creates and (folders or any(each.path in scheduled for each in results)):
            workspace.create_folders()
        registry = workspace.registry()
    except StoreError as outage:
        note_outage(workspace, folders if writes else (), outage)
        raise
    if writes and _finish_prunes(workspace, results):
        results = search(sources, workspace.settings, name)
        folders = distinct_folders(results)
    present = {each.scan.origin for each in folders}
    # A folder that was once a run of its own may now be a save, or a part of its parent's saves.
    present |= {
        each.scan.locate(top)
        for each in folders
        for top in {f.path.partition("/")[0] for save in each.scan.saves for f in save.files}
    }
    unseen = {
        place.path: run
        for place, run in registry.by_place().items()
        if place == workspace.place(place.path) and place.path not in present
    }
    errors = [
        error
        for each in results
        if (error := _judge_absences(workspace, each, unseen, patient or each.path in scheduled))
    ]
    names, registry = name_runs(workspace, registry, folders, record=writes)
    unseen = {path: run for path, run in unseen.items() if purpose == "pass" and run not in names}
    absent = _record_absences(workspace, registry, results, unseen)
    if not (folders or absent) and errors:
        raise max(errors, key=lambda error: error.exit_status)
    memory.write()
    cataloged = {}
    if purpose in ("pass", "exit"):
        with suppress(AccessDeniedError):  # saves are stored without a catalog too
            cataloged = workspace.catalog.glance("checkpoints/")
    glances = Glances(workspace)
    runs, starts = [], Counter(map(counter_aside, names))
    for run_name, folder in zip(names, folders, strict=True):
        if only is not None and folder.scan.origin not in only:
            continue
        run = replace(
            Run.of(workspace, run_name, folder),
            scanned_at=began,
            wanted_name=registry.wanted.get(run_name),
            path_below=folder.scan.name.partition("/")[2]
            if _has_other_starts(run_name, starts)
            else "",
            deep=deep,
            in_full_pass=purpose == "pass",
        )
        is_brief = purpose == "brief exit"
        may_skip = is_brief or run.tables.key("checkpoints") in cataloged
        parsed = parse_run(run, writes, may_skip, glances, is_brief=is_brief)
        if parsed.unchanged_since and parsed.unchanged_since.retained and run.path_below:
            with suppress(StoreError):
                digest = digest_of_other_starts(run, registry, glances.ledger)
                parsed = replace(parsed, run=replace(parsed.run, other_starts=digest))
        runs.append(parsed)
    return Parsed(runs, tuple(errors), absent)


def _record_absences(
    workspace: Workspace,
    registry: Registry,
    results: Sequence[SearchResult],
    unseen: dict[str, str],
) -> list[ParsedRun]:
    answered = (each for each in results if not isinstance(each.error, StoreError))
    found = {}
    for path in sorted({p for each in answered for p in within(each.path, unseen, each.source)}):
        run = run_in_archive(workspace, registry, unseen[path])
        run, errors = replace(run, absent=workspace.place(path)), list[CkptflowError]()
        with collecting(errors, run.name):
            note = record_absence(run) if run.last_pass().totals.on_disk else LastPass()
            if any(finding.kind == "source_absent" for finding in note.findings):
                found[run.name] = ParsedRun(run, unchanged_since=note)
        for error in errors:
            log.warning(f"That {path} is absent could not be recorded: {error}")
    return list(found.values())


def _has_other_starts(name: str, starts: Counter[str | None]) -> bool:
    return counter_aside(name) is not None and starts[counter_aside(name)] > 1


def parse_run(
    run: Run,
    writes: bool,
    may_skip: bool,
    glances: Glances | None = None,
    *,
    is_brief: bool = False,
) -> ParsedRun:
    errors: list[CkptflowError] = []
    with collecting(errors, run.name):
        if writes and has_leftovers(run.scan.root):
            run = _with_leftovers_put_back(run)
        glances = glances or Glances(run.workspace)
        note = unchanged_since_upload(run, glances) if is_brief else None
        if may_skip and (note := note or unchanged_since(run, glances)):
            return ParsedRun(run, unchanged_since=note)
        state = load(run, run.open_ledger())
        if run.deep:
            here = state.here
            unread = [row for row in state.history.versions if row.id in here and row.is_unread]
            state = with_values_of(state, unread, record=False)
        return ParsedRun(state.run, state, errors=state.record_errors)
    return ParsedRun(run, errors=tuple(errors))


def _with_leftovers_put_back(run: Run) -> Run:
    """Unless a prune is at work in the folder, which nobody has to wait for."""
    root = Path(run.scan.root)
    with suppress(LockError), folder_lock(root, 0), run.workspace.lock(run.name, _PATIENCE):
        put_back(root)
    return scanned_again(run)


def _finish_prunes(workspace: Workspace, results: Sequence[SearchResult]) -> bool:
    """Those that were killed in a bucket. Whether there were any."""
    errors: list[CkptflowError] = []
    found = False
    for each in results:
        source = each.source
        if not isinstance(source, BucketSource) or isinstance(each.error, StoreError):
            continue
        for leftover in source.leftovers:
            table = configured_source(workspace.settings, source.uri_of(leftover.note))
            if table is None or table.archive:
                run = workspace.registry().run_at(Home(leftover.doomed.run))
                with collecting(errors, each.path), workspace.lock(run, _PATIENCE):
                    bucket_pruning.finish(source, leftover, workspace.archive, workspace.transfer)
                    found = True
    for error in errors:
        log.warning(f"A prune that was cut short could not be finished: {error}")
    return found


def _judge_absences(
    workspace: Workspace, searched: SearchResult, unseen: dict[str, str], is_patient: bool
) -> CkptflowError | None:
    """Folders that the archive knows and the scan did not find keep their rows."""
    if isinstance(searched.error, StoreError):  # nothing is known to be absent
        return searched.error
    for path in within(searched.path, unseen, searched.source):
        run = unseen[path]
        totals = read_last_pass(workspace.catalog, run).totals
        finish = workspace.settings.commands.line("finish", run, gone=True)
        if totals.is_cleared:
            is_patient = True
        elif searched.error and (totals.statuses or workspace.ledger(run).names(MANIFESTS)):
            doubt = "Is the endpoint right" if is_uri(path) else "Is its disk mounted"
            return CkptflowError(
                f"{searched.path} is empty or absent, but the run {run} was there. {doubt}? "
                f"No row was changed. If it is gone for good: {finish}"
            )
        if totals.on_disk:
            log.warning(
                f"{path} is empty or absent, so the rows of {run} stay as they were. "
                f"If it is gone for good: {finish}"
            )
    if is_patient and searched.error and _has_not_saved(workspace, searched):
        log.info(f"{searched.path} holds no save at present.")
        return None
    return searched.error


def _has_not_saved(workspace: Workspace, searched: SearchResult) -> bool:
    """Rather than saved in a way that is not recognised, or out of this user's reach."""
    path, source, options = searched.path, searched.source, scan_options(workspace.settings)
    try:
        if source.stat(path, follow=True).kind != "folder":
            return False
    except FileNotFoundError:
        return not any(possible_saves(source, each, options) for each in source.match(path))
    except OSError:
        return False
    return not possible_saves(source, path, options)
