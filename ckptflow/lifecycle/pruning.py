"""Deletes local checkpoints, each only once it is proved that the archive can give it back."""

import os
from pathlib import Path

from ckptflow.archive.manifest import Manifest
from ckptflow.errors import CkptflowError, DamagedObjectError, SourceChangedError, UsageError
from ckptflow.history.retention import Decision, plan
from ckptflow.lifecycle import aside
from ckptflow.lifecycle.run_work import RunWork
from ckptflow.lifecycle.verifying import mark_damaged
from ckptflow.lifecycle.workspace import require_exclusive
from ckptflow.model.history import Version
from ckptflow.settings import Policy
from ckptflow.stores.base import Lock
from ckptflow.transfer.confirm import confirm
from ckptflow.transfer.hashing import matches


def plan_prune(run: RunWork, policy: Policy) -> list[Decision]:
    """Decisions on what is in this folder; copies in other folders do not count toward a rule."""
    decisions = plan(run.history, policy, "disk", run.workspace.now(), among=run.here)
    for index, (row, keep, _) in enumerate(decisions):
        if not keep and row.save.is_folder:
            archived = {file.path for file in row.save.files}
            if others := sorted(_entries(run.scan.root, row.name) - archived):
                decisions[index] = Decision(row, True, f"{others[0]} is not archived")
    return decisions


def _entries(root: Path, below: str = "") -> set[str]:
    """All that deleting a folder would take, links included."""
    return {
        os.path.relpath(os.path.join(parent, name), root)
        for parent, folders, files in os.walk(root / below, onerror=_raise)
        for name in files + [name for name in folders if os.path.islink(os.path.join(parent, name))]
    }


def refuse_same_disk(run: RunWork, policy: Policy) -> None:
    archive = run.settings.archive
    if "://" in archive or policy.allow_same_disk or run.settings.allow_same_disk:
        return
    if os.path.exists(archive) and os.stat(archive).st_dev == run.scan.root.stat().st_dev:
        raise UsageError(
            f"The archive {archive} is on the same file system as {run.scan.root}, so one failure "
            "would take both. Use another archive, or --allow-same-disk (allow_same_disk = true)."
        )


def prune(run: RunWork, policy: Policy, lock: Lock) -> list[Decision]:
    """Carry out the plan for a freshly loaded run. Returns what really happened to each."""
    decisions = plan_prune(run, policy)
    if policy.has_rules:
        refuse_same_disk(run, policy)
    if all(decision.keep for decision in decisions):
        return decisions
    require_exclusive(lock, run.workspace)
    total = sum(decision.version.size or 0 for decision in decisions if not decision.keep)
    root = run.scan.root
    with aside.folder_lock(root), run.workspace.meter(f"prune {run.name}", total) as progress:
        for index, (row, keep, _) in enumerate(decisions):
            if not keep:
                decisions[index] = Decision(row, True, "could not be deleted")
                with run.guarded():
                    _delete(run, row, lock)
                    run.pruned.append(row.name)
                    decisions[index] = Decision(row, False, "no rule keeps it")
                progress(row.size or 0)
    run.scan_again()
    run.load()
    return decisions


def _delete(run: RunWork, row: Version, lock: Lock) -> None:
    root = run.scan.root
    manifest = _confirmed_manifest(run, row)
    folder = aside.aside_folder(root, row.id, row.save)
    try:
        for unit in aside.units(row.save):
            aside.move(root / unit, folder / unit)
        _require_equal(folder, manifest, root)
        lock.check()
        # The same files after a crash are the same event; after a restore they have new inodes.
        inodes = [file.token[1] for file in row.save.files], _restores(run, row)
        run.ledger.log(run.workspace.event("pruned", row, once_for=inodes))
        lock.check()
        aside.move(folder, root / aside.PRUNED / folder.name)
    finally:
        aside.put_back(root)


def _restores(run: RunWork, row: Version) -> int:
    return sum(e.action == "restored" and e.version == row.id for e in run.history.events)


def _confirmed_manifest(run: RunWork, row: Version) -> Manifest:
    ledger, workspace = run.ledger, run.workspace
    try:
        manifest = ledger.manifest(row.id, fresh=True)
    except DamagedObjectError as error:
        errors: list[CkptflowError] = [error]
    else:
        objects = [stored for _, stored in manifest.objects]
        wrong = confirm(ledger.store, objects, workspace.transfer, lambda done: None, level="sure")
        if not (errors := [error for _, error in wrong]):
            return manifest
    mark_damaged(ledger, row.id, errors)
    raise CkptflowError(f"{row.name} was not pruned: {errors[0]}")


def _require_equal(folder: Path, manifest: Manifest, root: Path) -> None:
    """Every file that is about to go is in the manifest, with that content."""
    present = _entries(folder)
    name = manifest.version.name
    if unlisted := sorted(present - {file.path for file, _ in manifest.objects}):
        raise SourceChangedError(f"{name} was not pruned: {root / unlisted[0]} is not archived.")
    stamps = {path: _stamp(folder / path) for path in present}
    for file, stored in manifest.objects:
        path = folder / file.path
        is_there = file.path in present and not path.is_symlink()
        if not (is_there and matches(path, stored.blob)):
            if is_there:  # a new ctime makes the next pass look at it again
                os.chmod(path, path.stat().st_mode)
            raise SourceChangedError(
                f"{name} was not pruned: {root / file.path} differs from its archived copy."
            )
    # A trainer that holds a file open can write to it under its new name too.
    if changed := [path for path in present if _stamp(folder / path) != stamps[path]]:
        raise SourceChangedError(f"{name} was not pruned: {root / changed[0]} is being written.")


def _stamp(path: Path) -> tuple[int, int, int]:
    status = path.lstat()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _raise(error: OSError) -> None:
    raise error
