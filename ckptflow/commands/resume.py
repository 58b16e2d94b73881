"""For job scripts: the path to resume from, restored first if the archive is ahead of the disk.

All the ranks of a job may call it at once. They decide one after the other, under the folder's
lock, so the first restores and the others find its work done.
"""

import os
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from ckptflow.archive.registry import Registry
from ckptflow.commands.below import start_to_resume
from ckptflow.commands.fresh_start import (
    announce_fresh_start,
    is_within_reach,
    refuse_a_fresh_start,
    require_reachable_archive,
)
from ckptflow.commands.latest import latest, warn_of_odd_keys
from ckptflow.commands.stopping import stop_at_bad_saves
from ckptflow.errors import AccessDeniedError, CkptflowError, StoreError, UsageError
from ckptflow.history.clearing import RESUMED
from ckptflow.history.latest import is_newer
from ckptflow.history.mixed_saves import without_their_parts
from ckptflow.history.selection import companions, trainers_best
from ckptflow.history.stall import has_finished
from ckptflow.lifecycle.catalog import catalog_if_possible
from ckptflow.lifecycle.explaining import explain_choice, warn_of_hidden_saves
from ckptflow.lifecycle.fetch import Restored, fetch, record_restore
from ckptflow.lifecycle.pointers import is_misled, point_at
from ckptflow.lifecycle.run_files import restore_run_files
from ckptflow.lifecycle.values import with_sure_choice
from ckptflow.log import log
from ckptflow.model.command_lines import folder_for_a_copy, quoted
from ckptflow.model.nodes import Node
from ckptflow.model.versions import Group, Version
from ckptflow.runs.disk_only import path_of
from ckptflow.runs.loading import load
from ckptflow.runs.naming import name_runs
from ckptflow.runs.search import (
    RunFolder,
    empty_scan,
    folder_of,
    require_usable,
    scan_options,
)
from ckptflow.runs.state import Run, RunState
from ckptflow.runs.workspace import Workspace
from ckptflow.scan.discovery import discover
from ckptflow.scan.result import RunScan
from ckptflow.sources.base import FileSource, kind_at
from ckptflow.sources.locations import open_source
from ckptflow.sources.uris import as_location, is_uri
from ckptflow.text import some
from ckptflow.workdir.locking import FolderLock, folder_lock
from ckptflow.workdir.moving import prepare_folder, units
from ckptflow.workdir.pruning import has_leftovers, put_back
from ckptflow.workdir.writers import await_quiet

_LOOKS = 5


def resume(
    workspace: Workspace,
    location: str,
    name: str | None = None,
    rank: int | None = None,
    *,
    fresh: bool = False,
    node: Node | None = None,
) -> Restored:
    """With `fresh`, a job that has nothing to resume from starts from scratch in any case."""
    if node:
        from ckptflow.commands import nodes

        return nodes.resume(workspace, location, name, node, rank, fresh=fresh)
    require_usable(name)
    location = as_location(location)
    source = open_source(location, workspace.settings)
    if scan := _less_than_a_run(workspace, source, location):
        log.warning(
            f"{location} is no run's folder, so nothing else was looked at or restored. For that, "
            f"name the folder that the trainer saves into, such as {scan.root}."
        )
        return Restored(scan.name, latest(location, workspace.settings, rank))
    warn_of_odd_keys(source, location)
    top = Path(source.resolve(location))
    look = partial(_look, workspace, source, location)
    is_reachable = is_within_reach(workspace.settings.archive)
    below = start_to_resume(workspace, location, name, look, record=is_reachable, fresh=fresh)
    location, name = below or (location, name)
    if is_uri(location):
        return _resume_in_bucket(workspace, look(location, name)[0], rank, fresh=fresh)
    root = Path(source.resolve(location))
    for _ in range(_LOOKS):
        exists = kind_at(source, str(root), follow=True) == "folder"
        with (
            folder_lock(root, workspace.settings.lock_timeout) if exists else nullcontext() as lock
        ):
            state, registry = _load(workspace, partial(look, location, name), locked=exists)
            record = is_reachable and state.run.name in registry.runs
            state = with_sure_choice(state, lambda now: now.history.latest, record=record)
            group = _choose(state)
            if not group:
                return _from_scratch(state, registry, fresh=fresh)
            path, wanted = path_of(root, group, rank), _to_fetch(state, group)
            if lock is None:
                prepare_folder(root, workspace.settings.archive)
                continue
            moving = [unit for row in wanted for unit in units(row.save)]
            if await_quiet(root, moving, workspace.settings.timers.writer):
                continue  # a trainer has written meanwhile
            _say_choice(state, group, wanted)
            if wanted:  # first, since a repeat after a kill would find nothing to fetch
                restore_run_files(state, prepare_folder(root, workspace.settings.archive), top)
            fetched, is_recorded = _prepare(state, group, wanted, root, lock)
            if is_recorded:
                _reopen(state, group)
        if is_recorded and (fetched or workspace.values_read or _has_new_arrivals(state)):
            catalog_if_possible(state.run)
        return Restored(state.run.name, path, fetched)
    raise CkptflowError(f"{root} keeps changing. Is another job still saving into it?")


