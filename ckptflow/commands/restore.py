"""Fills a run folder from the archive."""

from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from ckptflow.archive.registry import Registry
from ckptflow.commands.run_to_restore import explain_best, run_to_restore
from ckptflow.errors import CkptflowError, StoreError, TieError, UsageError
from ckptflow.lineage.unknown_files import current_state
from ckptflow.log import log
from ckptflow.model.command_lines import folder_for_a_copy, quoted
from ckptflow.model.history import Choice, History, RollbackNote
from ckptflow.model.saves import missing_from, ranks_of
from ckptflow.model.starts import Launch, Start
from ckptflow.model.versions import Group, Place
from ckptflow.pipeline.catalog import catalog_if_possible
from ckptflow.pipeline.explaining import explain_choice, warn_of_hidden_saves
from ckptflow.pipeline.fetch import Restored, access_of_folder, fetch, prepare_for
from ckptflow.pipeline.pointers import point_at
from ckptflow.pipeline.run_files import restore_run_files
from ckptflow.pipeline.unknown_files import stale_states
from ckptflow.rules.selection import Selection, trainers_best
from ckptflow.rules.uses import use_of
from ckptflow.runs.disk_only import disk_history, path_of
from ckptflow.runs.forks import origin_of
from ckptflow.runs.identify import read_rollback
from ckptflow.runs.loading import load, undo_command
from ckptflow.runs.locating import Below, View
from ckptflow.runs.reporting import if_writable, record_restore, report_folder
from ckptflow.runs.saves import save_in
from ckptflow.runs.search import RunFolder, empty_scan, folder_at
from ckptflow.runs.state import Run, RunState
from ckptflow.runs.workspace import Workspace
from ckptflow.sources.uris import Given, as_location, bucket_and_key, is_uri
from ckptflow.stores.mounts import require_mounted
from ckptflow.workdir.copies import note_copy
from ckptflow.workdir.locking import folder_lock
from ckptflow.workdir.moving import units
from ckptflow.workdir.pointers import mark_rollback
from ckptflow.workdir.restoring import Conflict
from ckptflow.workdir.writers import await_quiet


def restore(
    workspace: Workspace,
    name: str,
    to: Given,
    selection: Selection,
    *,
    weights_only: bool = False,
    everything: bool = False,
    force: bool = False,
    rank: int | None = None,
    copy: bool = False,
) -> Restored:
    """With `copy`, the files are fetched and nothing about the run changes."""
    if is_uri(target := as_location(to, "--to", is_target=True)):
        spare, which = folder_for_a_copy(name), asdict(selection)
        which |= {"weights_only": weights_only, "all": everything}
        fetching = workspace.settings.commands.hint("restore", name, **which, copy=True, to=spare)
        raise UsageError(
            f"--to {target}: ckptflow restores into folders, not into buckets. Run "
            f"{fetching}, then upload that folder, as with "
            f"`{_upload_command(spare, target)}`."
        )
    require_mounted(Path(target))
    if "@" in name or selection.attempt is not None:
        name, selection = save_in(workspace.require_archive(), name, selection)
    try:
        state, group, below = run_to_restore(workspace, name, selection, record=not copy)
    except TieError as tie:
        if not (tie.later and (copy or weights_only)):  # no job goes on from those
            raise
        log.warning(f"Taking the later one of a tie. {tie}")
        selection = Selection(version=tie.later)
        state, group, below = run_to_restore(workspace, name, selection, record=not copy)
    name, launch = state.run.name, Launch("restore", workspace.now())
    registry = workspace.require_run(name)
    warn_of_hidden_saves(state.history, None, state.archive)
    history = state.history
    if selection.best:
        explain_best(state, selection, group[0])
    # `resume` would not take an older save that was chosen by anything but its step.
    is_for_a_look = not (selection.is_default or selection.step is not None or group[0].is_latest)
    use = use_of(group, weights_only=weights_only, copy=copy or is_for_a_look)
    # Of the latest, `explain_choice` tells the doubts.
    for warning in use.warnings if selection.is_default else (*use.warnings, *use.doubts):
        log.warning(warning)
    rows = list(group)
    if everything:
        rows += {row.name: row for row in history.versions if row.restorable}.values()
    elif selection.is_default:
        rows += trainers_best(history, group)
    if selection.is_default and not (weights_only or group[0].is_unknown):
        unknown = current_state(history, state.archive, None, group)
        is_stale = stale_states([(Below("", name), View(Below("", name), history, group))])
        rows += [unknown] if unknown and not is_stale else []
    top = prepare_for(state, group, Path(target))
    root = prepare_for(state, group, top / below)
    path = path_of(root, group, rank)
    only_files = copy or weights_only
    can_resume = group[0].can_resume and not missing_from(group)
    rolls_back = selection.step is not None and can_resume and not only_files
    if selection.is_default:
        explain_choice(state.run, history, group, (), fetches=True)
    with folder_lock(root, workspace.settings.lock_timeout) as lock:
        continues = not only_files and _may_continue(state, registry, str(root), selection)
        moving = [unit for row in rows for unit in units(row.checkpoint)]
        if force and await_quiet(root, moving, workspace.settings.timers.writer):
            raise CkptflowError(f"A trainer was saving into {root} just now. Nothing was changed.")
        conflict: Conflict = "replace" if force else "refuse"
        fetched = fetch(state, rows, root, lock, conflict, weights_only=weights_only)
        if only_files and not group[0].is_unknown:
            origin = origin_of(state, group, rows, weights_only)
            note_copy(root, origin, access_of_folder(state, group))
        restore_run_files(state, root, top, group)
        if not weights_only:
            point_at(state, group, root, redirect=False if copy else rolls_back or None)
        if copy:
            return Restored(name, path, fetched, chosen=group, use=use)
        folder = folder_at(workspace.settings, str(root))
        # What the folder held before must be on record first, or it would count for the new start.
        here = load(Run.of(workspace, name, folder)) if continues else state
        latest = here.history.latest
        is_latest = bool(latest) and latest[0].save_key == group[0].save_key
        is_plain = is_latest and here.history.choice == Choice(latest)
        goes_back = continues and rolls_back and not is_plain
        # An old save that is fetched for a look does not say where the folder goes on from.
        begins = launch if rolls_back or (selection.is_default and is_latest) else None
        held = None if _has_saved(here) else ()  # nor should such a copy hold back expiry
        start, has_news = None, False
        with if_writable():
            start = record_restore(
                here, fetched, begins, group, top=str(top), goes_back=goes_back, held=held
            )
            has_news = bool(fetched) or (goes_back and start not in history.starts)
        if not continues and (owner := registry.by_place().get(workspace.place(str(root)))):
            # Or its next look would find a warm start together with the saves that came of it.
            with suppress(StoreError):
                report_folder(load(Run.of(workspace, owner, folder)))
        if rolls_back:
            _note_rollback(state, root, folder, group, launch.started_at, start)
    if has_news:
        catalog_if_possible(state.run)
    if not goes_back:
        return Restored(name, path, fetched, chosen=group, use=use)
    notice = (
        f"{top} is rolled back to {group[0].name}, and resumes from it until it saves again. No "
        "other folder is affected. (--copy fetches a save without that.) To undo it: "
        f"{undo_command(state.run)}"
    )
    log.warning(notice)
    return Restored(name, path, fetched, notice, group, use=use)


