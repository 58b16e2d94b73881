"""For job scripts: the path to resume from, restored first if the archive is ahead of the disk."""

import os
from dataclasses import replace
from functools import partial
from pathlib import Path

from ckptflow.commands.below import start_to_resume
from ckptflow.commands.fresh_start import announce_fresh_start, refuse_a_fresh_start
from ckptflow.commands.latest import latest, warn_of_odd_keys
from ckptflow.commands.resume_choice import (
    Request,
    choose,
    has_new_arrivals,
    record_choice,
    reopen,
    say_choice,
    sure_state,
    to_fetch,
)
from ckptflow.commands.resume_in_folder import clear_folder, resume_in_folder
from ckptflow.errors import CkptflowError, UsageError
from ckptflow.history.in_the_way import in_the_way
from ckptflow.lifecycle.catalog import catalog_if_possible
from ckptflow.lifecycle.fetch import Restored
from ckptflow.lifecycle.pointers import is_misled
from ckptflow.log import log
from ckptflow.model.command_lines import folder_for_a_copy, quoted
from ckptflow.model.nodes import Node
from ckptflow.model.starts import Launch
from ckptflow.runs.disk_only import path_of
from ckptflow.runs.search import (
    RunFolder,
    empty_scan,
    folder_of,
    require_usable,
    scan_options,
)
from ckptflow.runs.workspace import Workspace
from ckptflow.scan.discovery import discover
from ckptflow.scan.result import RunScan
from ckptflow.sources.base import FileSource, kind_at
from ckptflow.sources.locations import open_source
from ckptflow.sources.uris import as_location, is_uri
from ckptflow.stores.mounts import require_mounted
from ckptflow.text import some


def resume(
    workspace: Workspace,
    location: str,
    name: str | None = None,
    rank: int | None = None,
    *,
    fresh: bool = False,
    node: Node | None = None,
    before: frozenset[str] = frozenset(),
    launch: Launch | None = None,
) -> Restored:
    """With `fresh`, a job that has nothing to resume from starts from scratch in any case.

    If the latest has the versions `before`, the save before it is taken, and nothing records that.
    For `exec`, archived saves that are set aside are deleted if the job needs their room.
    """
    require_usable(name)
    launch = launch or Launch("resume", workspace.now())
    if not is_uri(location := as_location(location)):
        require_mounted(Path(location))
    workspace.require_folders()
    if node:
        from ckptflow.commands import nodes

        return nodes.resume(workspace, location, name, node, launch, rank, fresh=fresh)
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
    below = start_to_resume(workspace, location, name, look, fresh=fresh)
    start, passed = below or ((location, name), [])
    request = Request(workspace, top, rank, fresh, before, launch.by == "exec", launch)
    if is_uri(start[0]):
        return _resume_in_bucket(request, look(*start)[0])
    restored = resume_in_folder(request, partial(look, *start), Path(source.resolve(start[0])))
    for each in passed:
        root = Path(source.resolve(each[0]))
        clear_folder(request, partial(look, *each), root, is_fresh=not restored.path)
    return restored


def _resume_in_bucket(request: Request, folder: RunFolder) -> Restored:
    """Nothing is written there, so what a folder would be given is an error or a warning."""
    workspace, root = request.workspace, folder.scan.root
    state, registry = sure_state(request, lambda: (folder, ()), locked=False)
    if not (group := choose(state, request)):
        if not request.fresh:
            refuse_a_fresh_start(state, registry)
        announce_fresh_start(state, registry)
        return Restored(
            state.run.name, None, start=record_choice(state, registry, request.launch, [], [])
        )
    if wanted := to_fetch(state, group):
        name, commands = state.run.name, workspace.settings.commands
        fetching = commands.hint("restore", name, copy=True, to=folder_for_a_copy(name))
        raise CkptflowError(
            f"{name} goes on from {group[0].name}, but {root} lacks "
            f"{some(row.name for row in wanted)} as the archive has it, and ckptflow writes no "
            f"save into a bucket. Run {fetching} and upload that folder there, or resume "
            f"in a folder with --name {quoted(name)}."
        )
    say_choice(state, group, wanted)
    later = in_the_way(state.history, group, state.here)
    if state.run.scan.pointers and is_misled(state, group):
        pointers = some(pointer.path for pointer in state.run.scan.pointers)
        log.warning(f"{pointers} in {root} may name another save. Give the trainer this URI.")
    elif later:
        names = some(row.name for row in later)
        log.warning(
            f"Nothing is set aside in a bucket, so {names} stays. Give the trainer this URI."
        )
    if start := record_choice(state, registry, request.launch, group, []):
        reopen(state, group)
        if workspace.values_read or has_new_arrivals(state):
            catalog_if_possible(state.run)
    path, is_fallback = path_of(root, group, request.rank), group != state.history.latest
    whole = [row.name for row in later if row.can_resume or row.is_bad]
    return Restored(
        state.run.name, path, chosen=group, is_fallback=is_fallback, in_the_way=whole, start=start
    )


def _less_than_a_run(workspace: Workspace, source: FileSource, location: str) -> RunScan | None:
    """One checkpoint, or a state file."""
    kind = kind_at(source, location, follow=True)
    options = scan_options(workspace.settings, nearest=True)
    scans = discover(location, options, source) if kind else []
    return next((scan for scan in scans if scan.saves and (scan.only or kind == "file")), None)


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
