"""Makes one folder ready for the job that is about to start in it."""

import time
from collections.abc import Container, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from ckptflow.archive.registry import Registry
from ckptflow.commands.choosing import (
    choose,
    latest_but,
    say_choice,
    stop_at_bad_saves,
    to_fetch,
    with_weights_alone,
)
from ckptflow.commands.forking import (
    bring_parent,
    has_gone_on,
    is_put_in_sight,
    keep_parents_weights,
    settle_origin,
)
from ckptflow.commands.fresh_start import (
    announce_fresh_start,
    refuse_a_fresh_start,
    refuse_another_runs_folder,
)
from ckptflow.commands.run_to_resume import Meant, Target
from ckptflow.errors import CkptflowError, StoreError
from ckptflow.formats.common.start_names import is_hpc_name
from ckptflow.lineage.unknown_files import current_state
from ckptflow.log import log
from ckptflow.model.command_lines import folder_for_a_copy, quoted
from ckptflow.model.forks import Origin
from ckptflow.model.starts import Launch, Start
from ckptflow.model.versions import Group, Version, known_saves
from ckptflow.pipeline.catalog import catalog_if_possible
from ckptflow.pipeline.fetch import Restored, fetch, prepare_for
from ckptflow.pipeline.making_room import lacks_room, make_room
from ckptflow.pipeline.pointers import is_misled, point_at
from ckptflow.pipeline.run_files import restore_run_files
from ckptflow.pipeline.setting_aside import (
    Moves,
    carry_out,
    fill_fixed_names,
    has_changed,
    plan_moves,
)
from ckptflow.pipeline.unknown_files import (
    names_in,
    restore_unknown_files,
    say_unchecked,
)
from ckptflow.pipeline.values import read_until_sure
from ckptflow.rules.finishing import RESUMED, has_finished
from ckptflow.rules.in_the_way import in_the_way
from ckptflow.runs.disk_only import path_of
from ckptflow.runs.loading import load, scanned_again
from ckptflow.runs.locating import Below
from ckptflow.runs.reporting import if_writable, record_restore
from ckptflow.runs.search import scan_options
from ckptflow.runs.state import Run, RunState
from ckptflow.scan.discovery import discover
from ckptflow.scan.result import RunScan
from ckptflow.sources.base import kind_at
from ckptflow.sources.locations import path_in
from ckptflow.sources.uris import is_uri
from ckptflow.text import some
from ckptflow.workdir.copies import forget_copies
from ckptflow.workdir.locking import FolderLock, folder_lock
from ckptflow.workdir.moving import prepare_folder
from ckptflow.workdir.pruning import has_leftovers, put_back

_LOOKS = 7


class ParentIsMissingError(CkptflowError):
    """It has to be copied into the folder, for a job that looks for its saves by itself."""

    def __init__(self, state: RunState, origin: Origin) -> None:
        super().__init__(
            f"{state.run.name} starts from {origin}, but its copy in {state.run.scan.root} is no "
            "save to resume from. Put {checkpoint} into the command, so that it is given the path."
        )
        self.state, self.origin = state, origin


def is_folder(given: Target, path: str) -> bool:
    return kind_at(given.source, given.place_of(path), follow=True) == "folder"


def locked(given: Target, path: str) -> AbstractContextManager[FolderLock | None]:
    if is_uri(given.root) or not is_folder(given, path):
        return nullcontext()
    return folder_lock(Path(given.place_of(path)), given.workspace.settings.lock_timeout)


def scan_below(given: Target, path: str) -> list[RunScan]:
    location = given.place_of(path) if path else given.location
    options = scan_options(given.workspace.settings, nearest=True)
    exists = kind_at(given.source, location, follow=True)
    return discover(location, options, given.source) if exists else []


def _load(given: Target, folder: Below, lock: FolderLock | None) -> RunState:
    workspace = given.workspace
    if lock and has_leftovers(str(lock.root)):
        with workspace.lock(folder.run):
            put_back(lock.root)
    return load(
        Run.of(workspace, folder.run, given.folder(folder.path, scan_below(given, folder.path)))
    )


