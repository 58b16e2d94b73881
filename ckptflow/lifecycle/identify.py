"""Tells which version each save on disk is, reading as little of it as possible."""

import json
import os
from collections.abc import Iterable
from hashlib import blake2b
from pathlib import Path

from ckptflow.archive.layout import short_hash
from ckptflow.archive.ledger import Ledger, decode_rollback
from ckptflow.archive.manifest import Manifest
from ckptflow.model.history import Place, Rollback, Sighting, Version, sizes_and_mtimes
from ckptflow.model.saves import OWN_PREFIX, FileEntry, Problem, RunScan, Save
from ckptflow.scan.inspection import inspect
from ckptflow.transfer.blobs import Blob

ROLLBACK_FILE = f"{OWN_PREFIX}rollback.json"
_VERSIONS_COMPARED = 4  # a name such as last.ckpt can have thousands


def sight(
    scan: RunScan,
    host: str,
    rows: Iterable[Version] = (),
    ledger: Ledger | None = None,
    *,
    deep: bool = False,
) -> Sighting:
    place = Place(host, str(scan.root))
    by_name = _by_name({row.id: row for row in rows}.values())
    saves = []
    for save in scan.saves:
        earlier = by_name.get(save.name)
        if save.listed and not earlier:
            saves.append((_listed_id(save), _storable(save)))
        elif save.listed:
            saves.append((_listed_version(save, earlier or []), _storable(save)))
        else:
            saves.append(_identify(scan, save, earlier or [], ledger, deep))
    elsewhere = frozenset(
        row.id
        for versions in by_name.values()
        for row in versions
        if row.on_disk and row.place.path != place.path and _is_still_there(row)
    )
    return Sighting(
        place=place,
        saves=saves,
        pointers=scan.pointers,
        linked=scan.linked,
        problems=scan.problems,
        only=scan.only,
        elsewhere=elsewhere,
        rollback=read_rollback(scan.root),
    )


def _by_name(rows: Iterable[Version]) -> dict[str, list[Version]]:
    by_name: dict[str, list[Version]] = {}
    for row in rows:
        by_name.setdefault(row.name, []).append(row)
    return by_name


def _storable(save: Save) -> Save:
    """A number too large for the catalog's columns is no step."""
    if save.step is not None and not -(2**63) <= save.step < 2**63:
        return save._replace(step=None, step_kind="unknown")
    return save


def read_rollback(root: Path) -> Rollback | None:
    try:
        return decode_rollback(json.loads((root / ROLLBACK_FILE).read_bytes()))
    except (OSError, ValueError):
        return None


def _is_still_there(row: Version) -> bool:
    return all(os.path.exists(f"{row.place.path}/{file.path}") for file in row.save.files[:1])


def _listed_id(save: Save) -> str:
    text = f"{save.name}\0{float(save.recorded_at or 0).hex()}"
    return blake2b(text.encode(), digest_size=8).hexdigest()


def _listed_version(save: Save, earlier: list[Version]) -> str:
    for row in reversed(earlier):
        if _times_agree(row.save, save):
            return row.id
    return _listed_id(save)


def _sizes(save: Save) -> list[tuple[str, int | None]]:
    return [(file.path, file.size) for file in save.files]


def _identify(
    scan: RunScan, save: Save, earlier: list[Version], ledger: Ledger | None, deep: bool
) -> tuple[str, Save]:
    version_id, save = _find_version(scan, save, earlier, ledger, deep)
    # A state file is rewritten after the files, so its time may still be the earlier version's.
    others = (row.save.recorded_at for row in earlier if row.id != version_id)
    if save.position is not None and any(_same_time(save.recorded_at, each) for each in others):
        save = save._replace(recorded_at=None, position=None)
    return version_id, save


def _same_time(a: float | None, b: float | None) -> bool:
    return a is not None and b is not None and abs(a - b) < 1e-3


def _times_agree(a: Save, b: Save) -> bool:
    return None in (a.recorded_at, b.recorded_at) or _same_time(a.recorded_at, b.recorded_at)


