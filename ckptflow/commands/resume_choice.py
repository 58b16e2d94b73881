"""Which save `resume` goes on from, what has to be fetched for it, and who is told."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ckptflow.archive.registry import Registry
from ckptflow.commands.stopping import stop_at_bad_saves
from ckptflow.errors import AccessDeniedError, CkptflowError, StoreError
from ckptflow.history.clearing import RESUMED
from ckptflow.history.in_the_way import saved_before
from ckptflow.history.selection import trainers_best, untied
from ckptflow.history.stall import has_finished
from ckptflow.lifecycle.explaining import explain_choice, warn_of_hidden_saves
from ckptflow.lifecycle.fetch import record_restore
from ckptflow.lifecycle.values import with_sure_choice
from ckptflow.lineage.grouping import is_regular
from ckptflow.log import log
from ckptflow.model.save import ranks_of
from ckptflow.model.starts import Launch, Start
from ckptflow.model.versions import Group, Version
from ckptflow.runs.loading import load
from ckptflow.runs.naming import name_runs
from ckptflow.runs.search import (
    RunFolder,
)
from ckptflow.runs.state import Run, RunState
from ckptflow.runs.workspace import Workspace
from ckptflow.sources.uris import is_uri
from ckptflow.text import some
from ckptflow.workdir.pruning import has_leftovers, put_back

Look = Callable[[], tuple[RunFolder, object]]


class Request(NamedTuple):
    workspace: Workspace
    top: Path  # the folder that was given
    rank: int | None
    fresh: bool
    before: frozenset[str]
    frees: bool
    launch: Launch

    def choice(self, state: RunState) -> Group:
        latest, here = state.history.latest, state.here
        if not latest or {row.id for row in latest} != self.before:
            return latest

        def is_candidate(row: Version) -> bool:
            return (row.restorable or row.id in here) and saved_before(row, latest[0])

        earlier = (s.to_resume(is_candidate, here) for s in reversed(state.history.saves))
        groups = [group for group in earlier if group and group[0].job == latest[0].job]
        return next((group for group in groups if not group[0].standing.is_left), latest)


def sure_state(request: Request, look: Look, *, locked: bool) -> tuple[RunState, Registry]:
    state, registry = load_folder(request.workspace, look, locked=locked)
    record = state.run.name in registry.runs
    state = with_sure_choice(state, lambda now: now.history.latest, record=record)
    if request.before:
        state = with_sure_choice(state, request.choice, record=record)
    return state, registry


def load_folder(workspace: Workspace, look: Look, *, locked: bool) -> tuple[RunState, Registry]:
    registry, folder = workspace.registry(), look()[0]
    run_name, named = _name(workspace, registry, folder)
    workspace.admit(run_name)
    if locked and has_leftovers(folder.scan.root):
        with workspace.lock(run_name):
            put_back(Path(folder.scan.root))
        folder, _ = look()
    run = replace(Run.of(workspace, run_name, folder), wanted_name=named.wanted.get(run_name))
    return load(run), registry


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


def refuse_a_tie(state: RunState) -> None:
    choice, here, run = state.history.choice, state.here, state.run
    if choice.rival:
        is_here = choice.rival.id in here and choice.group[0].id in here
        untied(choice, run.scan.root if is_here else run.name, run.settings.commands)


def choose(state: RunState, request: Request) -> Group:
    group, here, rivals = request.choice(state), state.here, state.history.rivals
    refuse_a_tie(state)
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


def to_fetch(state: RunState, group: Group) -> list[Version]:
    """A file such as `best.pt` comes along only if the folder has none."""
    here, in_sight, ranks = state.here, state.in_sight, ranks_of(group)
    names = {row.name for row in state.history.versions if row.id in in_sight}
    needed = [row for row in group if row.id not in here and (row in ranks or is_regular(row))]
    extras = [*group, *(trainers_best(state.history, group) if ranks[0] in needed else ())]
    extras = [v for v in extras if v.id not in here and v.name not in names and v not in needed]
    return [*needed, *extras]


def say_choice(state: RunState, group: Group, wanted: Sequence[Version]) -> None:
    run, first, history = state.run, group[0], state.history
    warn_of_hidden_saves(history, run.scan, state.archive)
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
    elif history.choice.why == "rollback":
        why = "the save that the run was rolled back to"
    elif first.name in history.pointers:
        why = "the save that the pointer file names"
    archive = run.workspace.archive.uri()
    place = "in the bucket" if is_uri(run.scan.root) else "on disk"
    where = f"It is {place}, and {'also' if first.restorable else 'not yet'} in {archive}"
    where = f"It is {place} only" if run.in_place and not first.restorable else where
    where = f"It comes from {archive}" if first in wanted else where
    log.info(f"Resuming {run.name} from {first.name}{step}, {why}. {where}.")


def record_choice(
    state: RunState, registry: Registry, launch: Launch, group: Group, fetched: Sequence[Version]
) -> Start | None:
    """A folder without a save or a name is left for the first pass to name, unless `exec` is it."""
    is_named = state.run.name in registry.runs or (state.run.folder and state.run.folder.name)
    if not (group or state.here or is_named or launch.by == "exec"):
        return None
    start = record_restore(state, fetched, launch, group)
    return start if isinstance(start, Start) else None


def reopen(state: RunState, group: Group) -> None:
    """Or `prune --finished` would clear a finished run that goes on."""
    if has_finished(state.history):
        with suppress(StoreError):
            once_for = [state.history.finished_at]
            state.ledger.log(state.run.workspace.event(RESUMED, group[0], once_for))


def has_new_arrivals(state: RunState) -> bool:
    """On record, they come before what the job saves next, whatever its node's clock says."""
    looked_at = state.run.scanned_at
    return any(v.first_seen == looked_at and v.status == "complete" for v in state.history.versions)
