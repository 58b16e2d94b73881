"""The first stages: find the runs, skip those that are unchanged, and load the rest."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from ckptflow.archive.layout import Home
from ckptflow.archive.records import MANIFESTS
from ckptflow.archive.registry import Registry
from ckptflow.catalog.last_pass import LastPass, read_last_pass
from ckptflow.errors import AccessDeniedError, CkptflowError, LockError, StoreError, collecting
from ckptflow.log import log
from ckptflow.pipeline.catalog import record_absence
from ckptflow.pipeline.failures import note_outage
from ckptflow.pipeline.results import PassResult, RunResult
from ckptflow.runs.joining import are_of_one_job
from ckptflow.runs.loading import load, scanned_again
from ckptflow.runs.naming import name_runs
from ckptflow.runs.opening import run_in_archive
from ckptflow.runs.scan_cache import ScanCache
from ckptflow.runs.search import (
    SearchResult,
    configured_source,
    distinct_folders,
    scan_options,
    search,
    within,
)
from ckptflow.runs.skipping import (
    Listings,
    folder_unchanged_since,
    unchanged_since,
    unchanged_since_upload,
)
from ckptflow.runs.state import Run
from ckptflow.runs.workspace import Workspace
from ckptflow.scan.unknown import possible_saves
from ckptflow.sources.bucket import BucketSource
from ckptflow.sources.uris import is_uri
from ckptflow.workdir import bucket_pruning
from ckptflow.workdir.locking import folder_lock
from ckptflow.workdir.pruning import has_leftovers, put_back

_PATIENCE = 10.0  # seconds


class Scan:
    """One look at the sources, and the runs that it finds there. They are not loaded yet.

    It raises only if no source can be worked on. To the `patient`, a source that has not saved yet
    is no error.
    """

    def __init__(
        self,
        workspace: Workspace,
        sources: Sequence[str],
        name: str | None = None,
        *,
        patient: bool = False,
        cached: ScanCache | None = None,
    ) -> None:
        self._workspace, self._began = workspace, workspace.now()
        self._search = partial(search, sources, workspace.settings, name, of_a_job=patient)
        self._results = self._search(cached=cached)
        self._may_be_empty = {each.path for each in self._results if patient}

    def to_look_at(self) -> PassResult:
        """It writes nothing."""
        return _workable(self._runs(self._workspace.registry(), record=False)[0])

    def to_work_on(self, *, creates: bool = False) -> PassResult:
        """Only with `creates` is a missing archive made."""
        registry = self._open_archive(creates and any(each.folders for each in self._results))
        return _workable(self._runs(registry, record=True)[0])

    def for_a_pass(self, creates: bool = False) -> PassResult:
        """Also those whose folders are absent, once that is on record."""
        workspace, tables = self._workspace, self._workspace.settings.sources.values()
        scheduled = {table.path for table in tables if table.every or table.cron}
        self._may_be_empty |= scheduled
        creates = creates and any(each.folders or each.path in scheduled for each in self._results)
        found, unseen = self._runs(registry := self._open_archive(creates), record=True)
        runs = [RunResult(replace(each.run, in_full_pass=True)) for each in found.runs]
        answered = (each for each in self._results if not isinstance(each.error, StoreError))
        absent = {}
        for path in sorted({p for r in answered for p in within(r.path, unseen, r.source)}):
            run = run_in_archive(workspace, registry, unseen[path])
            noted = RunResult(replace(run, absent=workspace.place(path))).through(record_absence)
            if any(finding.kind == "source_absent" for finding in noted.findings):
                absent[run.name] = noted
            for error in noted.errors:
                log.warning(f"That {path} is absent could not be recorded: {error}")
        return _workable(replace(found, runs=[*runs, *absent.values()]))

    def _open_archive(self, creates: bool) -> Registry:
        try:
            if creates:
                self._workspace.create_folders()
            registry = self._workspace.registry()
        except StoreError as outage:
            note_outage(self._workspace, distinct_folders(self._results), outage)
            raise
        if _finish_prunes(self._workspace, self._results):
            self._results = self._search()
        return registry

    def _runs(self, registry: Registry, *, record: bool) -> tuple[PassResult, dict[str, str]]:
        """And by their folders, the other runs that the archive knows on this host."""
        workspace, folders = self._workspace, distinct_folders(self._results)
        present = {each.scan.origin for each in folders}
        # A folder that was once a run of its own may now be a save, or a part of its parent's.
        present |= {
            each.scan.locate(top)
            for each in folders
            for top in {
                f.path.partition("/")[0] for save in each.scan.checkpoints for f in save.files
            }
        }
        unseen = {
            place.path: run
            for place, run in registry.by_place().items()
            if place == workspace.place(place.path) and place.path not in present
        }
        names, registry = name_runs(workspace, registry, folders, record=record)
        # The folder of an earlier start is not missed, nor is the one above them.
        seen_in = {name: each.scan.origin for name, each in zip(names, folders, strict=True)}
        unseen = {p: r for p, r in unseen.items() if not are_of_one_job(p, seen_in.get(r, p))}
        errors = [
            _judge_absences(workspace, each, unseen, each.path in self._may_be_empty)
            for each in self._results
        ]
        runs = [
            replace(run, scanned_at=self._began, wanted_name=registry.wanted.get(run.name))
            for run in map(partial(Run.of, workspace), names, folders)
        ]
        found = PassResult(list(map(RunResult, runs)), tuple(filter(None, errors)))
        return found, {path: run for path, run in unseen.items() if run not in names}


def _workable(found: PassResult) -> PassResult:
    if found.own_errors and not found.runs:
        raise max(found.own_errors, key=lambda error: error.exit_status)
    return found


def parse(workspace: Workspace, sources: Sequence[str], name: str | None = None) -> PassResult:
    """Every run, loaded for a command that writes."""
    return Scan(workspace, sources, name).to_work_on().through(put_back_leftovers, load_run)


def load_runs(found: PassResult) -> PassResult:
    return found.through(load_run)


def parse_for_a_pass(
    workspace: Workspace,
    sources: Sequence[str],
    name: str | None = None,
    *,
    patient: bool = False,
    creates: bool = False,
    load_all: Callable[[PassResult], PassResult] = load_runs,
) -> PassResult:
    cached = ScanCache(workspace.catalog, workspace.settings)
    found = Scan(workspace, sources, name, patient=patient, cached=cached).for_a_pass(creates)
    cached.write()
    return load_all(skip_cataloged(workspace, found.through(put_back_leftovers)))


def put_back_leftovers(result: RunResult) -> RunResult:
    """Those of a prune, unless that is at work in the folder, which nobody has to wait for."""
    run = result.run
    if not (run.folder and has_leftovers(run.scan.root)):
        return result
    root = Path(run.scan.root)
    with suppress(LockError), folder_lock(root, 0), run.workspace.lock(run.name, _PATIENCE):
        put_back(root)
    return replace(result, run=scanned_again(run))


def skip_cataloged(workspace: Workspace, found: PassResult) -> PassResult:
    """Notes the runs that are as a pass left them."""
    cataloged, listings = {}, Listings(workspace)
    with suppress(AccessDeniedError):  # saves are stored without a catalog too
        cataloged = workspace.catalog.list("checkpoints/", glance=True)
    return _skip(found, listings, lambda run: run.tables.key("checkpoints") in cataloged)


def skip_uploaded(workspace: Workspace, found: PassResult) -> PassResult:
    """Also those that are as `archive` left them, whose saves the catalog may lack."""
    listings = Listings(workspace)
    found = found.through(partial(_noted, lambda run: unchanged_since_upload(run, listings)))
    return _skip(found, listings, lambda _: True)


def _skip(found: PassResult, listings: Listings, may_skip: Callable[[Run], bool]) -> PassResult:
    def unchanged(run: Run) -> LastPass | None:
        return unchanged_since(run, listings) if may_skip(run) else None

    def resting(run: Run) -> LastPass | None:
        """For what is new in a run's archive, it is enough that one of its folders is loaded."""
        note = (
            folder_unchanged_since(run, listings) if left[run.name] > 1 and may_skip(run) else None
        )
        left[run.name] -= note is not None
        return note

    found = found.through(partial(_noted, unchanged))
    unread = (each.run for each in found.runs if is_unread(each))
    left = Counter(run.name for run in unread if run.folder and not run.scan.only)
    return found.through(partial(_noted, resting))


def _noted(note_of: Callable[[Run], LastPass | None], result: RunResult) -> RunResult:
    return replace(result, unchanged_since=note_of(result.run)) if is_unread(result) else result


def is_unread(result: RunResult) -> bool:
    return not (result.last_pass or result.errors)


def load_run(result: RunResult) -> RunResult:
    if not is_unread(result):
        return result
    state = load(result.run, result.run.open_ledger())
    return RunResult(state.run, state, errors=state.record_errors)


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