def _reopen(state: RunState, group: Group) -> None:
    """Or `prune --finished` would clear a finished run that goes on."""
    if has_finished(state.history):
        with suppress(StoreError):
            once_for = [state.history.finished_at]
            state.ledger.log(state.run.workspace.event(RESUMED, group[0], once_for))


def _from_scratch(state: RunState, registry: Registry, *, fresh: bool) -> Restored:
    if not state.run.scan.saves:
        require_reachable_archive(state.run.workspace.settings.archive)
    if not fresh:
        refuse_a_fresh_start(state, registry)
    announce_fresh_start(state, registry)
    return Restored(state.run.name, None)


def _resume_in_bucket(
    workspace: Workspace, folder: RunFolder, rank: int | None, *, fresh: bool
) -> Restored:
    """Nothing is written there, so what a folder would be given is an error or a warning."""
    state, registry = _load(workspace, lambda: (folder, ()), locked=False)
    is_reachable, root = is_within_reach(workspace.settings.archive), folder.scan.root
    record = is_reachable and state.run.name in registry.runs
    state = with_sure_choice(state, lambda now: now.history.latest, record=record)
    if not (group := _choose(state)):
        return _from_scratch(state, registry, fresh=fresh)
    if wanted := _to_fetch(state, group):
        name, commands = state.run.name, workspace.settings.commands
        fetching = commands.hint("restore", name, copy=True, to=folder_for_a_copy(name))
        raise CkptflowError(
            f"{name} goes on from {group[0].name}, but {root} lacks "
            f"{some(row.name for row in wanted)} as the archive has it, and ckptflow writes no "
            f"save into a bucket. Run {fetching} and upload that folder there, or resume "
            f"in a folder with --name {quoted(name)}."
        )
    _say_choice(state, group, wanted)
    if state.run.scan.pointers and is_misled(state, group):
        pointers = some(pointer.path for pointer in state.run.scan.pointers)
        log.warning(f"{pointers} in {root} may name another save. Give the trainer this URI.")
    if is_reachable and record_restore(state, root, group, []):
        _reopen(state, group)
        if workspace.values_read or _has_new_arrivals(state):
            catalog_if_possible(state.run)
    return Restored(state.run.name, path_of(root, group, rank))


def _less_than_a_run(workspace: Workspace, source: FileSource, location: str) -> RunScan | None:
    """One checkpoint, or a state file."""
    kind = kind_at(source, location, follow=True)
    options = scan_options(workspace.settings, nearest=True)
    scans = discover(location, options, source) if kind else []
    return next((scan for scan in scans if scan.saves and (scan.only or kind == "file")), None)


def _load(
    workspace: Workspace, look: Callable[[], tuple[RunFolder, object]], *, locked: bool
) -> tuple[RunState, Registry]:
    registry, folder = workspace.registry(), look()[0]
    run_name, named = _name(workspace, registry, folder)
    if locked and has_leftovers(folder.scan.root):
        with workspace.lock(run_name):
            put_back(Path(folder.scan.root))
        folder, _ = look()
    run = replace(Run.of(workspace, run_name, folder), wanted_name=named.wanted.get(run_name))
    return load(run), registry


def _choose(state: RunState) -> Group:
    group, here, rivals = state.history.latest, state.here, state.rivals
    if not all(row.restorable or row.id in here for row in group):
        return []
    if group and state.run.settings.on_bad == "stop":
        stop_at_bad_saves(state, group)
    own = state.disk.report.writer if state.disk and state.disk.report else None
    if (
        group
        and rivals
        and own not in {rival.writer for rival in rivals}
        and group[0].id not in here
    ):
        folders = some(f"{rival.place.path} on {rival.place.host}" for rival in rivals)
        name, commands, newest = state.run.name, state.run.settings.commands, group[0]
        to = state.run.scan.root
        restore = commands.hint("restore", name, checkpoint=newest.name, version=newest.id, to=to)
        raise CkptflowError(
            f"Two jobs save into {state.run.name}, in {folders}, and {state.run.scan.root} is "
            f"neither's folder. Choose a save, such as the newest with {restore}, or stop one job "
            f"and run {commands.hint('finish', name)}."
        )
    return group


