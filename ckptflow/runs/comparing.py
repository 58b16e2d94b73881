"""Compares the files of a save on disk with a version that is known."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ckptflow.errors import DamagedObjectError
from ckptflow.model.saves import Checkpoint, FileEntry
from ckptflow.model.versions import Version
from ckptflow.scan.result import RunScan
from ckptflow.transfer.objects import Content

if TYPE_CHECKING:  # `latest` on a folder alone should not wait for these
    from ckptflow.archive.ledger import Ledger

DATA = ("weights", "optimizer")


def holds(scan: RunScan, file: FileEntry, was: FileEntry | None, content: Content | None) -> bool:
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


def contents_of(row: Version, ledger: Ledger | None) -> dict[str, Content]:
    manifest = ledger.try_manifest(row.id) if ledger else None
    if manifest is None or isinstance(manifest, DamagedObjectError):
        return {}
    return {file.path: stored.content for file, stored in manifest.files}


def is_same_save(scan: RunScan, save: Checkpoint, row: Version, ledger: Ledger | None) -> bool:
    """Whether files were added, removed or edited, but none of the tensors that it had."""
    before = {file.path: file for file in row.save.files}
    common = [file for file in save.files if file.role in DATA and file.path in before]
    if row.status != "complete" or row.save.step != save.step:
        return False
    if not any(file.role == "weights" for file in common):
        return False
    contents = contents_of(row, ledger) if row.has_manifest else {}
    for file in sorted(common, key=lambda file: file.size or 0):
        was = before[file.path]
        is_untouched = (file.size, file.mtime_ns) == (was.size, was.mtime_ns)
        if not (holds(scan, file, was, contents.get(file.path)) if contents else is_untouched):
            return False
    # A frozen model that was saved again, with another state, is another save.
    last = next((file for file in save.files if file.path == save.written_last), None)
    rewritten = all(file.mtime_ns != before[file.path].mtime_ns for file in common)
    if last and rewritten and last.path in before:
        return holds(scan, last, before[last.path], contents.get(last.path))
    return True
