"""The one path to resume from, among what is on disk."""

import time
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from ckptflow.errors import StoreError, UsageError
from ckptflow.history.pointers import latest_for_folder
from ckptflow.history.selection import whole_save
from ckptflow.lifecycle.explaining import explain_choice, warn_of_hidden_saves
from ckptflow.log import log
from ckptflow.model.history import History
from ckptflow.model.versions import Group
from ckptflow.runs.disk_only import contending_history, nothing_resumable, path_of
from ckptflow.runs.search import RunFolder, scan_options, settings_for
from ckptflow.scan.discovery import discover
from ckptflow.scan.result import RunScan
from ckptflow.settings import Settings
from ckptflow.sources.base import kind_at
from ckptflow.sources.locations import LOCAL, open_source
from ckptflow.text import some

if TYPE_CHECKING:  # on a folder alone, it should not wait for the stores
    from ckptflow.runs.state import RunState

_Choice = tuple[History, Group, Collection[str]]  # the last: the versions that are in the folder


def latest(
    location: str, settings: Settings, rank: int | None = None, *, deep: bool = False
) -> Path | None:
    """None if nothing was ever saved there."""
    source = open_source(location)
    if not kind_at(source, location):
        return None
    scan = _one_run(location, source.resolve(location), discover(location, scan_options(settings)))
    if scan is None or not (scan.saves or scan.problems or scan.pointers):
        return None
    folder = RunFolder(scan, location, settings_for(settings, scan.origin))
    choice = _with_values(folder) if deep else _with_the_archive(folder)
    history, group, here = choice or _from_disk(folder)
    if not group:
        raise nothing_resumable(
            scan.root, history, here, [problem.message for problem in scan.problems]
        )
    warn_of_hidden_saves(history, scan.problems)
    explain_choice(history, group, here, fetches=False)
    if not group[0].on_disk:
        log.warning(f"{scan.root} holds a state file, but not the data of {group[0].name}")
    return path_of(scan.root, group, rank)


def _one_run(location: str, real_path: str, scans: Sequence[RunScan]) -> RunScan | None:
    """The folder's own run, else the only one below it."""
    own = [scan for scan in scans if scan.origin == real_path and scan.saves]
    runs = own or [scan for scan in scans if scan.saves] or scans
    if len(runs) > 1:
        paths = some(scan.origin for scan in runs)
        raise UsageError(f"{location} holds {len(runs)} runs: {paths}. Name one of them.")
    return runs[0] if runs else None


def _from_disk(folder: RunFolder) -> _Choice:
    history = contending_history(folder.scan, folder.settings, time.time())
    return history, history.latest, {row.id for row in history.versions if row.on_disk}


def _with_the_archive(folder: RunFolder) -> _Choice | None:
    """Earlier passes know what a folder cannot show: bad values, and the order of copies."""
    archive = folder.settings.archive
    if "://" not in archive and kind_at(LOCAL, archive, follow=True) != "folder":
        return None
    from ckptflow.runs.loading import load
    from ckptflow.runs.naming import known_run
    from ckptflow.runs.state import Run
    from ckptflow.runs.workspace import Workspace

    try:
        workspace = Workspace(folder.settings)
        name = known_run(workspace, workspace.registry(), folder)
        if name is None:
            return None
        state = load(Run.of(workspace, name, folder))
    except (StoreError, UsageError) as error:
        log.warning(f"Judging by the disk alone: {error}")
        return None
    return state.history, _latest_here(state), state.here


def _with_values(folder: RunFolder) -> _Choice:
    from ckptflow.lifecycle.values import with_sure_choice
    from ckptflow.runs.loading import load
    from ckptflow.runs.naming import name_runs
    from ckptflow.runs.state import Run
    from ckptflow.runs.workspace import Workspace

    workspace = Workspace(folder.settings)
    [name], _ = name_runs(workspace, workspace.registry(), [folder], record=False)
    state = with_sure_choice(load(Run.of(workspace, name, folder)), _latest_here, record=False)
    return state.history, _latest_here(state), state.here


def _latest_here(state: "RunState") -> Group:
    history, here = state.history, state.here
    if history.latest and all(row.id in here for row in whole_save(history, history.latest)):
        return history.latest
    return latest_for_folder(
        history.versions,
        state.archive,
        state.disk,
        lambda row: row.id in here,
        lambda reach, view: history.pointers,
    )
