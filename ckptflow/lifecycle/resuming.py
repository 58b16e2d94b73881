"""For job scripts: the path to resume from, restored first if the archive is ahead of the disk."""

import os
from pathlib import Path

from ckptflow.archive.ledger import Ledger
from ckptflow.archive.registry import Registry
from ckptflow.errors import AccessDeniedError, StoreError, UsageError
from ckptflow.history.latest import is_newer
from ckptflow.history.selection import companions, trainers_best
from ckptflow.lifecycle import aside
from ckptflow.lifecycle.disk_latest import nothing_resumable, path_of
from ckptflow.lifecycle.naming import name_runs
from ckptflow.lifecycle.placing import place
from ckptflow.lifecycle.pointers import pointer_path
from ckptflow.lifecycle.restoring import Restored, once_each, point_at, record, run_folder
from ckptflow.lifecycle.run_work import RunWork
from ckptflow.lifecycle.sources import Found, found_in, require_usable
from ckptflow.lifecycle.workspace import Workspace, log, scan_options
from ckptflow.model.history import Place
from ckptflow.model.saves import FINAL_MODEL, RunScan
from ckptflow.scan.discovery import discover
from ckptflow.text import some


def resume(
    workspace: Workspace, folder: Path, name: str | None = None, rank: int | None = None
) -> Restored:
    require_usable(name)
    root = Path(os.path.realpath(folder))
    registry = workspace.registry()
    found = _look(workspace, folder, root, name)
    if not found.scan.saves:
        _refuse_a_silent_fresh_start(workspace, registry, found)
    run = RunWork(workspace, _name(workspace, registry, found), found)
    if aside.has_leftovers(root):
        with workspace.lock(run.name):
            aside.put_back(root)
        run.found = _look(workspace, folder, root, name)
    run.load()
    history, group = run.history, run.history.latest
    problems = [problem.message for problem in run.scan.problems]
    if not (history.versions or problems or run.scan.pointers or run.facts.damage):
        return Restored(run.name, None, [])
    here = run.here
    if not group or not all(v.restorable or v.id in here for v in group):
        problems += [message for each in run.facts.damage.values() for _, message in each]
        raise nothing_resumable(root, history, problems)
    path = path_of(root, group, rank)
    unusable = [v for v in history.versions if v.id in here and not v.can_resume]
    if passed := [v.name for v in unusable if v.name != FINAL_MODEL and is_newer(v, group[0])]:
        log.info(f"Passing over {some(passed, 3)}, from which training cannot resume.")
    absent = [row for row in group if row.id not in here]
    pointers = dict(run.scan.pointers)
    misled = any(pointers.get(at) != row.name for row in group if (at := pointer_path(row)))
    if not absent and not misled:
        return Restored(run.name, path, [])
    if absent:
        taken = {save.name for save in run.scan.saves if not save.listed}
        extras = [*companions(history, group), *trainers_best(history, group)]
        absent += [row for row in extras if row.name not in taken]
    with aside.folder_lock(run_folder(workspace, root)):
        placed = place(run, once_each(absent), root, "set aside")
        point_at(run, group, root, redirect=True)
    record(run, root, placed)
    return Restored(run.name, path, placed)


def _look(workspace: Workspace, folder: Path, root: Path, name: str | None) -> Found:
    if root.exists() and not root.is_dir():
        raise UsageError(f"{folder} is not a folder. Name the folder that the trainer saves into.")
    scans = discover(folder, scan_options(workspace.settings)) if root.exists() else []
    own = next((scan for scan in scans if scan.origin == root), None)
    if not (own and own.saves) and (others := [s for s in scans if s.saves and s is not own]):
        raise UsageError(
            f"{folder} is not a run's own folder. Name the one that the trainer saves into: "
            f"{some(scan.root for scan in others)}."
        )
    scan = own or RunScan(name=Path(os.path.abspath(folder)).name, root=root, origin=root)
    return found_in(scan, folder, workspace.settings, name=name and name.strip("/"))


def _refuse_a_silent_fresh_start(workspace: Workspace, registry: Registry, found: Found) -> None:
    archive, root = workspace.settings.archive, found.scan.root
    if not workspace.exists and "://" not in archive and not Path(archive).parent.is_dir():
        raise StoreError(
            f"Neither the archive {archive} nor the folder above it exists. Is its disk mounted? "
            "For a first start, create the folder."
        )

    def has_saves(run: str) -> bool:
        return run in registry.runs and bool(Ledger(workspace.archive, run).names("manifests"))

    known = found.name or registry.by_place().get(Place(workspace.host, str(root)))
    if known and has_saves(known):
        return
    if found.name:
        suspects = [
            run
            for run, places in registry.runs.items()
            if run.startswith(f"{found.name}/")
            or (run.endswith(f"/{found.name}") and str(root) in {place.path for place in places})
        ]
    else:
        suspects = [
            run
            for run, places in registry.runs.items()
            if any(Path(place.path).is_relative_to(root) for place in places)
            or (
                found.scan.name in (run, run.rpartition("/")[2], registry.wanted.get(run))
                and any(place.host != workspace.host for place in places)
            )
        ]
    if suspects := list(filter(has_saves, suspects)):
        raise UsageError(
            f"{root} is empty, and the archive has saves of {some(suspects)}. Say "
            f"which run this is with --name {suspects[0]}, or give a new --name to start afresh."
        )


def _name(workspace: Workspace, registry: Registry, found: Found) -> str:
    """A name given once is remembered, so that the exit hook and later passes need none."""
    if found.name:
        try:
            return name_runs(workspace, registry, [found], record=True)[0][0]
        except AccessDeniedError as error:
            log.info(f"The archive was not told of this folder: {error}")
    return name_runs(workspace, registry, [found], record=False)[0][0]
