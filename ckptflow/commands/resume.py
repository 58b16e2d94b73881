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
from typing import NamedTuple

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
from ckptflow.history.in_the_way import in_the_way, saved_before
from ckptflow.history.latest import is_newer, newest_group, resumable_groups
from ckptflow.history.mixed_saves import without_their_parts
from ckptflow.history.selection import companions, trainers_best
from ckptflow.history.stall import has_finished
from ckptflow.lifecycle.catalog import catalog_if_possible
from ckptflow.lifecycle.explaining import explain_choice, warn_of_hidden_saves
from ckptflow.lifecycle.fetch import Restored, fetch, record_restore
from ckptflow.lifecycle.making_room import lacks_room, make_room
from ckptflow.lifecycle.pointers import is_misled, point_at
from ckptflow.lifecycle.run_files import restore_run_files
from ckptflow.lifecycle.setting_aside import (
    Moves,
    carry_out,
    fill_fixed_names,
    has_changed,
    plan_moves,
)
from ckptflow.lifecycle.values import with_sure_choice
from ckptflow.log import log
from ckptflow.model.command_lines import folder_for_a_copy, quoted
from ckptflow.model.nodes import Node
from ckptflow.model.versions import Group, Version
from ckptflow.runs.disk_only import path_of
from ckptflow.runs.loading import load, scanned_again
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
from ckptflow.sources.locations import LOCAL, open_source
from ckptflow.sources.uris import as_location, is_uri
from ckptflow.text import some
from ckptflow.workdir.locking import FolderLock, folder_lock
from ckptflow.workdir.moving import prepare_folder
from ckptflow.workdir.pruning import has_leftovers, put_back

_LOOKS = 7
_Look = Callable[[], tuple[RunFolder, object]]


def resume(
    workspace: Workspace,
    location: str,
    name: str | None = None,
    rank: int | None = None,
    *,
    fresh: bool = False,
    node: Node | None = None,
    before: frozenset[str] = frozenset(),
    frees: bool = False,
) -> Restored:
    """With `fresh`, a job that has nothing to resume from starts from scratch in any case.

    If the latest has the versions `before`, the save before it is taken, and nothing records that.
    With `frees`, archived saves that are set aside are deleted if the job needs their room.
    """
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
    start, passed = below or ((location, name), [])
    request = _Request(workspace, top, rank, fresh, before, frees)
    if is_uri(start[0]):
        return _resume_in_bucket(request, look(*start)[0])
    restored = _resume_in_folder(request, partial(look, *start), Path(source.resolve(start[0])))
    for each in passed:
        root = Path(source.resolve(each[0]))
        _clear_folder(request, partial(look, *each), root, is_fresh=not restored.path)
    return restored


class _Request(NamedTuple):
    workspace: Workspace
    top: Path  # the folder that was given
    rank: int | None
    fresh: bool
    before: frozenset[str]
    frees: bool

    def choice(self, state: RunState) -> Group:
        latest, here = state.history.latest, state.here
        if not latest or {row.id for row in latest} != self.before:
            return latest

        def is_candidate(row: Version) -> bool:
            return (row.restorable or row.id in here) and saved_before(row, latest[0])

        groups = resumable_groups(state.history.versions, is_candidate, here)
        return newest_group(each for each in groups if each[0].job == latest[0].job) or latest