@dataclass
class Resume:
    """Makes the folder that was located ready for its job."""

    given: Target
    meant: Meant
    registry: Registry
    launch: Launch
    folder: Below
    stale: Container[str]  # the runs whose unknown files lie in another run by now
    rank: int | None = None
    fresh: bool = False
    weights_only: bool = False
    before: frozenset[str] = frozenset()
    is_beside: bool = False  # the job goes on from another run's save, and gets this one's too
    refuses_unknown_files: bool = False  # its command needs a save's path
    origin: Origin | None = None
    has_waited: bool = False
    has_moved: bool = False
    has_made_room: bool = False
    needs_room: tuple[Run, Sequence[Version]] | None = None  # for these saves

    def look_until_ready(self) -> Restored:
        folder = self.folder
        for _ in range(_LOOKS):
            if self.needs_room and not self.has_made_room:  # which takes the folder's lock itself
                make_room(load(scanned_again(self.needs_room[0])), self.needs_room[1])
                self.has_made_room = True
            with locked(self.given, folder.path) as lock:
                if restored := self.attempt(self._load(lock), lock):
                    return restored
        root = self.given.place_of(folder.path)
        raise CkptflowError(f"{root} keeps changing. Is another job still saving into it?")

    def attempt(self, state: RunState, lock: FolderLock | None) -> Restored | None:
        """None if the folder has to be looked at again."""
        run, root = state.run, state.run.scan.root
        if state.only_has_to_rest and not (self.has_waited or is_uri(root)):
            self.has_waited = True
            time.sleep(run.settings.timers.quiet)
            return None
        state, group = self.choose(state)
        unknown = current_state(state.history, state.archive, state.disk, group)
        unknown = None if run.name in self.stale else unknown
        path = path_of(root if is_uri(root) else Path(root), group, self.rank) if group else None
        if not (self.origin or self.is_beside):
            self.origin = settle_origin(self.given, state, self.weights_only)
        origin = self.origin
        if not (group or self.is_beside):
            path = self._without_a_save(state, unknown)
        if origin and not path and is_put_in_sight(self.given, origin):
            raise ParentIsMissingError(state, origin)
        wanted = self._to_fetch(state, group) if group else []
        lacking = [unknown] if unknown and unknown.id not in state.here else []
        fetched: list[Version] | None = []
        later = []
        if is_uri(root):
            later = _leave_the_bucket(state, group, wanted) if group else []
        elif lock:
            fetched = self._make_ready(state, group, wanted, lock)
            if fetched is not None and lacking:
                fetched += restore_unknown_files(state, lacking[0], lock, Path(self.given.root))
        elif group or lacking:
            prepare_for(state, group or lacking, Path(root))
            return None
        if fetched is None:
            return None
        if origin and not path:
            parent = bring_parent(self.given, state, origin, self.rank)
            start = self._record(state, [], fetched)
            catalog_if_possible(replace(run, folder=None))
            return Restored(run.name, parent.path, fetched, chosen=parent.chosen, start=start)
        if origin and lock:
            keep_parents_weights(self.given, state, origin)
        elif lock and not (path or state.here):
            forget_copies(lock.root)
        if unknown and (unknown.stored or unknown.checkpoint.looks_like_state):
            say_unchecked(state, unknown)
        elif not (group or path or self.is_beside):
            announce_fresh_start(state, self.meant.registry)
        start = self._record(
            state, group or ([unknown] if unknown and unknown.stored else []), fetched
        )
        is_fallback = bool(self.before) and not (group and group[0] in state.history.latest)
        return Restored(run.name, path, fetched, None, group, is_fallback, later, start)

    def _load(self, lock: FolderLock | None) -> RunState:
        return _load(self.given, self.folder, lock)

    def _to_fetch(self, state: RunState, group: Group) -> list[Version]:
        return to_fetch(state, group)

    def choose(self, state: RunState) -> tuple[RunState, Group]:
        record = state.run.name in self.registry.runs
        for before in sorted({frozenset(), self.before}, key=len):
            choice = partial(latest_but, before=before)
            state = read_until_sure(state, choice, record=record)
        group = choose(state, self.before)
        if self.is_beside and group and is_hpc_name(group[0].name):
            return state, []  # Lightning would prefer it to the later save
        # What a save of weights lacks may well lie in the unknown files.
        unknown = current_state(state.history, state.archive, state.disk, [])
        has_more = self.is_beside or (unknown and not self.given.needs_a_path and not self.fresh)
        # With `--from`, that flag is about the parent, whose copy is all that a fork has at first.
        origin, wants_weights = state.history.origin, self.weights_only and not self.given.parent
        may_do = origin and origin.given and origin.weights_only and not has_gone_on(state)
        if wants_weights or ((has_more or may_do or self.weights_only) and not group):
            state = read_until_sure(state, lambda s: with_weights_alone(s, group), record=record)
            group = with_weights_alone(state, group)
        return state, group

    def _without_a_save(self, state: RunState, unknown: Version | None) -> Path | str | None:
        """The folder, if it has unknown files to go on from. Raises unless the job may start."""
        if self.fresh:
            return None
        if self.origin and known_saves(state.history.versions) and not has_gone_on(state):
            stop_at_bad_saves(state, state.history.versions, str(self.origin))  # a step back
        else:
            refuse_a_fresh_start(state, self.meant.registry, self.meant.others)
        others = (v for _, view in self.meant.places for v in view.history.versions if v.is_unknown)
        rows = [*([unknown] if unknown else []), *others]
        if not any(row.stored for row in rows):
            refuse_another_runs_folder(state, self.meant.registry)
        if not (likely := [row for row in rows if row.checkpoint.looks_like_state]):
            return None
        if self.refuses_unknown_files:
            raise CkptflowError(
                f"{self.given.root} has no save that ckptflow could name to the command, only "
                f"{names_in(likely[0])}. Set `patterns` in the config for your trainer's names, "
                "let it look for its state by itself or, to start from scratch, give --fresh.",
                way_on="--fresh",
            )
        return path_in(self.given.root)

    def _make_ready(
        self, state: RunState, group: Group, wanted: Sequence[Version], lock: FolderLock
    ) -> list[Version] | None:
        """What was fetched, or None if it is not ready yet."""
        run, top, moves = state.run, Path(self.given.root), plan_moves(state, group, wanted)
        if has_changed(state, moves, wanted, top):
            return None
        if group or moves.out or run.scan.pointers:
            carry_out(state, moves, group, lock)
            self.has_moved |= bool(moves.out or moves.back)
        may_free = self.launch.by == "exec" and not self.needs_room
        if may_free and (moves.out or run.scan.aside) and lacks_room(state, wanted):
            self.needs_room = run, wanted
            return None
        if moves.back or not group:
            return None if moves.back else []
        say_choice(state, group, wanted, moves.out, self.before)
        fetched = []
        if not wanted and _has_run_elsewhere(state):
            restore_run_files(state, lock.root, top, group, renew=True)
        if wanted or is_misled(state, group):
            prepare_folder(lock.root, run.settings.archive)
            if wanted:  # first, since a repeat after a kill would find nothing to fetch
                restore_run_files(state, lock.root, top, group, renew=bool(state.here))
            fetched = fetch(state, wanted, lock.root, lock, "set aside")
            point_at(state, group, lock.root, redirect=True)
        fill_fixed_names(state, group, moves, lock.root)
        return fetched

    def _record(self, state: RunState, group: Group, fetched: Sequence[Version]) -> Start | None:
        """A folder without a save or a name is left for the first pass to name."""
        run, start = state.run, None
        if group or state.here or run.name in self.registry.runs:
            # A new folder below the given one continues only the run that was chosen.
            top = run.scan.root if self.is_beside else self.given.root
            with if_writable():
                start = record_restore(state, fetched, self.launch, group, top=top)
        if start is None:
            return None
        if group and has_finished(state.history):  # or `prune --finished` would clear it
            with suppress(StoreError):
                state.ledger.log(
                    run.workspace.event(RESUMED, group[0], [state.history.finished_at])
                )
        if fetched or self.has_moved or run.workspace.values_read or has_new_arrivals(state):
            catalog_if_possible(run)
        return start


