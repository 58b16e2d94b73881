"""What one host's folder holds of each save."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from statistics import median_low

from ckptflow.archive.claims import files_stamp
from ckptflow.archive.layout import short_hash
from ckptflow.archive.parts import Held
from ckptflow.formats.common.names import is_numbered_save_name, parse_folder_name
from ckptflow.formats.common.roles import role_of
from ckptflow.formats.sharing import is_named_like_an_export, is_private
from ckptflow.lineage.times import last_activity, quiet_for
from ckptflow.model.checkpoints import FINAL_MODEL, OWN_PREFIX, Checkpoint, FileEntry
from ckptflow.scan.inspection import inspect
from ckptflow.scan.result import RunScan
from ckptflow.sources.base import status_at
from ckptflow.sources.held import is_copied
from ckptflow.workdir.moving import units
from ckptflow.workdir.writers import open_for_writing, stamps_of

_TENSORS = ("weights", "optimizer", "rng")
_STATE = (*_TENSORS, "scheduler", "state")


@dataclass(frozen=True, slots=True)
class Share:
    """A folder, or the per-rank files of one step. `unit` is the same on every host."""

    unit: str
    checkpoints: Sequence[Checkpoint]
    leftovers: tuple[tuple[str, int], ...] = ()  # the files among them that are not of this save

    @property
    def files(self) -> list[FileEntry]:
        return [file for save in self.checkpoints for file in save.files]

    @property
    def step(self) -> int | None:
        return self.checkpoints[0].step

    @property
    def stamp(self) -> str:
        return short_hash(*map(files_stamp, self.checkpoints))

    @property
    def saved_at(self) -> float:
        tensors = [file for file in self.files if file.role in _TENSORS]
        return max(file.mtime_ns for file in tensors or self.files) / 1e9

    @property
    def is_an_export(self) -> bool:
        """A final or best model, which the first host writes whole."""
        is_named = all(is_named_like_an_export(save) for save in self.checkpoints)
        return is_named and not any(is_private(file.path) for file in self.files)

    def noted(self, since: int) -> Held:
        files = [(f.path, f.role, f.size or 0, f.mtime_ns) for f in self.files]
        return Held(self.stamp, files, since, leftovers=self.leftovers)

    def without_leftovers(self, held: Held | None) -> "Share":
        """A save made since the host resumed has none of the training state that lay there."""
        if held is None:
            return self
        old = {*held.leftovers}
        before = old | {(path, mtime) for path, role, _, mtime in held.files if role in _STATE}
        now = {(file.path, file.mtime_ns) for file in self.files}
        tensors = ((f.path, f.mtime_ns) for f in self.files if f.role in _TENSORS)
        if held.until is not None and not before.issuperset(tensors):
            old = before
        saves = [
            save._replace(files=files)
            for save in self.checkpoints
            if (files := tuple(f for f in save.files if (f.path, f.mtime_ns) not in old))
        ]
        return Share(self.unit, saves, tuple(sorted(old & now)))

    def continues(self, held: Held) -> bool:
        """Whether it has only grown since, as a save does that was caught early."""
        now = {file.path: (file.size or 0, file.mtime_ns) for file in self.files}
        return all(
            path in now and (now[path] == (size, mtime) or now[path][0] > size)
            for path, role, size, mtime in held.files
            if role != "other"
        )

    def only_adds_to(self, held: Held) -> bool:
        now = {(file.path, file.mtime_ns) for file in self.files}
        return all((path, mtime) in now for path, role, _, mtime in held.files if role != "other")

    def is_half_saved_over(self, held: Held) -> bool:
        now = {(file.path, file.size or 0, file.mtime_ns) for file in self.files}
        tensors = [(p, s, m) for p, role, s, m in held.files if role in ("weights", "optimizer")]
        kept, paths = [each in now for each in tensors], {file.path for file in self.files}
        is_rewritten = any(each not in now and each[0] in paths for each in tensors)
        return any(kept) and is_rewritten and not self.continues(held)


def shares_in(scan: RunScan) -> list[Share]:
    """Oldest first."""
    saves: dict[str, list[Checkpoint]] = {}
    for save in scan.checkpoints:
        if save.files and not (save.listed or save.staging):
            saves.setdefault(_unit_of(save), []).append(save)
    shares = (Share(unit, sorted(each)) for unit, each in saves.items())
    return sorted(shares, key=lambda share: (share.saved_at, share.step or 0))


def _unit_of(save: Checkpoint) -> str:
    if save.name == FINAL_MODEL or (save.rank is None and (save.is_folder or "best" in save.name)):
        return save.name
    if save.step is not None:
        return f"step {save.step}"
    return save.name if save.rank is None else save.family or save.name


def with_scant_shares(scan: RunScan) -> RunScan:
    """A host may have too little of a save for a scan to know it, such as one random state."""
    return replace(scan, checkpoints=(*scan.checkpoints, *_unrecognised_folders(scan)))


def _unrecognised_folders(scan: RunScan) -> Iterator[Checkpoint]:
    known = {file.path.partition("/")[0] for save in scan.checkpoints for file in save.files}
    try:
        entries = scan.source.list(scan.root)
    except OSError:
        return
    for name, kind in entries:
        if kind == "folder" and name not in known and is_numbered_save_name(name):
            files = tuple(sorted(_files_below(scan, name)))
            if any(is_private(file.path) for file in files):
                save = parse_folder_name(name, "unknown").as_save(name, "torch")
                yield save._replace(files=files, is_folder=True)


def _files_below(scan: RunScan, folder: str) -> Iterator[FileEntry]:
    for name, kind in scan.source.list(scan.locate(folder)):
        path = f"{folder}/{name}"
        if kind == "folder" and not name.startswith(OWN_PREFIX):
            yield from _files_below(scan, path)
        elif kind == "file" and (status := status_at(scan.source, scan.locate(path))):
            role = role_of(path.partition("/")[2])
            yield FileEntry(path, role, status.size, status.mtime_ns, status.token)


def obstacle(scan: RunScan, share: Share, settle: float) -> str | None:
    """Why it cannot be sent yet. That files are missing is for the union of the parts to show."""
    now = time.time()
    for save in (inspect(scan, each) for each in share.checkpoints):
        if damage := [text for kind, text in save.problems if kind != "missing_file"]:
            return "; ".join(damage)
        if not save.checkable and quiet_for(save, now, now) < settle:
            return "it changed too recently"
    if is_copied(scan.source, share.files):
        return None
    paths = [unit for save in share.checkpoints for unit in units(save)]
    return open_for_writing(stamps_of(Path(scan.root), paths))


def is_settling(share: Share, settle: float) -> bool:
    return any(abs(time.time() - last_activity(save)) < settle for save in share.checkpoints)


def usual_interval(times: Sequence[float]) -> float | None:
    gaps = [b - a for a, b in pairwise(sorted(times)) if b > a]
    return median_low(gaps) if gaps else None
