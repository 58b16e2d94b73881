"""For job scripts: the path to resume from, restored first if the archive is ahead of the disk."""

import os
from pathlib import Path

from ckptflow.archive.ledger import Ledger
from ckptflow.archive.records import MANIFESTS
from ckptflow.archive.registry import Registry
from ckptflow.errors import AccessDeniedError, StoreError, UsageError
from ckptflow.formats.rules import pointer_path
from ckptflow.history.latest import is_newer
from ckptflow.history.selection import companions, trainers_best
from ckptflow.lifecycle.fetch import Restored, fetch, record_restore
from ckptflow.lifecycle.pointers import point_at
from ckptflow.log import log
from ckptflow.model.saves import FINAL_MODEL
from ckptflow.model.versions import Place
from ckptflow.runs.disk_only import nothing_resumable, path_of
from ckptflow.runs.loading import load
from ckptflow.runs.naming import name_runs
from ckptflow.runs.search import RunFolder, empty_scan, folder_of, require_usable, scan_options
from ckptflow.runs.state import Run
from ckptflow.runs.workspace import Workspace
from ckptflow.scan.discovery import discover
from ckptflow.sources.base import kind_at
from ckptflow.sources.locations import LOCAL, open_source
from ckptflow.text import some
from ckptflow.workdir.moving import folder_lock, prepare_folder
from ckptflow.workdir.pruning import has_leftovers, put_back


def resume(
    workspace: Workspace, location: str, name: str | None = None, rank: int | None = None
) -> Restored:
    require_usable(name)
    registry = workspace.registry()
    folder = _look(workspace, location, name)
    root = Path(folder.scan.root)
    if not folder.scan.saves:
        _refuse_a_silent_fresh_start(workspace, registry, folder)
    run_name = _name(workspace, registry, folder)
    if has_leftovers(folder.scan.root):
        with workspace.lock(run_name):
            put_back(root)
        folder = _look(workspace, location, name)
    state = load(Run.of(workspace, run_name, folder))
    for error in state.record_errors:
        log.warning(error)
    scan, history, group, here = folder.scan, state.history, state.history.latest, state.here
    problems = [problem.message for problem in scan.problems]
    if not (history.versions or problems or scan.pointers or state.archive.damage):
        return Restored(run_name, None)
    if not group or not all(v.restorable or v.id in here for v in group):
        problems += [message for each in state.archive.damage.values() for _, message in each]
        raise nothing_resumable(root, history, problems)
    path = path_of(root, group, rank)
    unusable = [v for v in history.versions if v.id in here and not v.can_resume]
    if passed := [v.name for v in unusable if v.name != FINAL_MODEL and is_newer(v, group[0])]:
        log.info(f"Passing over {some(passed, 3)}, from which training cannot resume.")
    absent = [row for row in group if row.id not in here]
    pointers = dict(scan.pointers)
    misled = any(pointers.get(at) != row.name for row in group if (at := pointer_path(row.save)))
    if not absent and not misled:
        return Restored(run_name, path)
    if absent:
        taken = {save.name for save in scan.saves if not save.listed}
        extras = [*companions(history, group), *trainers_best(history, group)]
        absent += [row for row in extras if row.name not in taken]
    with folder_lock(prepare_folder(root, workspace.settings.archive)):
        fetched = fetch(state, absent, root, "set aside")
        point_at(state, group, root, redirect=True)
    record_restore(state, root, fetched)
    return Restored(run_name, path, fetched)


def _look(workspace: Workspace, location: str, name: str | None) -> RunFolder:
    source = open_source(location)
    root = source.resolve(location)
    if (kind := kind_at(source, root, follow=True)) not in (None, "folder"):
        raise UsageError(
            f"{location} is not a folder. Name the folder that the trainer saves into."
        )
    scans = discover(location, scan_options(workspace.settings)) if kind else []
    own = next((scan for scan in scans if scan.origin == root), None)
    if not (own and own.saves) and (others := [s for s in scans if s.saves and s is not own]):
        raise UsageError(
            f"{location} is not a run's own folder. Name the one that the trainer saves into: "
            f"{some(scan.root for scan in others)}."
        )
    scan = own or empty_scan(root, os.path.basename(os.path.abspath(location)))
    return folder_of(scan, location, workspace.settings, name=name and name.strip("/"))


def _refuse_a_silent_fresh_start(
    workspace: Workspace, registry: Registry, folder: RunFolder
) -> None:
    archive, root = workspace.settings.archive, folder.scan.root
    if "://" not in archive and kind_at(LOCAL, os.path.dirname(archive), follow=True) != "folder":
        raise StoreError(
            f"Neither the archive {archive} nor the folder above it exists. Is its disk mounted? "
            "For a first start, create the folder."
        )

    def has_saves(run: str) -> bool:
        return run in registry.runs and bool(Ledger(workspace.archive, run).names(MANIFESTS))

    known = folder.name or registry.by_place().get(Place(workspace.host, root))
    if known and has_saves(known):
        return
    if folder.name:
        suspects = [
            run
            for run, places in registry.runs.items()
            if run.startswith(f"{folder.name}/")
            or (run.endswith(f"/{folder.name}") and root in {place.path for place in places})
        ]
    else:
        suspects = [
            run
            for run, places in registry.runs.items()
            if any(Path(place.path).is_relative_to(root) for place in places)
            or (
                folder.scan.name in (run, run.rpartition("/")[2], registry.wanted.get(run))
                and any(place.host != workspace.host for place in places)
            )
        ]
    if suspects := list(filter(has_saves, suspects)):
        raise UsageError(
            f"{root} is empty, and the archive has saves of {some(suspects)}. Say "
            f"which run this is with --name {suspects[0]}, or give a new --name to start afresh."
        )


def _name(workspace: Workspace, registry: Registry, folder: RunFolder) -> str:
    """A name given once is remembered, so that the exit hook and later passes need none."""
    if folder.name:
        try:
            return name_runs(workspace, registry, [folder], record=True)[0][0]
        except AccessDeniedError as error:
            log.info(f"The archive was not told of this folder: {error}")
    return name_runs(workspace, registry, [folder], record=False)[0][0]
