"""For job scripts: the path to resume from, restored first if the archive is ahead of the disk.

All the ranks of a job may call it at once. They decide one after the other, under the folder's
lock, so the first restores and the others find its work done.
"""

from dataclasses import replace
from functools import partial
from pathlib import Path

from ckptflow.archive.registry import Registry
from ckptflow.commands import nodes
from ckptflow.commands.choosing import (
    put_on_record,
    stop_at_bad_saves,
)
from ckptflow.commands.forking import bring_parent
from ckptflow.commands.latest import latest, warn_of_odd_keys
from ckptflow.commands.readying import (
    ParentIsMissingError,
    Resume,
    clear_folder,
    has_new_arrivals,
    is_folder,
    locked,
    scan_below,
)
from ckptflow.commands.run_to_resume import Meant, Target, run_to_resume
from ckptflow.errors import AccessDeniedError, UsageError
from ckptflow.log import log
from ckptflow.model.nodes import Node
from ckptflow.model.starts import Launch
from ckptflow.pipeline.fetch import Restored
from ckptflow.pipeline.unknown_files import (
    stale_states,
)
from ckptflow.runs.joining import await_a_folder
from ckptflow.runs.naming import name_runs
from ckptflow.runs.search import require_usable, say_notes
from ckptflow.runs.workspace import Workspace
from ckptflow.sources.base import kind_at
from ckptflow.sources.locations import open_source
from ckptflow.sources.uris import as_location, is_uri
from ckptflow.stores.mounts import require_mounted
from ckptflow.workdir.pruning import has_leftovers


def resume(
    workspace: Workspace,
    location: str,
    name: str | None = None,
    rank: int | None = None,
    *,
    fresh: bool = False,
    weights_only: bool = False,
    finds_its_saves: bool | None = None,
    node: Node | None = None,
    before: frozenset[str] = frozenset(),
    launch: Launch | None = None,
    parent: str | None = None,
    takes_a_path: bool | None = None,
) -> Restored:
    """With `fresh`, a job that has nothing to resume from starts from scratch in any case.

    If the latest has the versions `before`, the save before it is taken, and nothing records that.
    For `exec`, archived saves that are set aside are deleted if the job needs their room.
    `finds_its_saves` says whether the job looks for them by itself, if its command is known.
    With the save `parent`, a new run is a fork of it.
    """
    require_usable(name)
    launch = launch or Launch("resume", workspace.now())
    if not is_uri(location := as_location(location)):
        require_mounted(Path(location))
    workspace.require_folders()
    source = open_source(location, workspace.settings)
    given = Target(workspace, source, location, name, not finds_its_saves, parent, takes_a_path)
    if node:
        return nodes.resume(given, node, launch, rank, fresh, weights_only, before)
    ready = partial(_resume, given, launch, rank, fresh, weights_only, before, finds_its_saves)
    try:
        return ready()
    except ParentIsMissingError as missing:
        bring_parent(given, missing.state, missing.origin, rank)
    return ready()


def _resume(
    given: Target,
    launch: Launch,
    rank: int | None,
    fresh: bool,
    weights_only: bool,
    before: frozenset[str],
    finds_its_saves: bool | None,
) -> Restored:
    workspace, location = given.workspace, given.location
    with locked(given, "") as lock:
        scans = scan_below(given, "")
        if part := next(
            (s for s in scans if s.checkpoints and (s.only or not is_folder(given, ""))), None
        ):
            log.warning(
                f"{location} is no run's folder, so nothing else was looked at or restored. For "
                f"that, name the folder that the trainer saves into, such as {part.root}."
            )
            return Restored(part.name, latest(location, workspace.settings, rank))
        if kind_at(given.source, location, follow=True) not in (None, "folder"):
            raise UsageError(
                f"{location} is not a folder. Name the folder that the trainer saves into."
            )
        warn_of_odd_keys(given.source, location)
        say_notes(scans)
        meant = run_to_resume(given, scans, fresh=fresh, is_exec=launch.by == "exec")
        folder, view = meant.located.folder, meant.located.views[0]
        assert view.state
        workspace.admit(folder.run)  # before anything is changed
        registry = _record_the_run(given, meant)
        stale = stale_states([(folder, view), *meant.places])
        job = Resume(
            given, meant, registry, launch, folder, stale, rank, fresh, weights_only, before
        )
        job.refuses_unknown_files = finds_its_saves is False
        is_loaded = view.folder == folder and not (folder.path or has_leftovers(given.root))
        restored = job.attempt(view.state, lock) if is_loaded else None
    restored = restored or job.look_until_ready()
    for each in meant.located.passed:
        clear_folder(given, each, restored)
    beside = Launch("resume" if launch.by == "exec" else launch.by, launch.started_at)
    for place, _ in meant.places:
        also = Resume(
            given, meant, registry, beside, place, stale, is_beside=True
        ).look_until_ready()
        restored = replace(restored, checkpoints=[*restored.checkpoints, *also.checkpoints])
    return restored


def _record_the_run(given: Target, meant: Meant) -> Registry:
    """Its name, so that later passes need none, and what its other folders hold."""
    workspace, located, registry = given.workspace, meant.located, meant.registry
    for run, view in located.later:
        assert view.state
        stop_at_bad_saves(view.state, run.saves, located.folder.path)
    views = (
        view for view in located.views if view.here or view.folder.path in ("", located.folder.path)
    )
    folders = [view.state.run.folder for view in views if view.state and view.state.run.folder]
    try:
        if meant.top or any(folder.name for folder in folders):
            _, registry = name_runs(workspace, registry, folders, record=True)
        if meant.top:
            await_a_folder(workspace, registry, located.folder.run, meant.top)
    except AccessDeniedError as error:
        log.info(f"The archive was not told of this folder: {error}")
    # Or their saves would be taken for those of the start that is about to be recorded.
    for state in (view.state for view in located.views if view.folder != located.folder):
        if state and has_new_arrivals(state):
            put_on_record(state)
    return registry
