"""How a pass knows that a run is as the last pass left it."""

from contextlib import suppress
from dataclasses import replace
from functools import cache, partial

from ckptflow.archive.claims import CLAIMS
from ckptflow.archive.codec import decode_or_none
from ckptflow.archive.layout import short_hash
from ckptflow.archive.ledger import UPLOADED_FOLDER, Ledger
from ckptflow.archive.records import DAMAGED, FOLDERS, MANIFESTS, Kind
from ckptflow.archive.snapshots import is_archived
from ckptflow.catalog.last_pass import (
    FolderPass,
    LastPass,
    LogsRead,
    Totals,
    read_last_pass,
    stored_digest,
)
from ckptflow.errors import StoreError
from ckptflow.lineage.folders import left_behind
from ckptflow.lineage.times import last_activity
from ckptflow.model.history import History
from ckptflow.rules.unfinished import Sight
from ckptflow.rules.unsafe import Outcome, outcome_of
from ckptflow.runs.disk_space import room_for_saves
from ckptflow.runs.joining import plan_for_a_folder
from ckptflow.runs.logs import logs_of
from ckptflow.runs.state import Run, RunState
from ckptflow.runs.verdicts import rules_digest, unvalidated_series, validated_digests
from ckptflow.runs.workspace import Workspace
from ckptflow.scan.result import RunScan
from ckptflow.settings import Settings
from ckptflow.sources.base import status_at
from ckptflow.sources.local import access_at
from ckptflow.workdir.names import ROLLBACK_FILE

# What `archive` leaves where no pass has cataloged its work. Named by the folder and its inputs.
UPLOADED = Kind(UPLOADED_FOLDER, LastPass)
_FOLDERS_KEPT = 256


class Listings:
    """One listing and one note for each run, however many of its folders a command looks at."""

    def __init__(self, workspace: Workspace) -> None:
        self.ledger = cache(partial(workspace.ledger, glance=True))
        self.last_pass = cache(partial(read_last_pass, workspace.catalog))


def unchanged_since(run: Run, listings: Listings) -> LastPass | None:
    """The last pass, if disk, archive and settings are as then and nothing is due."""
    if (last := _seen_from(run, listings.last_pass(run.name))) is None:
        return None
    then = last.inputs if run.folder else last.judged
    return last if then and then == archive_inputs(run, listings.ledger(run.name)) else None


def folder_unchanged_since(run: Run, listings: Listings) -> LastPass | None:
    """The last pass, if this folder has nothing to add to it, whatever the run has saved since."""
    last = _seen_from(run, listings.last_pass(run.name))
    own = last and last.folders[_folder(run)]
    return last if own and _is_stored(own, listings.ledger(run.name)) else None


def _seen_from(run: Run, last: LastPass) -> LastPass | None:
    """None if its folder or its settings have changed, or if something is due."""
    if run.folder:
        if (own := last.folders.get(_folder(run))) is None or own.inputs != _inputs(run):
            return None
        if run.settings.metrics_from and not _has_same_logs(run, last):
            return None
        totals = replace(last.totals, latest=own.latest)
        last = replace(
            last, due_at=own.due_at, retained=own.retained, totals=totals, outcome=own.outcome
        )
    return None if _is_due(run, last) else last


def logs_read(run: Run, last: LastPass) -> LogsRead | None:
    place = run.workspace.place(run.scan.origin)
    return next((each for each in last.logs if each.place == place), None)


def _has_same_logs(run: Run, last: LastPass) -> bool:
    read = logs_read(run, last)
    return bool(run.folder and read and read.files == logs_of(run.folder).digest)


def saves_digest(state: RunState) -> str:
    """Of all else that decides which rows of a log join which saves."""
    history, settings = state.history, state.run.settings
    saves = [(row.id, row.start) for row in history.versions if row.sound]
    starts = [start.id for start in history.starts]
    return short_hash(saves, starts, settings.metrics_from, settings.policy_metrics)


def _is_stored(folder: FolderPass, ledger: Ledger) -> bool:
    """Whether it has nothing to upload or repair."""
    if folder.versions is None or ledger.names(DAMAGED):
        return False
    return all(ledger.has(MANIFESTS, version_id) for version_id in folder.versions)


