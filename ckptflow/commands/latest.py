"""The one path to resume from, among what is on disk."""

import os
import time
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from ckptflow.errors import CkptflowError, StoreError, UsageError
from ckptflow.formats.common.start_names import shapes_of
from ckptflow.lineage.latest import choose_latest
from ckptflow.lineage.subfolders import is_a_side_folder
from ckptflow.log import log
from ckptflow.model.history import Choice
from ckptflow.model.versions import Group
from ckptflow.pipeline.explaining import explain_choice, resume_command, warn_of_hidden_saves
from ckptflow.rules.selection import untied
from ckptflow.runs.disk_only import nothing_resumable, path_of, sure_history
from ckptflow.runs.locating import Below, Known, View, locate, several_runs
from ckptflow.runs.search import RunFolder, say_notes, scan_options, settings_for
from ckptflow.scan.discovery import discover
from ckptflow.scan.unknown import possible_saves
from ckptflow.settings import DEFAULT_ARCHIVE, Settings
from ckptflow.sources.base import FileSource, kind_at
from ckptflow.sources.bucket import BucketSource
from ckptflow.sources.locations import LOCAL, open_source
from ckptflow.sources.uris import as_location, is_uri
from ckptflow.stores.mounts import require_mounted
from ckptflow.text import some

if TYPE_CHECKING:  # on a folder alone, it should not wait for the stores
    from ckptflow.runs.state import Run, RunState


def latest(location: str, settings: Settings, rank: int | None = None) -> Path | str | None:
    """None if nothing was ever saved there. In a bucket, a URI."""
    if not is_uri(location := as_location(location)):
        require_mounted(Path(location))
    source = open_source(location, settings)
    exists = kind_at(source, location)
    scans = discover(location, scan_options(settings, nearest=True), source) if exists else []
    say_notes(scans)
    warn_of_odd_keys(source, location)
    root = source.resolve(location)
    scans = [replace(scan, checkpoints=scan.known) for scan in scans]
    scans = [scan for scan in scans if scan.checkpoints] or scans
    folders = {  # one checkpoint, or a state file, is found as a part of the folder above it
        scan.origin[len(root) + 1 :]: RunFolder(scan, location, settings_for(settings, scan.origin))
        for scan in scans
    }
    if not any(scan.checkpoints or scan.problems or scan.pointers for scan in scans):
        if exists:
            _refuse_possible_saves(source, location, settings)
        _runs_of(settings, {})  # a disk that is gone may have taken the archive with it
        return None
    (path, _), history, group, here, state = _view_of_the_latest(root, folders, settings)
    scan, run = folders[path].scan, state.run if state else None
    if state:
        group, _, rival = _choice_here(state)
        history = replace(history, choice=history.choice._replace(rival=rival))
    if not group:
        problems = [problem.message for problem in scan.problems]
        error = nothing_resumable(scan.root, history, here, problems, settings)
        if run and history.latest and all(row.restorable for row in history.latest):
            raise CkptflowError(f"{error} To fetch {history.latest[0].name}: {resume_command(run)}")
        raise error
    untied(history.choice._replace(group=group), scan.root, settings.commands)
    warn_of_hidden_saves(history, scan)
    explain_choice(run, history, group, here, fetches=False, abandoned=state.aside if state else ())
    if not group[0].on_disk:
        log.warning(f"{scan.root} holds a state file, but not the data of {group[0].name}")
    return path_of(scan.root, group, rank)


def _refuse_possible_saves(source: FileSource, location: str, settings: Settings) -> None:
    if found := possible_saves(source, location, scan_options(settings)):
        raise CkptflowError(
            f"{location} holds no save that ckptflow knows, only {some((p for p, _ in found), 4)}. "
            "For your trainer's names, set `patterns` in the config."
        )


def warn_of_odd_keys(source: FileSource, location: str) -> None:
    """A trainer that joins `exp/` and `/checkpoint-10` saves where no scan looks."""
    if isinstance(source, BucketSource) and (odd := source.odd_objects(location)):
        log.warning(
            f"A newer save may be hidden: no file could have the key of {some(odd, 3)}, so it is "
            "not read. Copy it to a key without '//', '.' or '..' as a part."
        )


def _view_of_the_latest(root: str, folders: Mapping[str, RunFolder], settings: Settings) -> View:
    if "" not in folders and len(shapes_of(p for p in folders if not is_a_side_folder(p))) > 2:
        raise several_runs(root, [*folders])  # a tree, of which no run need be opened
    runs = _runs_of(settings, folders)
    scans = {path: folder.scan for path, folder in folders.items()}
    roots = {scan.root for scan in scans.values()}

    @cache
    def look(below: Below) -> View:
        folder = folders[below.path]
        if below.path in runs and (state := _sure_state(runs[below.path])):
            group = state.history.latest
            held_in = {row.place.path for row in group if row.on_disk} - {folder.scan.root}
            group = latest_here(state) if held_in.isdisjoint(roots) else group
            return View(below, state.history, group, state.in_sight, state)
        history = sure_history(folder.scan, folder.settings, time.time())
        return View(below, history, history.latest, {v.id for v in history.versions if v.on_disk})

    names = {path: runs[path].name if path in runs else f"/{path}" for path in folders}
    below = [Below(path, name) for path, name in names.items() if path]
    known = Known(root, names.get(""), below, scans, lambda each, _: look(each), settings.commands)
    located = locate(known)
    return look(located.folder) if located.folder.path in folders else located.views[0]


def _runs_of(settings: Settings, folders: Mapping[str, RunFolder]) -> dict[str, "Run"]:
    """Earlier passes know what a folder cannot show: bad values, and the order of copies."""
    archive = settings.archive
    is_absent = archive == os.path.abspath(DEFAULT_ARCHIVE) and not kind_at(LOCAL, archive)
    if is_absent or (is_uri(archive) and not folders):
        return {}
    from ckptflow.runs.naming import known_runs
    from ckptflow.runs.state import Run
    from ckptflow.runs.workspace import Workspace

    try:
        workspace = Workspace(settings)
        names = known_runs(workspace, workspace.registry(), [*folders.values()])
    except (StoreError, UsageError) as error:
        log.warning(f"Judging by the disk alone: {error}")
        return {}
    found = zip(folders.items(), names, strict=True)
    return {path: Run.of(workspace, name, folder) for (path, folder), name in found if name}


def _sure_state(run: "Run") -> "RunState | None":
    from ckptflow.pipeline.values import read_until_sure
    from ckptflow.runs.loading import load

    try:
        return read_until_sure(load(run), latest_here, record=False)
    except (StoreError, UsageError) as error:
        log.warning(f"Judging by the disk alone: {error}")
        return None


def latest_here(state: "RunState") -> Group:
    return _choice_here(state).group


def _choice_here(state: "RunState") -> Choice:
    history, here = state.history, state.in_sight
    if history.latest and all(row.id in here for row in history.latest):
        return history.choice
    return choose_latest(history, state.archive, state.disk, lambda row: row.id in here)