def _has_run_elsewhere(state: RunState) -> bool:
    """Since this folder's last start. Its job may have changed files that are in no save."""
    writers = [start.writer for start in state.history.starts if start.writer]
    return bool(
        writers and state.disk and state.disk.report and state.disk.report.writer != writers[-1]
    )


def has_new_arrivals(state: RunState) -> bool:
    """On record, they come before what the job saves next, whatever its node's clock says."""
    looked_at = state.run.scanned_at
    return any(v.first_seen == looked_at and v.status == "complete" for v in state.history.versions)


def _leave_the_bucket(state: RunState, group: Group, wanted: Sequence[Version]) -> list[str]:
    """What a folder would be given is an error or a warning. Returns the whole saves in the way."""
    name, scan, commands = state.run.name, state.run.scan, state.run.settings.commands
    if wanted:
        fetching = commands.hint("restore", name, copy=True, to=folder_for_a_copy(name))
        raise CkptflowError(
            f"{name} goes on from {group[0].name}, but {scan.root} lacks "
            f"{some(row.name for row in wanted)} as the archive has it, and ckptflow writes no "
            f"save into a bucket. Run {fetching} and upload that folder there, or resume "
            f"in a folder with --name {quoted(name)}."
        )
    say_choice(state, group, wanted)
    later = in_the_way(state.history, group, state.here)
    if scan.pointers and is_misled(state, group):
        pointers = some(pointer.path for pointer in scan.pointers)
        log.warning(f"{pointers} in {scan.root} may name another save. Give the trainer this URI.")
    elif later:
        names = some(row.name for row in later)
        log.warning(
            f"Nothing is set aside in a bucket, so {names} stays. Give the trainer this URI."
        )
    return [row.name for row in later if row.can_resume or row.is_bad]


def clear_folder(given: Target, folder: Below, restored: Restored) -> None:
    """One that was passed over. A script may look for saves in all of a job's folders."""
    for _ in range(_LOOKS):
        with locked(given, folder.path) as lock:
            if lock is None:
                return
            state = _load(given, folder, lock)
            history, rows = state.history, plan_moves(state, []).out
            chosen = [row for each in restored.chosen if (row := history.version(each.id))]
            if chosen and folder.run == restored.run:
                rows = plan_moves(state, chosen).out
            elif restored.chosen and (not history.latest or not folder.path):
                rows = [v for v in rows if v.is_bad or v.checkpoint.problems or is_hpc_name(v.name)]
            if not has_changed(state, moves := Moves(rows, []), [], Path(given.root)):
                if rows:
                    carry_out(state, moves, [], lock)
                return