def _resume_in_folder(request: _Request, look: _Look, root: Path) -> Restored:
    workspace, settings = request.workspace, request.workspace.settings
    has_moved, may_free = False, request.frees
    for _ in range(_LOOKS):
        exists = kind_at(LOCAL, str(root), follow=True) == "folder"
        with folder_lock(root, settings.lock_timeout) if exists else nullcontext() as lock:
            state, registry = _sure_state(request, look, locked=exists)
            if not (group := _choose(state, request)):
                _require_a_fresh_start(state, registry, fresh=request.fresh)
            path = path_of(root, group, request.rank) if group else None
            wanted = _to_fetch(state, group) if group else []
            if lock is None and group:
                prepare_folder(root, settings.archive)
                continue
            moves = plan_moves(state, group, wanted)
            if lock and has_changed(state, moves, wanted, request.top):
                continue
            if lock and (group or moves.out or state.run.scan.pointers):
                carry_out(state, moves, group, lock)
                has_moved |= bool(moves.out or moves.back)
            needs_room = may_free and bool(moves.out or state.run.scan.aside)
            needs_room = needs_room and lacks_room(state, wanted)
            if not (moves.back or needs_room):  # else it looks again at what is there then
                fetched, is_recorded = _start_from(state, registry, group, wanted, request, lock)
                if group:
                    fill_fixed_names(state, group, moves, root)
                break
        if needs_room:
            may_free = False
            make_room(load(scanned_again(state.run)), wanted)
    else:
        raise CkptflowError(f"{root} keeps changing. Is another job still saving into it?")
    has_news = fetched or has_moved or workspace.values_read or _has_new_arrivals(state)
    if is_recorded and has_news:
        catalog_if_possible(state.run)
    is_fallback = group != state.history.latest
    return Restored(state.run.name, path, fetched, chosen=group, is_fallback=is_fallback)


def _start_from(
    state: RunState,
    registry: Registry,
    group: Group,
    wanted: Sequence[Version],
    request: _Request,
    lock: FolderLock | None,
) -> tuple[list[Version], bool]:
    """What was fetched, and whether the archive was told."""
    run, fetched = state.run, []
    if not (group and lock):
        announce_fresh_start(state, registry)
        return [], bool(state.here) and _record(state, [], [])
    _say_choice(state, group, wanted)
    if wanted or is_misled(state, group):
        prepare_folder(lock.root, run.settings.archive)
        if wanted:  # first, since a repeat after a kill would find nothing to fetch
            restore_run_files(state, lock.root, request.top, group)
        fetched = fetch(state, wanted, lock.root, lock, "set aside")
        point_at(state, group, lock.root, redirect=True)
    if is_recorded := _record(state, group, fetched):
        _reopen(state, group)
    return fetched, is_recorded


def _record(state: RunState, group: Group, fetched: Sequence[Version]) -> bool:
    run = state.run
    return is_within_reach(run.settings.archive) and record_restore(
        state, run.scan.root, group, fetched
    )


def _clear_folder(request: _Request, look: _Look, root: Path, *, is_fresh: bool) -> None:
    """Of a start that was passed over. A script may look for saves in all of them."""
    for _ in range(_LOOKS if kind_at(LOCAL, str(root), follow=True) == "folder" else 0):
        with folder_lock(root, request.workspace.settings.lock_timeout) as lock:
            state, _ = _load(request.workspace, look, locked=True)
            moves = plan_moves(state, [])
            if not (is_fresh or state.history.latest):  # with one, an earlier start showed it bad
                moves = Moves([row for row in moves.out if row.is_bad or row.save.problems], [])
            if not has_changed(state, moves, [], request.top):
                return carry_out(state, moves, [], lock) if moves.out else None
    return None


def _sure_state(request: _Request, look: _Look, *, locked: bool) -> tuple[RunState, Registry]:
    state, registry = _load(request.workspace, look, locked=locked)
    record = is_within_reach(state.run.settings.archive) and state.run.name in registry.runs
    state = with_sure_choice(state, lambda now: now.history.latest, record=record)
    return with_sure_choice(
        state, request.choice, record=record
    ) if request.before else state, registry


def _reopen(state: RunState, group: Group) -> None:
    """Or `prune --finished` would clear a finished run that goes on."""
    if has_finished(state.history):
        with suppress(StoreError):
            once_for = [state.history.finished_at]
            state.ledger.log(state.run.workspace.event(RESUMED, group[0], once_for))


