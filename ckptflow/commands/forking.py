"""Gives the job of a fork its parent, wherever another run would start from scratch."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ckptflow.archive.records import ORIGINS
from ckptflow.commands.restore import restore
from ckptflow.commands.run_to_restore import run_to_restore
from ckptflow.commands.run_to_resume import Target
from ckptflow.errors import CkptflowError, UsageError
from ckptflow.log import log
from ckptflow.model.forks import Origin
from ckptflow.model.saves import missing_from, ranks_of
from ckptflow.model.versions import Group, known_saves
from ckptflow.pipeline.catalog import catalog_if_possible
from ckptflow.pipeline.fetch import Restored
from ckptflow.rules.selection import Selection
from ckptflow.runs.forks import origin_of, record_origin
from ckptflow.runs.loading import load
from ckptflow.runs.reporting import if_writable
from ckptflow.runs.saves import save_in
from ckptflow.runs.state import RunState
from ckptflow.sources.uris import is_uri, lies_in
from ckptflow.text import some
from ckptflow.workdir.copies import remove_parent
from ckptflow.workdir.names import PARENT

_LARGEST_CONFIG = 1 << 20


def has_gone_on(state: RunState) -> bool:
    """Whether the run has anything of its own that a job might go on from."""
    rows = (row for row in state.history.versions if row.status == "complete" and not row.is_bad)
    return any(row.checkpoint.looks_like_state for row in rows)


def settle_origin(given: Target, state: RunState, weights_only: bool) -> Origin | None:
    """The run's parent, on record and held. The same `--from` means the same save ever after."""
    workspace, run, origin = given.workspace, state.run, state.history.origin
    if given.parent is None or (origin and origin.given == given.parent and has_gone_on(state)):
        return origin
    if is_uri(given.root):
        raise UsageError("--from needs a folder: ckptflow writes no save into a bucket.")
    if run.node and given.takes_a_path is False:
        raise UsageError("With --node, --from needs {checkpoint} in the command.")
    with workspace.lock(run.name):  # all hosts must get the same, whatever `latest` is by then
        ledger = run.open_ledger()
        origin = ledger.newest(ORIGINS) or origin
        is_repeated = origin is not None and origin.given == given.parent
        parent, group, below = _find(given, origin if is_repeated else None)
        is_same = origin and origin.home == parent.ledger.home and group[0].id in origin.versions
        if origin and is_same and has_gone_on(state):
            return origin
        _refuse_another_history(given, state, parent, origin, bool(is_same))
        weights_only |= bool(origin and is_repeated and origin.weights_only)
        with workspace.lock(parent.run.name):
            parent = load(parent.run)
            group = parent.select(Selection(version=group[0].id))
            _require_fit(given, parent, group, weights_only)
            copies = group if given.takes_a_path is False else []
            origin = origin_of(parent, group, copies, weights_only)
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
    is_used = has_gone_on(state) or (not origin and known_saves(state.history.versions))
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
    workspace, is_in_sight = given.workspace, is_put_in_sight(given, origin)
    with if_writable():
        record_origin(workspace, state.ledger, origin)
    return restore(
        workspace,
        workspace.run_at(origin.home) or origin.run,
        Path(given.root, origin.below if is_in_sight else PARENT),
        _selection(origin),
        weights_only=origin.weights_only,
        force=not is_in_sight,
        rank=rank,
        copy=True,
        node=state.run.node,
    )


def announce_parent(state: RunState, origin: Origin) -> None:
    what = "the weights of " * origin.weights_only + str(origin)
    step = "" if origin.step is None else f" (step {origin.step})"
    log.info(f"Starting {state.run.name} from {what}{step}, since it has no good save of its own.")


def keep_parent_if_named(given: Target, state: RunState, origin: Origin, group: Group) -> None:
    """An adapter holds the path of its base, and cannot be loaded without it."""
    scan = state.run.scan
    files = (file for row in group for file in row.checkpoint.files if file.role == "config")
    for file in (each for each in files if (each.size or 0) <= _LARGEST_CONFIG):
        is_named = False
        with suppress(OSError), scan.source.open(scan.locate(file.path)) as opened:
            is_named = PARENT.encode() in opened.read()
        if is_named:
            try:
                bring_parent(given._replace(takes_a_path=True), state, origin, 0)
            except CkptflowError as error:  # the job may well do without
                log.warning(f"{file.path} refers to {origin}, which could not be fetched: {error}")
            return
    remove_parent(Path(given.root))
