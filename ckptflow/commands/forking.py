"""Gives the job of a fork its parent, wherever another run would start from scratch."""

from dataclasses import replace
from pathlib import Path

from ckptflow.archive.records import ORIGINS
from ckptflow.commands.run_to_restore import run_to_restore
from ckptflow.commands.run_to_resume import Target
from ckptflow.errors import CkptflowError, UsageError
from ckptflow.formats.common.start_names import is_named_like_a_start
from ckptflow.log import log
from ckptflow.model.forks import Origin
from ckptflow.model.saves import missing_from, ranks_of
from ckptflow.model.versions import Group, Version, known_saves
from ckptflow.pipeline.catalog import catalog_if_possible
from ckptflow.pipeline.fetch import Restored, fetch, prepare_for
from ckptflow.pipeline.pointers import point_at
from ckptflow.pipeline.run_files import restore_run_files
from ckptflow.pipeline.setting_aside import Moves, fill_fixed_names
from ckptflow.rules.in_the_way import written_with
from ckptflow.rules.selection import Selection
from ckptflow.runs.disk_only import path_of
from ckptflow.runs.forks import origin_of, record_origin
from ckptflow.runs.loading import load
from ckptflow.runs.reporting import bind_folder, if_writable
from ckptflow.runs.saves import save_in
from ckptflow.runs.state import Run, RunState
from ckptflow.sources.base import kind_at
from ckptflow.sources.locations import LOCAL
from ckptflow.sources.uris import is_uri, lies_in
from ckptflow.text import some
from ckptflow.workdir.locking import folder_lock
from ckptflow.workdir.names import PARENT


def has_gone_on(state: RunState) -> bool:
    """Whether the run has a save of its own that a job might go on from."""
    return any(not row.is_copy for row in _sound_saves(state))


def _sound_saves(state: RunState) -> list[Version]:
    rows = known_saves(state.history.versions)
    return [row for row in rows if row.status == "complete" and not row.is_bad]


def settle_origin(given: Target, state: RunState, weights_only: bool) -> Origin | None:
    """The parent that `--from` gave the run. The same words mean the same save ever after."""
    workspace, run, origin = given.workspace, state.run, state.history.origin
    if given.parent is None or (origin and origin.given == given.parent and has_gone_on(state)):
        return origin if origin and origin.given else None
    if is_uri(given.root):
        raise UsageError("--from needs a folder: ckptflow writes no save into a bucket.")
    if run.node and given.takes_a_path is False:
        raise UsageError("With --node, --from needs {checkpoint} in the command.")
    with workspace.lock(run.name):  # all hosts must get the same, whatever `latest` is by then
        ledger = run.open_ledger()
        origin = ledger.newest(ORIGINS) or origin
        known = origin if origin and origin.given == given.parent else None
        parent, group, below = _find(given, known)
        is_same = origin and origin.home == parent.ledger.home and group[0].id in origin.versions
        if origin and is_same and has_gone_on(state):
            return origin if origin.given else None
        _refuse_another_history(given, state, parent, origin, bool(is_same))
        weights_only |= bool(known and known.weights_only)
        with workspace.lock(parent.run.name):
            parent = load(parent.run)
            group = parent.select(Selection(version=group[0].id))
            _require_fit(given, parent, group, weights_only)
            rows = [*group, *(() if weights_only else written_with(parent.history, group))]
            is_in_sight = given.takes_a_path is False or (is_same and origin and origin.copies)
            origin = origin_of(parent, rows, rows if is_in_sight else [], weights_only)
            origin = replace(origin, given=given.parent, below=below)
            record_origin(workspace, ledger, origin)
    catalog_if_possible(parent.run)
    return origin


def _find(given: Target, known: Origin | None) -> tuple[RunState, Group, str]:
    workspace = given.workspace
    if known:
        name, selection = workspace.run_at(known.home) or known.run, _selection(known)
    else:
        name, selection = save_in(workspace.require_archive(), given.parent or "", Selection())
        if not selection.is_given:
            raise UsageError(f"--from needs a save, such as {name}@latest or {name}@STEP.")
    state, group, below = run_to_restore(workspace, name, selection, record=True)
    start = next(each for each in state.history.starts if each.id == group[0].start)
    if start.is_launch and lies_in(folder := group[0].presence[0].place.path, start.place.path):
        below = folder[len(start.place.path) + 1 :] or below
    return state, group, known.below if known else below


