"""Tells which version each save on disk is, reading as little of it as possible."""

from __future__ import annotations

from collections.abc import Iterable
from hashlib import blake2b
from typing import TYPE_CHECKING

from ckptflow.archive.layout import short_hash
from ckptflow.errors import DamagedObjectError
from ckptflow.model.history import DiskView, Rollback
from ckptflow.model.saves import FileEntry, Problem, Save
from ckptflow.model.versions import Place, Version, sizes_and_mtimes
from ckptflow.scan.inspection import inspect
from ckptflow.scan.result import RunScan
from ckptflow.sources.base import kind_at
from ckptflow.transfer.objects import Content
from ckptflow.workdir.names import ROLLBACK_FILE

if TYPE_CHECKING:  # `latest` on a folder alone should not wait for these
    from ckptflow.archive.ledger import Ledger

_VERSIONS_COMPARED = 4  # a name such as last.ckpt can have thousands


def view_disk(
    scan: RunScan,
    host: str,
    rows: Iterable[Version] = (),
    ledger: Ledger | None = None,
    *,
    deep: bool = False,
) -> DiskView:
    place = Place(host, scan.root)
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
        if row.on_disk and row.place.path != place.path and _is_still_there(scan, row)
    )
    return DiskView(
        place=place,
        saves=saves,
        pointers=scan.pointers,
        linked=scan.linked,
        problems=scan.problems,
        only=scan.only,
        elsewhere=elsewhere,
        rollback=read_rollback(scan),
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


def read_rollback(scan: RunScan) -> Rollback | None:
    """The rollback that is noted in the folder itself."""
    try:
        with scan.source.open(scan.locate(ROLLBACK_FILE)) as file:
            data = file.read()
    except OSError:
        return None
    from ckptflow.archive.codec import decode_or_none
    from ckptflow.archive.records import RollbackRecord

    record = decode_or_none(data, RollbackRecord)
    return Rollback(record.versions, record.newest, record.path) if record else None


def _is_still_there(scan: RunScan, row: Version) -> bool:
    paths = (f"{row.place.path}/{file.path}" for file in row.save.files[:1])
    return all(kind_at(scan.source, path, follow=True) for path in paths)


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


def _holds(scan: RunScan, file: FileEntry, was: FileEntry | None, content: Content | None) -> bool:
    """Whether a file has the content that a manifest records."""
    if file == was:
        return True
    if content is None or file.size != content.size:
        return False
    from ckptflow.transfer.hashing import matches

    try:
        return matches(scan.source, scan.locate(file.path), content)
    except OSError:
        return False


def _contents(row: Version, ledger: Ledger | None) -> dict[str, Content]:
    manifest = ledger.try_manifest(row.id) if ledger else None
    if manifest is None or isinstance(manifest, DamagedObjectError):
        return {}
    return {file.path: stored.content for file, stored in manifest.files}


def same_content(
    scan: RunScan, save: Save, archived: list[Version], ledger: Ledger | None
) -> Version | None:
    """The archived version that these files are, after a touch, a copy or a restore."""
    stamps = sizes_and_mtimes(save)
    alike = [row for row in reversed(archived) if _sizes(row.save) == _sizes(save)]
    alike.sort(key=lambda row: (sizes_and_mtimes(row.save) != stamps, not row.on_disk))
    for row in alike[:_VERSIONS_COMPARED]:
        contents = _contents(row, ledger)
        pairs = sorted(zip(save.files, row.save.files, strict=True), key=lambda p: p[0].size or 0)
        if all(_holds(scan, file, was, contents.get(file.path)) for file, was in pairs):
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
    if row is None or not (contents := _contents(row, ledger)):
        return None
    before = {file.path: file for file in row.save.files}
    if not _holds(scan, last, before[last.path], contents.get(last.path)):
        return None
    for file in save.files:
        # After a restore or a chmod, only the times show that it was not written again, alike.
        is_later = file.mtime_ns > last.mtime_ns
        is_later = is_later and not scan.source.changed_before(file.token, last.token)
        left_behind = last == before[last.path] or is_later
        if file.role != "weights" or file.path not in before or not left_behind:
            continue
        if not _holds(scan, file, before[file.path], contents.get(file.path)):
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
