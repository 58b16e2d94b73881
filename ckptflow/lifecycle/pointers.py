"""Leaves pointer files, links and state files from which a trainer resumes unchanged."""

import os
import posixpath
from pathlib import Path
from typing import Any

from ckptflow.archive.manifest import require_inside
from ckptflow.archive.snapshots import fetch_state_files
from ckptflow.errors import DamagedObjectError
from ckptflow.formats.tf_state import parse_state, render_state
from ckptflow.history.latest import Group, is_last_name
from ckptflow.lifecycle import aside
from ckptflow.lifecycle.placing import require_within
from ckptflow.lifecycle.run_work import RunWork
from ckptflow.lifecycle.workspace import log
from ckptflow.model.history import Version
from ckptflow.model.saves import FINAL_MODEL, OWN_PREFIX, RunScan

_POINTER_NAMES = {
    "tensorflow": "checkpoint",
    "deepspeed": "latest",
    "megatron": "latest_checkpointed_iteration.txt",
}
# Megatron prefers this file to its tracker, and it describes one save only.
_TRAIN_STATE = "latest_train_state.pt"


def pointer_path(row: Version) -> str | None:
    name = _POINTER_NAMES.get(row.save.format)
    if name is None or row.name == FINAL_MODEL:
        return None
    return posixpath.join(posixpath.dirname(row.name), name)


def write_atomically(root: Path, path: str, data: bytes, mtime_ns: int | None = None) -> None:
    require_within(root, path)
    target = root / path
    target.parent.mkdir(parents=True, exist_ok=True)
    temporary = target.with_name(f"{OWN_PREFIX}writing")
    temporary.unlink(missing_ok=True)
    with open(temporary, "xb") as stream:
        stream.write(data)
        stream.flush()
        os.fsync(stream.fileno())
    if mtime_ns is not None:
        os.utime(temporary, ns=(mtime_ns, mtime_ns))
    os.replace(temporary, target)
    aside.sync_folder(target.parent)


def restore_state(
    run: RunWork, group: Group, scan: RunScan, on_disk: list[Version], *, redirect: bool
) -> None:
    """Point at `group` where no pointer works yet or, with `redirect`, in any case."""
    root = scan.root
    snapshot = run.ledger.newest("state") or {}
    archived = _archived_files(run, snapshot) if snapshot else {}
    archived_targets = snapshot.get("pointers", {})
    current = dict(scan.pointers)
    usable = {row.name for row in on_disk if row.can_resume}
    for row in group:
        path = pointer_path(row)
        if path is None or current.get(path) == row.name:
            continue
        if current.get(path) in usable and not redirect:
            continue
        as_archived = archived_targets.get(path) == row.name and path in archived
        if as_archived and _works_anywhere(row, path, archived[path][0]):
            write_atomically(root, path, *archived[path])
        else:
            # Dated so that it does not pass for a decision against saves that came later.
            mtime_ns = archived[path][1] if as_archived else round((row.saved_at or 0) * 1e9)
            write_atomically(root, path, _pointer_text(row, on_disk), mtime_ns or None)
        if row.save.format == "megatron":
            _match_train_state(root, row, archived.get(_TRAIN_STATE) if as_archived else None)
    # Of the rest only Orbax's matters to a trainer; a listing would name files that are not here.
    for path, (data, mtime_ns) in archived.items():
        if path.endswith("_ROOT_METADATA") and not os.path.lexists(root / path):
            write_atomically(root, path, data, mtime_ns)
    for link, target in snapshot.get("links", {}).items():
        if target in {row.name for row in on_disk}:
            _link(root, link, target)
    for link in filter(is_last_name, scan.links) if redirect and len(group) == 1 else ():
        if "/" not in link and scan.links[link] != group[0].name:
            temporary = root / f"{OWN_PREFIX}writing"
            temporary.unlink(missing_ok=True)
            temporary.symlink_to(group[0].name)
            os.replace(temporary, root / link)


def _archived_files(run: RunWork, snapshot: dict[str, Any]) -> dict[str, tuple[bytes, int]]:
    try:
        return fetch_state_files(run.ledger, snapshot)
    except DamagedObjectError as error:
        log.warning(f"{error}; pointer files are written anew instead")
        return {}


def _works_anywhere(row: Version, path: str, data: bytes) -> bool:
    """A state file with absolute paths would send the trainer to the folder that is gone."""
    if row.save.format != "tensorflow":
        return True
    if not data.isascii() or b"\0" in data:
        return False
    state = parse_state(data, path)
    return not any(char in name for name in (state.latest, *state.paths) for char in "/\\")


def _pointer_text(row: Version, on_disk: list[Version]) -> bytes:
    base = posixpath.basename(row.name)
    if row.save.format == "deepspeed":
        return base.encode()
    if row.save.format == "megatron":
        return (base if base == "release" else str(row.save.step)).encode()
    # A manager deletes what its list holds, so nothing joins the list but the save pointed at.
    beside = [
        version
        for version in on_disk
        if pointer_path(version) == pointer_path(row) and version.status == "complete"
        if version.save.position is not None or version.name == row.name
    ]
    beside.sort(key=lambda version: (version.save.position is None, version.save.position))
    return render_state(base, [(posixpath.basename(v.name), v.saved_at) for v in beside])


def _match_train_state(root: Path, row: Version, archived: tuple[bytes, int] | None) -> None:
    own = root / row.name / "train_state.pt"
    if archived:
        write_atomically(root, _TRAIN_STATE, *archived)
    elif os.path.lexists(root / _TRAIN_STATE):
        aside.move(root / _TRAIN_STATE, aside.free_place(root, "tracker") / _TRAIN_STATE)
        if own.is_file():
            write_atomically(root, _TRAIN_STATE, own.read_bytes())


def _link(root: Path, link: str, target: str) -> None:
    try:
        path = root / require_inside(link)
    except ValueError:
        return
    require_within(root, link)
    if not os.path.lexists(path) and path.parent.is_dir():
        path.symlink_to(os.path.relpath(root / target, path.parent))