def _selection(origin: Origin) -> Selection:
    return Selection(version=origin.versions[0])


def _refuse_another_history(
    given: Target, state: RunState, parent: RunState, origin: Origin | None, is_same: bool
) -> None:
    name, commands = state.run.name, given.workspace.settings.commands
    if parent.ledger.home == state.ledger.home:
        raise UsageError(
            f"A fork needs a folder and a --name of its own. To take {name} itself back: "
            f"{commands.line('rollback', given.parent)}"
        )
    is_used = _sound_saves(state) or (not origin and known_saves(state.history.versions))
    if is_used and not is_same:
        began = f"began from {origin}" if origin else "is no fork"
        raise UsageError(
            f"{name} has saves already, and {began}. To go on with it, leave --from out. To fork "
            f"{given.parent}, give another folder and --name."
        )


def _require_fit(given: Target, parent: RunState, group: Group, weights_only: bool) -> None:
    first, commands = group[0], given.workspace.settings.commands
    if first.is_unknown or first.damaged:
        why = "is damaged in the archive" if first.damaged else "is no save that ckptflow knows"
        raise CkptflowError(f"{given.parent} {why}, so no fork can start from it.")
    if first.is_bad:
        accept = commands.hint("accept", parent.run.name, checkpoint=first.name)
        raise CkptflowError(
            f"{first.name} of {parent.run.name} is bad ({first.diagnosis.reason}). Choose another "
            f"save, or first run {accept}."
        )
    lacks = missing_from(group)
    if not weights_only and (lacks or not all(row.can_resume for row in ranks_of(group))):
        cause = f"lacks {some(lacks)}" if lacks else "holds weights only"
        raise CkptflowError(
            f"{first.name} of {parent.run.name} {cause}. To start from it, give --weights-only.",
            way_on="--weights-only",
        )


def is_put_in_sight(given: Target, origin: Origin) -> bool:
    """A job that is given a path gets it where no trainer takes it for a save of its own."""
    return bool(origin.copies) if given.takes_a_path is None else not given.takes_a_path


def bring_parent(given: Target, state: RunState, origin: Origin, rank: int | None) -> Restored:
    """Into the job's folder. Unless it is out of sight there, the folder must not be locked."""
    what = "the weights of " * origin.weights_only + str(origin)
    step = "" if origin.step is None else f" (step {origin.step})"
    log.info(f"Starting {state.run.name} from {what}{step}, since it has no good save of its own.")
    with if_writable():
        record_origin(given.workspace, state.ledger, origin)
    if not is_put_in_sight(given, origin):
        return _copy(state.run, origin, Path(given.root, PARENT), "", rank)
    restored = _copy(state.run, origin, Path(given.root), origin.below, rank)
    if is_named_like_a_start(origin.below):  # as if the fork's first start had made that folder
        bind_folder(state.run, given.place_of(origin.below))
    return restored


def keep_parents_weights(given: Target, state: RunState, origin: Origin) -> None:
    """A save may hold the path that its job was given, as an adapter does that of its base."""
    top = Path(given.root, PARENT)
    if not (origin.copies or kind_at(LOCAL, str(top / origin.name))):
        try:
            _copy(state.run, replace(origin, weights_only=True), top, "", 0)
        except CkptflowError as error:  # the job may well do without
            log.warning(f"The parent, {origin}, could not be put into {top}: {error}")


def _copy(fork: Run, origin: Origin, folder: Path, below: str, rank: int | None) -> Restored:
    """The folder gets what it would get if the parent's own run resumed there."""
    workspace, name = fork.workspace, fork.workspace.run_at(origin.home) or origin.run
    state = load(Run.of(workspace, name))
    group = state.select(_selection(origin))
    rows = [*group, *filter(None, map(state.history.version, origin.versions))]
    top = prepare_for(state, group, folder)
    root = prepare_for(state, group, top / below)
    with folder_lock(root, workspace.settings.lock_timeout) as lock:
        only = origin.weights_only
        fetched = fetch(state, rows, root, lock, "set aside", weights_only=only, host=fork.node)
        restore_run_files(state, root, top, group)
        if not only:
            point_at(state, group, root, redirect=True)
        fill_fixed_names(state, group, Moves([], []), root)
    return Restored(name, path_of(root, group, rank), fetched, chosen=group)