def _has_saved(state: RunState) -> bool:
    """Whether any of the run's saves was made in its folder."""
    report = state.disk and state.disk.report
    return bool(report and any(row.writer == report.writer for row in state.history.versions))


def _note_rollback(
    state: RunState,
    root: Path,
    folder: RunFolder | None,
    group: Group,
    at: float,
    start: Start | None,
) -> None:
    """In the folder too, if it or the archive would lead to another save."""
    versions = tuple((row.name, row.id) for row in ranks_of(group))
    if (noted := read_rollback(empty_scan(str(root)))) and noted.versions != versions:
        mark_rollback(root, None)
    disk = disk_history(folder.scan, state.run.settings, at) if folder else History()
    is_plain = {row.name for row in disk.latest} <= {row.name for row in group}
    if not is_plain or disk.choice.rival or not (start or group[0].is_latest):
        rows = (row for row in (*state.history.versions, *disk.versions) if not row.is_ahead())
        newest = max((row.saved_at or 0 for row in rows), default=0)
        is_undone = noted and any(
            s.by == "undo" and (s.started_at or 0) > noted.at for s in state.history.starts
        )
        if is_undone or not noted or (noted.versions, noted.newest) != (versions, newest):
            mark_rollback(root, RollbackNote(versions, newest, at))


def _may_continue(state: RunState, registry: Registry, root: str, selection: Selection) -> bool:
    """Not if the folder is another run's, which takes this checkpoint as its warm start."""
    workspace = state.run.workspace
    owner = registry.by_place().get(Place(workspace.host, root))
    if owner == state.run.name:
        return True
    folder = folder_at(workspace.settings, root)
    names = {save.name for save in folder.scan.known if not save.listed} if folder else set()
    if owner:
        return selection.is_default and not names
    return names <= {row.name for row in state.history.versions}


def _upload_command(folder: str, uri: str) -> str:
    bucket, key = bucket_and_key(uri)
    scheme, _, name = bucket.partition("://")
    if scheme == "az":
        below = f" --destination-path {quoted(key)}" if key else ""
        return f"az storage blob upload-batch -s {quoted(folder)} -d {name}{below}"
    tool = "aws s3 sync" if scheme == "s3" else "gcloud storage rsync --recursive"
    return f"{tool} {quoted(folder)} {quoted(uri)}"
