"""Brings back the files that no save holds, in the state that belongs with the chosen save."""

import os
from collections.abc import Sequence
from pathlib import Path

from ckptflow.archive.records import SNAPSHOTS
from ckptflow.lineage.cut_short import sign_of_a_cut
from ckptflow.log import log
from ckptflow.model.versions import Version, known_saves
from ckptflow.pipeline.fetch import fetch
from ckptflow.pipeline.run_files import restore_run_files
from ckptflow.runs.locating import Below, View
from ckptflow.runs.state import RunState
from ckptflow.sources.base import kind_at
from ckptflow.sources.locations import LOCAL
from ckptflow.sources.uris import lies_in
from ckptflow.text import some
from ckptflow.workdir.locking import FolderLock
from ckptflow.workdir.moving import free_place, move, prepare_folder
from ckptflow.workdir.pointers import link_if_absent, redirect_link
from ckptflow.workdir.writers import await_quiet


def restore_unknown_files(
    state: RunState, row: Version, lock: FolderLock, top: Path
) -> list[Version]:
    """What an earlier or a torn state has left there is displaced, and nothing is deleted."""
    root, paths = lock.root, {file.path for file in row.checkpoint.files}
    prepare_folder(root, state.run.settings.archive)
    here = (v for v in state.history.versions if v.is_unknown and v.id in state.here)
    # Files that a new folder was set up with are no such leftovers.
    writers = {start.id: start.writer for start in state.history.starts}
    own = (each for each in here if each.stored or writers[each.start] == each.writer)
    left = [file.path for each in own for file in each.checkpoint.files if file.path not in paths]
    await_quiet(root, [*paths, *left], state.run.settings.timers.writer)
    fetched = fetch(state, [row], root, lock, "set aside")
    place = free_place(root, row.id)
    for path in (each for each in left if kind_at(LOCAL, str(root / each))):
        move(root / path, place / path)
    if left:
        log.warning(f"{some(left, 4)} belonged to another state, and is now in {place}")
    snapshot = state.ledger.newest(SNAPSHOTS)
    for link, target in snapshot.links.items() if snapshot else ():
        if any(lies_in(path, target) for path in paths):
            if link in state.run.scan.links and "/" not in link:
                redirect_link(root, link, target)
            link_if_absent(root, link, target)
    restore_run_files(state, root, top, [row], renew=bool(state.here))
    return fetched


def names_in(row: Version) -> str:
    files = sorted(row.checkpoint.files, key=lambda file: file.role != "state")
    return some((file.path for file in files), 4)


def say_unchecked(state: RunState, row: Version) -> None:
    log.warning(
        f"ckptflow does not know what {names_in(row)} in {state.run.scan.root} is, so it could not "
        "check those files. The job gets them as they were."
    )
    rows = [v for v in state.history.versions if v.is_unknown and v.stored and v.job == row.job]
    if (
        rows
        and rows[-1].turn > row.turn
        and (sign := sign_of_a_cut(rows[-1], rows[:-1], state.history))
    ):
        accept = state.run.settings.commands.line("accept", state.run.name, checkpoint=row.name)
        log.warning(f"Passing over their last state, since {sign}. If it is whole: {accept}")


def stale_states(places: Sequence[tuple[Below, View]]) -> set[str]:
    """The runs whose last unknown files have since turned out to be a save's, or another run's."""
    last = {
        folder: rows[-1]
        for folder, view in places
        if (rows := [row for row in view.history.versions if row.is_unknown])
    }
    paths = {
        key: {os.path.join(key.path, file.path) for file in row.checkpoint.files}
        for key, row in last.items()
    }
    saves = {
        os.path.normpath(os.path.join(folder.path, row.name))
        for folder, view in (places if last else ())
        for row in known_saves(view.history.versions)
        if row.sound
    }
    stale = set()
    for key, row in last.items():
        later = (other for other in last if (last[other].saved_at or 0) > (row.saved_at or 0))
        is_overtaken = any(paths[key] & paths[other] for other in later)
        if is_overtaken or any(not saves.isdisjoint(_with_parents(path)) for path in paths[key]):
            stale.add(key.run)
    return stale


def _with_parents(path: str) -> list[str]:
    return [path, *map(str, Path(path).parents[:-1])]