def _to_fetch(state: RunState, group: Group) -> list[Version]:
    history, here = state.history, state.here
    absent = [row for row in group if row.id not in here]
    on_disk = [row for row in history.versions if row.id in here]
    mixed = without_their_parts(history.versions, lambda row: row.restorable or row.id in here)
    whole = {row.name for row in on_disk if row.status == "complete" and row.id not in mixed}
    parts = [row for row in companions(history, group) if row.id not in here]
    parts = [row for row in parts if row.name not in whole or _is_newer_part(row, on_disk, absent)]
    best = trainers_best(history, group) if absent else []
    return [*absent, *parts, *(row for row in best if row.name not in {v.name for v in on_disk})]


def _is_newer_part(row: Version, on_disk: Sequence[Version], absent: Sequence[Version]) -> bool:
    """Whether the disk holds that part of an earlier attempt, beside a save that is fetched."""
    return bool(absent) and all(is_newer(row, other) for other in on_disk if other.name == row.name)


def _say_choice(state: RunState, group: Group, wanted: Sequence[Version]) -> None:
    run, first, history = state.run, group[0], state.history
    warn_of_hidden_saves(history, run.scan.problems, state.archive)
    for finding in history.open_findings:
        if finding.kind == "run_replaced" and finding.version in state.here:
            log.warning(f"{finding.kind}: {finding.message}.")
    explain_choice(state.run, history, group, state.here, fetches=True)
    kind = "epoch" if first.save.step_kind == "epoch" else "step"
    step = "" if first.save.step is None else f" ({kind} {first.save.step})"
    why = "the newest save that can be resumed"
    if any(f.kind == "rolled_back" and f.name == first.name for f in history.open_findings):
        why = "the save that the run was rolled back to"
    elif first.name in history.pointers:
        why = "the save that the pointer file names"
    archive = run.workspace.archive.uri()
    place = "in the bucket" if is_uri(run.scan.root) else "on disk"
    where = f"It is {place}, and {'also' if first.restorable else 'not yet'} in {archive}"
    where = f"It is {place} only" if run.in_place and not first.restorable else where
    where = f"It comes from {archive}" if first in wanted else where
    log.info(f"Resuming {run.name} from {first.name}{step}, {why}. {where}.")


def _prepare(
    state: RunState, group: Group, wanted: Sequence[Version], root: Path, lock: FolderLock
) -> tuple[list[Version], bool]:
    fetched = []
    if wanted or is_misled(state, group):
        prepare_folder(root, state.run.settings.archive)
        fetched = fetch(state, wanted, root, lock, "set aside")
        point_at(state, group, root, redirect=True)
    is_reachable = is_within_reach(state.run.settings.archive)
    return fetched, is_reachable and record_restore(state, root, group, fetched)


def _has_new_arrivals(state: RunState) -> bool:
    """On record, they come before what the job saves next, whatever its node's clock says."""
    looked_at = state.run.scanned_at
    return any(v.first_seen == looked_at and v.status == "complete" for v in state.history.versions)


def _look(
    workspace: Workspace, source: FileSource, given: str, location: str, name: str | None
) -> tuple[RunFolder, list[RunScan]]:
    """The folder as a run, and the runs below it. It is the `given` one, or lies below that."""
    root = source.resolve(location)
    if (kind := kind_at(source, root, follow=True)) not in (None, "folder"):
        raise UsageError(
            f"{location} is not a folder. Name the folder that the trainer saves into."
        )
    options = scan_options(workspace.settings, nearest=True)
    scans = discover(location, options, source) if kind else []
    own = next((scan for scan in scans if scan.origin == root), None)
    below = [scan for scan in scans if scan.saves and scan.root != root]
    scan = own or empty_scan(root, os.path.basename(os.path.abspath(location)), source)
    if location != given:  # named as a pass over the given folder would name it
        top = os.path.basename(os.path.abspath(given))
        scan = replace(scan, name=top + location.removeprefix(source.resolve(given)))
    return folder_of(scan, location, workspace.settings, name=name and name.strip("/")), below


def _name(workspace: Workspace, registry: Registry, folder: RunFolder) -> tuple[str, Registry]:
    """A name given once is remembered, so that the exit hook and later passes need none."""
    if folder.name:
        try:
            [name], registry = name_runs(workspace, registry, [folder], record=True)
            return name, registry
        except AccessDeniedError as error:
            log.info(f"The archive was not told of this folder: {error}")
    [name], registry = name_runs(workspace, registry, [folder], record=False)
    return name, registry