def unchanged_since_upload(run: Run, listings: Listings) -> LastPass | None:
    ledger = listings.ledger(run.name)
    if not ledger.has(UPLOADED, name := _upload_name(run, ledger)):
        return None
    note = decode_or_none(ledger.store.get(ledger.key(UPLOADED, name)), LastPass)
    return note if note and not _is_due(run, note) else None


def note_upload(state: RunState) -> None:
    """If there is nothing left for `archive` to do, so that the next one need not load the run."""
    run, ledger, history = state.run, state.ledger, state.history
    if run.scan.only or ledger.overtaken or ledger.names(CLAIMS) or _has_uploads_left(state):
        return
    name = _upload_name(run, ledger)
    note = LastPass(
        due_at=_lag_due_at(state),
        outcome=outcome_in(state),
        totals=Totals.of(history),
        findings=history.unacknowledged,
        scanned_at=run.scanned_at,
        stored=stored_digest(history),
    )
    folder, archive, _ = name.split("-")
    stale = [n for n in ledger.names(UPLOADED) if n.startswith(folder) or f"-{archive}-" not in n]
    with suppress(StoreError):
        known = ledger.read_or_warn(UPLOADED, name) if ledger.has(UPLOADED, name) else None
        if known is None or _is_due(run, known):
            ledger.write(UPLOADED, name, note)
            ledger.remove(UPLOADED, set(stale) - {name})


def note_of_pass(
    state: RunState, *, finished: bool, retained: str | None, due_at: float | None = None
) -> LastPass:
    history = state.history
    is_settled = finished and state.run.in_full_pass and not _has_work_left(state)
    is_judged = state.run.in_full_pass and not unvalidated_series(state)
    is_judged = is_judged and not (state.disk and state.disk.only)
    times = (due_at, state.stalls_at, _lag_due_at(state))
    note = LastPass(
        records=state.ledger.digest_without(FOLDERS.folder),
        outcome=outcome_in(state),
        due_at=min((at for at in times if at is not None), default=None),
        retained=retained,
        validated=validated_digests(state),
        totals=Totals.of(history),
        findings=history.unacknowledged,
        pointers=history.pointers,
        linked=history.linked,
        starts=history.starts,
        first_seen=history.first_seen,
        scanned_at=state.run.scanned_at,
        logs=state.last_pass.logs[-_FOLDERS_KEPT:],
        revision=state.last_pass.revision + 1,
        stored=stored_digest(history),
        judged=archive_inputs(state.run, state.ledger) if is_judged else None,
        reflects=archive_inputs(state.run, state.ledger),
        seen_at=state.run.scanned_at if state.disk else state.last_pass.last_seen,
    )
    note = replace(note, folders=_other_folders(state, note))
    return _settled(state, note) if is_settled else note


def _settled(state: RunState, note: LastPass) -> LastPass:
    run, here = state.run, () if state.run.in_place else state.here
    if (inputs := _inputs(run)) is None:
        return note
    versions = [v.id for v in state.history.versions if v.id in here and v.status == "complete"]
    own = FolderPass(
        inputs=inputs,
        due_at=note.due_at,
        retained=note.retained,
        latest=note.totals.latest,
        outcome=note.outcome,
        versions=None if _lag_due_at(state) else tuple(versions),
    )
    folders = note.folders | {_folder(run): own}
    return replace(note, inputs=archive_inputs(run, state.ledger), folders=folders)


def _other_folders(state: RunState, note: LastPass) -> dict[str, FolderPass]:
    """Those that stay settled, since what has happened to the run gives them no work."""
    run, last, history = state.run, state.last_pass, state.history
    others = dict([*last.folders.items()][-_FOLDERS_KEPT:])
    others.pop(_folder(run) if run.folder else "", None)

    def essence(of: LastPass) -> object:
        totals = replace(of.totals, latest=None, folder=None)
        return of.records, totals, {each.key for each in of.findings}

    if not others or (last.inputs and essence(last) == essence(note)):
        return others
    if {each.key for each in last.findings} - {each.key for each in note.findings}:
        return {}  # it may be one that only another folder can see
    # One that was left behind has to report again that it is still there.
    behind = left_behind(state.archive.folders, history.starts, history.versions)
    silent = {short_hash(*each.place) for each in state.archive.folders if each.writer in behind}
    policy, policies = run.settings.prune, policies_digest(run.settings)

    def brought_up_to_date(other: FolderPass) -> FolderPass:
        held, now = set(other.versions or ()), run.scanned_at
        decisions = plan_for_a_folder(history, policy, now, held) if policy and held else []
        is_retained = other.retained == policies and all(each.keep for each in decisions)
        return replace(
            other,
            due_at=note.due_at,
            retained=policies if is_retained else None,
            latest=note.totals.latest,
            outcome=other.outcome._replace(warnings=note.outcome.warnings),
        )

    return {
        folder: brought_up_to_date(other)
        for folder, other in others.items()
        if folder not in silent and _is_stored(other, state.ledger)
    }


