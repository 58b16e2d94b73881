"""The one path to resume from, among what is on disk."""

import os
import time
from pathlib import Path

from ckptflow.errors import StoreError, UsageError
from ckptflow.history.latest import Group, choose_latest
from ckptflow.lifecycle.disk_latest import contending_history, nothing_resumable, path_of
from ckptflow.lifecycle.sources import Found, one_run, settings_for
from ckptflow.lifecycle.workspace import Workspace, log, scan_options
from ckptflow.model.history import History, Place
from ckptflow.scan.discovery import discover
from ckptflow.settings import Settings


def latest_path(source: Path, settings: Settings, rank: int | None = None) -> Path | None:
    """None if nothing was ever saved there."""
    if not os.path.lexists(source):
        return None
    scan = one_run(source, discover(source, scan_options(settings)))
    if scan is None or not (scan.saves or scan.problems or scan.pointers):
        return None
    found = Found(scan, source, settings_for(settings, str(scan.origin)))
    history, group = _with_the_archive(found) or _from_disk(found)
    if not group:
        raise nothing_resumable(scan.root, history, [problem.message for problem in scan.problems])
    if not group[0].on_disk:
        log.warning(f"{scan.root} holds a state file, but not the data of {group[0].name}")
    return path_of(scan.root, group, rank)


def _from_disk(found: Found) -> tuple[History, Group]:
    history = contending_history(found.scan, found.settings, time.time())
    return history, history.latest


def _with_the_archive(found: Found) -> tuple[History, Group] | None:
    """Earlier passes know what a folder cannot show: torn overwrites, and the order of copies."""
    archive = found.settings.archive
    if "://" not in archive and not os.path.isdir(archive):
        return None
    from ckptflow.lifecycle.run_work import RunWork

    try:
        workspace = Workspace(found.settings)
        name = workspace.registry().by_place().get(Place(workspace.host, str(found.scan.origin)))
        if name is None:
            return None
        run = RunWork(workspace, name, found)
        run.load()
    except (StoreError, UsageError) as error:
        log.warning(f"Judging by the disk alone: {error}")
        return None
    history, sighting = run.history, run.sighting
    assert sighting is not None
    here = run.here
    if history.latest and all(row.id in here for row in history.latest):
        return history, history.latest
    return history, choose_latest(
        history.versions, lambda v: v.id in here, history.pointers, sighting.rollback
    )
