"""Finds old saves that were copied under another name, as by `cp -r checkpoint-200 best`."""

from __future__ import annotations

import posixpath
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from ckptflow.model.saves import Checkpoint, FileEntry
from ckptflow.model.versions import Version
from ckptflow.runs.comparing import DATA, contents_of, holds
from ckptflow.scan.result import RunScan

if TYPE_CHECKING:
    from ckptflow.archive.ledger import Ledger

_SAMPLES = 16
_SAMPLE_SIZE = 64 << 10


def find_duplicates(
    scan: RunScan,
    found: Sequence[tuple[str, Checkpoint]],
    known: Mapping[str, Version],
    ledger: Ledger | None,
) -> dict[str, str]:
    """The original of each new version that has one. A copy of a series' last save needs none."""
    on_disk = {version_id: save for version_id, save in found if _is_candidate(save)}
    new = [each for each in on_disk if each not in known or known[each].status != "complete"]
    if not new:
        return {}
    saves = {row.id: row.save for row in known.values() if row.has_manifest} | on_disk
    passed = _passed_saves(saves)
    originals = {}
    for version_id in new:
        copy = on_disk[version_id]
        for other in reversed(passed.get(copy.step, [])):
            if other in originals or not (pairs := _paired_files(copy, saves[other])):
                continue
            if other in on_disk:
                is_same = all(_look_alike(scan, a, b) for a, b in pairs)
            else:
                contents = contents_of(known[other], ledger)
                is_same = all(holds(scan, a, None, contents.get(b.path)) for a, b in pairs)
            if is_same:
                originals[version_id] = other
                break
    return originals


def _is_candidate(save: Checkpoint) -> bool:
    return not (save.listed or save.problems) and save.step is not None and save.rank is None


def _passed_saves(saves: Mapping[str, Checkpoint]) -> dict[int | None, list[str]]:
    """By step, those of numbered series that have a higher step too."""
    highest: dict[str, int] = {}
    for save in saves.values():
        highest[save.series] = max(highest.get(save.series, 0), save.step or 0)
    passed: dict[int | None, list[str]] = {}
    for version_id, save in saves.items():
        if "{" in save.series and _is_candidate(save) and (save.step or 0) < highest[save.series]:
            passed.setdefault(save.step, []).append(version_id)
    return passed


def _paired_files(a: Checkpoint, b: Checkpoint) -> list[tuple[FileEntry, FileEntry]]:
    """Their tensor files side by side; none unless all have the same sizes."""
    if a.series == b.series:
        return []
    ours, theirs = _tensor_files(a.files), _tensor_files(b.files)
    alike = [file.size for file in ours] == [file.size for file in theirs]
    return list(zip(ours, theirs, strict=True)) if alike else []


def _tensor_files(files: Iterable[FileEntry]) -> list[FileEntry]:
    return sorted((f for f in files if f.role in DATA), key=lambda f: posixpath.basename(f.path))


def _look_alike(scan: RunScan, a: FileEntry, b: FileEntry) -> bool:
    """Samples will do: only the order of two saves of one step depends on it."""

    def sample(file: FileEntry, start: int) -> bytes:
        at = scan.locate(file.path)
        return b"".join(scan.source.read_range(at, start, _SAMPLE_SIZE, _SAMPLE_SIZE))

    size = a.size or 0
    starts = range(0, size, max(_SAMPLE_SIZE, size // _SAMPLES))
    try:
        return all(sample(a, start) == sample(b, start) for start in starts)
    except OSError:
        return False