def _is_due(run: Run, note: LastPass) -> bool:
    return note.due_at is not None and run.scanned_at >= note.due_at


def outcome_in(state: RunState, *, job_has_ended: bool = False) -> Outcome:
    here = () if state.run.in_place else state.in_sight
    sight = Sight(state.run.workspace.now(), here, here if job_has_ended else ())
    return outcome_of(state.history, sight)


def _folder(run: Run) -> str:
    return short_hash(*run.workspace.place(run.scan.origin))


def _upload_name(run: Run, ledger: Ledger) -> str:
    inputs = short_hash(_inputs(run), run.workspace.catalog.uri())
    return f"{_folder(run)}-{archive_inputs(run, ledger)}-{inputs}"


def archive_inputs(run: Run, ledger: Ledger) -> str:
    return short_hash(ledger.digest, run.workspace.archive.uri())


def _inputs(run: Run) -> str | None:
    if run.folder is None or run.scan.only:
        return None
    return short_hash(
        _scan_digest(run.scan),
        run.folder.run_files,
        rules_digest(run.settings),
        run.folder.scheduled,
        *(["in place"] if run.in_place else []),
        room_for_saves(run.scan),
        *run.settings.metrics_from,
    )


def _scan_digest(scan: RunScan) -> str:
    saves = [
        (save.name, save.problems, [tuple(file) for file in save.files])
        for save in scan.checkpoints
        if not save.listed  # these follow from the state files
    ]
    rolled_back = status_at(scan.source, scan.locate(ROLLBACK_FILE))
    links = sorted(scan.links.items()), scan.linked
    found = saves, scan.state_files, links, scan.problems, rolled_back, *scan.aside
    return short_hash(scan.origin, access_at(scan.source, scan.root)(scan.root), *found)


def policies_digest(settings: Settings) -> str:
    return short_hash(settings.prune, settings.expire, settings.slim)


def _has_work_left(state: RunState) -> bool:
    return _has_uploads_left(state) or bool(unvalidated_series(state)) or _has_logs_left(state)


def _has_logs_left(state: RunState) -> bool:
    """Another process may have added saves since they were read."""
    if not (state.run.folder and state.run.settings.metrics_from):
        return False
    read = logs_read(state.run, state.last_pass)
    return read is None or read.saves != saves_digest(state)


def _has_uploads_left(state: RunState) -> bool:
    """Of this folder. What another one holds, only a pass over that one can send."""
    here = state.here
    versions = [row for row in state.history.versions if row.id in here]
    is_unsent = any(v.status == "complete" and not v.restorable for v in versions)
    is_unsent = is_unsent or not (state.snapshot and is_archived(state.ledger, state.snapshot))
    return bool(
        any(v.status == "writing" for v in versions) or (is_unsent and not state.run.in_place)
    )


def _lag_due_at(state: RunState) -> float | None:
    """A lag becomes a finding by time alone, once the save that a rank has missed has settled."""
    if not (state.disk and _ranks_differ(state.history)):
        return None
    now, settle = state.run.scanned_at, state.run.settings.settle
    saves = (save for _, save in state.disk.checkpoints if save.rank is not None)
    times = (last_activity(save) + side for save in saves for side in (-settle, settle))
    return min((at for at in times if at > now), default=None)


def _ranks_differ(history: History) -> bool:
    newest = {v.series: v for v in history.versions if v.rank is not None and v.on_disk}
    return len({(v.checkpoint.family, v.step) for v in newest.values()}) > len(
        {v.checkpoint.family for v in newest.values()}
    )