def _find_version(
    scan: RunScan, save: Save, earlier: list[Version], ledger: Ledger | None, deep: bool
) -> tuple[str, Save]:
    archived = [row for row in earlier if row.has_manifest]
    unchanged = next((row for row in archived if row.save.files == save.files), None)
    if unchanged and not save.problems and not deep:
        recorded_at = unchanged.save.recorded_at or save.recorded_at
        return unchanged.id, unchanged.save._replace(
            position=save.position, recorded_at=recorded_at
        )
    save = _storable(inspect(scan, save, deep=deep))
    if not save.problems:
        if same := unchanged or same_content(scan, save, archived, ledger):
            # What was recorded first holds: the same bytes listed anew are no new save.
            return same.id, save._replace(recorded_at=same.save.recorded_at or save.recorded_at)
        if torn := _torn_overwrite(scan, save, archived, ledger):
            save = save._replace(problems=(torn,))
    for row in reversed(earlier):
        if not row.has_manifest and _continues(row, save):
            return row.id, save
    # Repeatable, so that a pass that was killed finds its uploads again.
    taken, number = {row.id for row in earlier}, 0
    while (version_id := short_hash(save.name, sizes_and_mtimes(save), number)) in taken:
        number += 1
    return version_id, save


def _continues(row: Version, save: Save) -> bool:
    """Whether a row that was never archived stands for this save."""
    if row.save.listed:
        return _times_agree(row.save, save)
    if not row.on_disk:
        return sizes_and_mtimes(row.save) == sizes_and_mtimes(save)
    if row.status != "complete":
        return True
    # Without hashes, only sizes and steps can tell a touched save from a new one.
    return _sizes(row.save) == _sizes(save) and row.save.step == save.step and not save.problems


def _holds(scan: RunScan, file: FileEntry, was: FileEntry | None, blob: Blob | None) -> bool:
    """Whether a file has the content that a manifest records."""
    if file == was:
        return True
    if blob is None or file.size != blob.size:
        return False
    from ckptflow.transfer.hashing import matches

    try:
        return matches(scan.root / file.path, blob)
    except OSError:
        return False


def _blobs(row: Version, ledger: Ledger | None) -> dict[str, Blob]:
    manifest = ledger.try_manifest(row.id) if ledger else None
    if not isinstance(manifest, Manifest):
        return {}
    return {file.path: stored.blob for file, stored in manifest.objects}


def same_content(
    scan: RunScan, save: Save, archived: list[Version], ledger: Ledger | None
) -> Version | None:
    """The archived version that these files are, after a touch, a copy or a restore."""
    stamps = sizes_and_mtimes(save)
    alike = [row for row in reversed(archived) if _sizes(row.save) == _sizes(save)]
    alike.sort(key=lambda row: (sizes_and_mtimes(row.save) != stamps, not row.on_disk))
    for row in alike[:_VERSIONS_COMPARED]:
        blobs = _blobs(row, ledger)
        pairs = sorted(zip(save.files, row.save.files, strict=True), key=lambda p: p[0].size or 0)
        if all(_holds(scan, file, was, blobs.get(file.path)) for file, was in pairs):
            return row
    return None


def _torn_overwrite(
    scan: RunScan, save: Save, archived: list[Version], ledger: Ledger | None
) -> Problem | None:
    last = next((file for file in save.files if file.path == save.written_last), None)
    if last is None:
        return None
    stamp = (last.path, last.size, last.mtime_ns)
    row = next((row for row in reversed(archived) if stamp in sizes_and_mtimes(row.save)), None)
    if row is None or not (blobs := _blobs(row, ledger)):
        return None
    before = {file.path: file for file in row.save.files}
    if not _holds(scan, last, before[last.path], blobs.get(last.path)):
        return None
    for file in save.files:
        # After a restore or a chmod, only the times show that it was not written again, alike.
        is_later = file.mtime_ns > last.mtime_ns and file.token[0] >= last.token[0]
        left_behind = last == before[last.path] or is_later
        if file.role != "weights" or file.path not in before or not left_behind:
            continue
        if not _holds(scan, file, before[file.path], blobs.get(file.path)):
            message = (
                f"{file.path} changed but {save.written_last}, which is written after it, did not: "
                "a save over this checkpoint was cut short"
            )
            return Problem("corrupt", message)
    return None


def shares_a_checkpoint(scan: RunScan, rows: list[Version], ledger: Ledger) -> bool:
    """Whether a folder holds any save that a run is known to have made."""
    by_name = _by_name(rows)
    for save in scan.saves:
        earlier = by_name.get(save.name, [])
        for row in earlier:
            if save.listed and _same_time(row.save.recorded_at, save.recorded_at):
                return True
            if save.files and not save.listed and row.save.files == save.files:
                return True
        archived = [row for row in earlier if row.has_manifest]
        if not save.listed and same_content(scan, save, archived, ledger):
            return True
    return False
