"""Tells which archived version each of a host's shares belongs to."""

from collections.abc import Mapping, Sequence

from ckptflow.archive.claims import files_stamp
from ckptflow.archive.ledger import Ledger
from ckptflow.archive.manifest import Manifest, as_written
from ckptflow.formats.common.names import group_by
from ckptflow.formats.sharing import is_private
from ckptflow.model.checkpoints import Checkpoint, FileEntry, Problem
from ckptflow.model.history import DiskView, FolderReport
from ckptflow.model.nodes import WRITER, Node
from ckptflow.model.versions import Place, Version
from ckptflow.runs.resting import changed_at
from ckptflow.runs.shares import Share
from ckptflow.scan.result import RunScan
from ckptflow.transfer.hashing import matches

_NOT_WHOLE = Problem("missing_file", "the archive lacks a host's part of it")


def view_shares(
    scan: RunScan,
    host: str,
    node: Node,
    rows: Sequence[Version],
    ledger: Ledger,
    aside: Mapping[str, Checkpoint],
) -> DiskView:
    """A share of a save that is not whole in the archive counts as cut short."""
    archived = {row.id: row for row in rows if row.has_manifest}
    by_name, saves = group_by(archived.values(), lambda row: row.name), {}
    for save in (each for each in scan.known if each.files and not each.listed):
        # A host may have sent its loose optimizer file under a name of its own.
        for row in (v for f in save.files if f.path != save.name for v in by_name.get(f.path, ())):
            if own := tuple(file for file in save.files if stamp(file) in stamps_in(row)):
                saves[row.id] = row.checkpoint._replace(files=own)
                save = save._replace(files=tuple(f for f in save.files if f not in own))
        named = reversed(by_name.get(save.name, []))
        if whole := next((v for v in named if _is_a_share_of(v, save, scan, node, ledger)), None):
            saves[whole.id] = whole.checkpoint._replace(files=save.files)
        elif not (node.number and Share("", [save]).is_an_export):
            saves[files_stamp(save)] = save._replace(problems=(_NOT_WHOLE,))
    others = {
        each: archived[each].checkpoint._replace(files=save.files)
        for each, save in aside.items()
        if each in archived and each not in saves
    }
    place = Place(host, scan.root)
    return DiskView(
        place=place,
        checkpoints=[*saves.items(), *others.items()],
        aside=frozenset(others),
        pointers=scan.pointers,
        pointed_at=scan.pointed_at,
        linked=scan.linked,
        report=FolderReport(WRITER, place, None, frozenset([*saves, *others])),
    )


def stamps_in(row: Version) -> set[tuple[str, int | None, int]]:
    """Of all the files that any host has sent."""
    dropped = (file for file, _ in row.slimming.dropped) if row.slimming else ()
    return {(as_written(f.path), f.size, f.mtime_ns) for f in (*row.checkpoint.files, *dropped)}


def stamp(file: FileEntry) -> tuple[str, int | None, int]:
    return file.path, file.size, file.mtime_ns


def _is_a_share_of(
    row: Version, save: Checkpoint, scan: RunScan, node: Node, ledger: Ledger
) -> bool:
    """A file that several hosts wrote alike is on record with the time of only one of them."""
    needed, stamps = (
        [file for file in save.files if file.role != "other"] or save.files,
        stamps_in(row),
    )
    others = [file for file in needed if stamp(file) not in stamps]
    sizes = {each[:2] for each in stamps} if others else set()
    if any(is_private(file.path) or (file.path, file.size) not in sizes for file in others):
        return False
    if len(others) < len(needed) and ("{" in save.series or not others):
        return True
    if len(others) == len(needed) and changed_at(scan, others) > (
        row.archived_at or row.expired_at or 0
    ):
        return False
    if "{" in save.series:
        return True
    # The next save under this name may have been written before that one was whole.
    manifest = ledger.try_manifest(row.id)
    return isinstance(manifest, Manifest) and all(
        matches(scan.source, scan.locate(file.path), stored.content)
        for file, stored in manifest.as_held_by(node.number, (f.path for f in others)).files
    )
