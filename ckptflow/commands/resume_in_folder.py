"""Makes a run folder ready for its job.

All the ranks of a job may call it at once. They decide one after the other, under the folder's
lock, so the first restores and the others find its work done.
"""

from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path

from ckptflow.archive.registry import Registry
from ckptflow.commands.fresh_start import (
    announce_fresh_start,
    refuse_a_fresh_start,
)
from ckptflow.commands.resume_choice import (
    Look,
    Request,
    choose,
    has_new_arrivals,
    load_folder,
    record_choice,
    reopen,
    say_choice,
    sure_state,
    to_fetch,
)
from ckptflow.errors import CkptflowError
from ckptflow.lifecycle.catalog import catalog_if_possible
from ckptflow.lifecycle.fetch import Restored, fetch, prepare_for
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
from ckptflow.model.starts import Start
from ckptflow.model.versions import Group, Version
from ckptflow.runs.disk_only import path_of
from ckptflow.runs.loading import load, scanned_again
from ckptflow.runs.state import RunState
from ckptflow.sources.base import kind_at
from ckptflow.sources.locations import LOCAL
from ckptflow.workdir.locking import FolderLock, folder_lock
from ckptflow.workdir.moving import prepare_folder

_LOOKS = 7


def resume_in_folder(request: Request, look: Look, root: Path) -> Restored:
    workspace, settings = request.workspace, request.workspace.settings
    has_moved, may_free = False, request.frees
    for _ in range(_LOOKS):
        exists = kind_at(LOCAL, str(root), follow=True) == "folder"
        with folder_lock(root, settings.lock_timeout) if exists else nullcontext() as lock:
            state, registry = sure_state(request, look, locked=exists)
            if not ((group := choose(state, request)) or request.fresh):
                refuse_a_fresh_start(state, registry)
            path = path_of(root, group, request.rank) if group else None
            wanted = to_fetch(state, group) if group else []
            if lock is None and group:
                prepare_for(state, group, root)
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
                fetched, start = _start_from(state, registry, group, wanted, request, lock)
                if group:
                    fill_fixed_names(state, group, moves, root)
                break
        if needs_room:
            may_free = False
            make_room(load(scanned_again(state.run)), wanted)
    else:
        raise CkptflowError(f"{root} keeps changing. Is another job still saving into it?")
    has_news = fetched or has_moved or workspace.values_read or has_new_arrivals(state)
    if start and has_news:
        catalog_if_possible(state.run)
    is_fallback = group != state.history.latest
    return Restored(
        state.run.name, path, fetched, chosen=group, is_fallback=is_fallback, start=start
    )


def _start_from(
    state: RunState,
    registry: Registry,
    group: Group,
    wanted: Sequence[Version],
    request: Request,
    lock: FolderLock | None,
) -> tuple[list[Version], Start | None]:
    """What was fetched, and the start if the archive was told."""
    run, fetched = state.run, []
    if not (group and lock):
        announce_fresh_start(state, registry)
        return [], record_choice(state, registry, request.launch, [], [])
    say_choice(state, group, wanted)
    if wanted or is_misled(state, group):
        prepare_folder(lock.root, run.settings.archive)
        if wanted:  # first, since a repeat after a kill would find nothing to fetch
            restore_run_files(state, lock.root, request.top, group)
        fetched = fetch(state, wanted, lock.root, lock, "set aside")
        point_at(state, group, lock.root, redirect=True)
    if start := record_choice(state, registry, request.launch, group, fetched):
        reopen(state, group)
    return fetched, start


def clear_folder(request: Request, look: Look, root: Path, *, is_fresh: bool) -> None:
    """Of a start that was passed over. A script may look for saves in all of them."""
    for _ in range(_LOOKS if kind_at(LOCAL, str(root), follow=True) == "folder" else 0):
        with folder_lock(root, request.workspace.settings.lock_timeout) as lock:
            state, _ = load_folder(request.workspace, look, locked=True)
            moves = plan_moves(state, [])
            if not (is_fresh or state.history.latest):  # with one, an earlier start showed it bad
                moves = Moves([row for row in moves.out if row.is_bad or row.save.problems], [])
            if not has_changed(state, moves, [], request.top):
                return carry_out(state, moves, [], lock) if moves.out else None
    return None
