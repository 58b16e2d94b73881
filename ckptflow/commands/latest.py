"""The one path to resume from, among what is on disk."""

import os
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from posixpath import basename
from typing import TYPE_CHECKING, NamedTuple

from ckptflow.errors import CkptflowError, StoreError, UsageError
from ckptflow.formats.common.hints import is_save_holder
from ckptflow.history.selection import untied
from ckptflow.history.starts import Start, has_passed, is_a_side_folder, shapes_of
from ckptflow.lifecycle.explaining import explain_choice, resume_command, warn_of_hidden_saves
from ckptflow.lineage.latest import choose_latest
from ckptflow.log import log
from ckptflow.model.history import Choice, History
from ckptflow.model.versions import Group
from ckptflow.runs.disk_only import nothing_resumable, path_of, sure_history
from ckptflow.runs.search import RunFolder, say_notes, scan_options, settings_for, unrecognised_in
from ckptflow.runs.starts import newest_start, settings_of
from ckptflow.scan.discovery import discover
from ckptflow.scan.result import RunScan
from ckptflow.settings import DEFAULT_ARCHIVE, Settings
from ckptflow.sources.base import FileSource, kind_at
from ckptflow.sources.bucket import BucketSource
from ckptflow.sources.locations import LOCAL, open_source
from ckptflow.sources.uris import as_location, is_uri
from ckptflow.stores.mounts import require_mounted
from ckptflow.text import some

if TYPE_CHECKING:  # on a folder alone, it should not wait for the stores
    from ckptflow.runs.state import Run, RunState


class _Choice(NamedTuple):
    history: History
    group: Group
    here: Collection[str]  # the versions that are in the folder
    run: "Run | None" = None  # None if no archive knows the folder


def latest(location: str, settings: Settings, rank: int | None = None) -> Path | str | None:
    """None if nothing was ever saved there. In a bucket, a URI."""
    if not is_uri(location := as_location(location)):
        require_mounted(Path(location))
    source = open_source(location, settings)
    if not kind_at(source, location):
        _warn_of_a_missing_archive(settings)
        return None
    scans = discover(location, scan_options(settings, nearest=True), source)
    say_notes(scans)
    warn_of_odd_keys(source, location)

    @cache
    def judge(origin: str) -> _Choice:
        found = next(scan for scan in scans if scan.origin == origin)
        folder = RunFolder(found, location, settings_for(settings, origin))
        return _with_the_archive(folder) or _from_disk(folder)

    scan = _one_run(source.resolve(location), scans, judge)
    if scan is None or not (scan.saves or scan.problems or scan.pointers):
        if unknown := unrecognised_in(source, location, settings):
            raise CkptflowError(
                f"{location} holds no save that ckptflow knows. {unknown}For your trainer's "
                "names, set `patterns` in the config."
            )
        _warn_of_a_missing_archive(settings)
        return None
    history, group, here, run = judge(scan.origin)
    if not group:
        problems = [problem.message for problem in scan.problems]
        error = nothing_resumable(scan.root, history, here, problems, settings)
        if run and history.latest and all(row.restorable for row in history.latest):
            raise CkptflowError(f"{error} To fetch {history.latest[0].name}: {resume_command(run)}")
        raise error
    untied(history.choice._replace(group=group), scan.root, settings.commands)
    warn_of_hidden_saves(history, scan)
    explain_choice(run, history, group, here, fetches=False)
    if not group[0].on_disk:
        log.warning(f"{scan.root} holds a state file, but not the data of {group[0].name}")
    return path_of(scan.root, group, rank)


def _warn_of_a_missing_archive(settings: Settings) -> None:
    """A disk that is gone may have taken both with it."""
    if is_uri(settings.archive) or settings.archive == os.path.abspath(DEFAULT_ARCHIVE):
        return
    from ckptflow.runs.workspace import Workspace

    try:
        Workspace(settings).registry()
    except (StoreError, UsageError) as error:
        log.warning(f"Judging by the disk alone: {error}")


def warn_of_odd_keys(source: FileSource, location: str) -> None:
    """A trainer that joins `exp/` and `/checkpoint-10` saves where no scan looks."""
    if isinstance(source, BucketSource) and (odd := source.odd_objects(location)):
        log.warning(
            f"A newer save may be hidden: no file could have the key of {some(odd, 3)}, so it is "
            "not read. Copy it to a key without '//', '.' or '..' as a part."
        )


def _one_run(
    root: str, scans: Sequence[RunScan], judge: Callable[[str], _Choice]
) -> RunScan | None:
    """The folder's own run, else the only one below it, else the newest of its starts."""
    own = next((scan for scan in scans if scan.origin == root and scan.saves), None)
    others = [scan for scan in scans if scan.saves and scan is not own]
    runs = {scan.origin.removeprefix(f"{root}/"): scan for scan in others or scans}
    if own and (group := judge(root)[1]):
        below = (
            Start(p, judge(s.origin)[0].versions)
            for p, s in runs.items()
            if is_save_holder(basename(p)) and s.root != root
        )
        return next((runs[each.path] for each in below if has_passed(each, group[0])), own)
    if own and not any(s.root != root and judge(s.origin)[1] for s in others):
        return own
    if len(runs) < 2:
        return next(iter(runs.values()), None)
    if (
        len(shapes_of(p for p in runs if not is_a_side_folder(p))) > 2
    ):  # a tree, of which no run need be opened
        paths = some(scan.origin for scan in runs.values())
        raise UsageError(
            f"{root} holds {len(runs)} runs: {paths}. Name one of them or, if each is a save of "
            "one run, set `patterns` in the config."
        )
    starts = (
        Start(path, judge(scan.origin)[0].versions, settings_of(scan.source, root, path))
        for path, scan in runs.items()
    )
    return runs[newest_start(root, starts, lambda s: bool(judge(runs[s.path].origin)[1])).path]


def _from_disk(folder: RunFolder) -> _Choice:
    history = sure_history(folder.scan, folder.settings, time.time())
    return _Choice(history, history.latest, {row.id for row in history.versions if row.on_disk})


def _with_the_archive(folder: RunFolder) -> _Choice | None:
    """Earlier passes know what a folder cannot show: bad values, and the order of copies."""
    archive = folder.settings.archive
    if archive == os.path.abspath(DEFAULT_ARCHIVE) and not kind_at(LOCAL, archive):
        return None
    from ckptflow.lifecycle.values import with_sure_choice
    from ckptflow.runs.loading import load
    from ckptflow.runs.naming import known_run
    from ckptflow.runs.state import Run
    from ckptflow.runs.workspace import Workspace

    try:
        workspace = Workspace(folder.settings)
        name = known_run(workspace, workspace.registry(), folder)
        if name is None:
            return None
        state = with_sure_choice(load(Run.of(workspace, name, folder)), latest_here, record=False)
    except (StoreError, UsageError) as error:
        log.warning(f"Judging by the disk alone: {error}")
        return None
    choice = _choice_here(state)
    history = replace(state.history, choice=state.history.choice._replace(rival=choice.rival))
    return _Choice(history, choice.group, state.in_sight, state.run)


def latest_here(state: "RunState") -> Group:
    return _choice_here(state).group


def _choice_here(state: "RunState") -> Choice:
    history, here = state.history, state.in_sight
    if history.latest and all(row.id in here for row in history.latest):
        return history.choice
    return choose_latest(history, state.archive, state.disk, lambda row: row.id in here)