def _require_a_fresh_start(state: RunState, registry: Registry, *, fresh: bool) -> None:
    if not state.run.scan.saves:
        require_reachable_archive(state.run.workspace.settings.archive)
    if not fresh:
        refuse_a_fresh_start(state, registry)


def _resume_in_bucket(request: _Request, folder: RunFolder) -> Restored:
    """Nothing is written there, so what a folder would be given is an error or a warning."""
    workspace, root = request.workspace, folder.scan.root
    state, registry = _sure_state(request, lambda: (folder, ()), locked=False)
    if not (group := _choose(state, request)):
        _require_a_fresh_start(state, registry, fresh=request.fresh)
        announce_fresh_start(state, registry)
        return Restored(state.run.name, None)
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
    elif later := in_the_way(state.history, group, state.here):
        names = some(row.name for row in later)
        log.warning(
            f"Nothing is set aside in a bucket, so {names} stays. Give the trainer this URI."
        )
    if _record(state, group, []):
        _reopen(state, group)
        if workspace.values_read or _has_new_arrivals(state):
            catalog_if_possible(state.run)
    path, is_fallback = path_of(root, group, request.rank), group != state.history.latest
    return Restored(state.run.name, path, chosen=group, is_fallback=is_fallback)


def _less_than_a_run(workspace: Workspace, source: FileSource, location: str) -> RunScan | None:
    """One checkpoint, or a state file."""
    kind = kind_at(source, location, follow=True)
    options = scan_options(workspace.settings, nearest=True)
    scans = discover(location, options, source) if kind else []
    return next((scan for scan in scans if scan.saves and (scan.only or kind == "file")), None)


def _load(workspace: Workspace, look: _Look, *, locked: bool) -> tuple[RunState, Registry]:
    registry, folder = workspace.registry(), look()[0]
    run_name, named = _name(workspace, registry, folder)
    if locked and has_leftovers(folder.scan.root):
        with workspace.lock(run_name):
            put_back(Path(folder.scan.root))
        folder, _ = look()
    run = replace(Run.of(workspace, run_name, folder), wanted_name=named.wanted.get(run_name))
    return load(run), registry


def _choose(state: RunState, request: _Request) -> Group:
    group, here, rivals = request.choice(state), state.here, state.rivals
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
    in_sight = state.in_sight
    on_disk = [row for row in history.versions if row.id in in_sight]
    mixed = without_their_parts(history.versions, lambda row: row.restorable or row.id in here)
    whole = {row.name for row in on_disk if row.status == "complete" and row.id not in mixed}
    parts = [row for row in companions(history, group) if row.id not in here]
    parts = [row for row in parts if row.name not in whole or _is_newer_part(row, on_disk, absent)]
    best = trainers_best(history, group) if absent else []
    best = [row for row in best if row.id not in here]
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
    if group == history.latest:
        explain_choice(state.run, history, group, state.here, fetches=True)
    kind = "epoch" if first.save.step_kind == "epoch" else "step"
    step = "" if first.save.step is None else f" ({kind} {first.save.step})"
    why = "the newest save that can be resumed"
    if group != history.latest:
        why = f"the save before {history.latest[0].name}"
    elif any(f.kind == "rolled_back" and f.name == first.name for f in history.open_findings):
        why = "the save that the run was rolled back to"
    elif first.name in history.pointers:
        why = "the save that the pointer file names"
    archive = run.workspace.archive.uri()
    place = "in the bucket" if is_uri(run.scan.root) else "on disk"
    where = f"It is {place}, and {'also' if first.restorable else 'not yet'} in {archive}"
    where = f"It is {place} only" if run.in_place and not first.restorable else where
    where = f"It comes from {archive}" if first in wanted else where
    log.info(f"Resuming {run.name} from {first.name}{step}, {why}. {where}.")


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
    below = [scan for scan in scans if (scan.saves or scan.aside) and scan.root != root]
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
