"""What one host's folder holds of each save."""

from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, replace

from ckptflow.formats.common.names import is_numbered_save_name, parse_folder_name
from ckptflow.formats.common.roles import role_of
from ckptflow.formats.sharing import is_named_like_an_export, is_private
from ckptflow.model.checkpoints import FINAL_MODEL, OWN_PREFIX, Checkpoint, FileEntry
from ckptflow.scan.result import RunScan
from ckptflow.sources.base import status_at

_TENSORS = ("weights", "optimizer", "rng")


@dataclass(frozen=True, slots=True)
class Share:
    """A folder, or the per-rank files of one step. `unit` is the same on every host."""

    unit: str
    checkpoints: Sequence[Checkpoint]

    @property
    def files(self) -> list[FileEntry]:
        return [file for save in self.checkpoints for file in save.files]

    @property
    def step(self) -> int | None:
        return self.checkpoints[0].step

    @property
    def tensors(self) -> list[FileEntry]:
        """Those whose times tell when it was saved."""
        return [file for file in self.files if file.role in _TENSORS] or self.files

    @property
    def saved_at(self) -> float:
        return max(file.mtime_ns for file in self.tensors) / 1e9

    @property
    def is_an_export(self) -> bool:
        """A final or best model, which the first host writes whole."""
        is_named = all(is_named_like_an_export(save) for save in self.checkpoints)
        return is_named and not any(is_private(file.path) for file in self.files)

    def without(self, paths: Container[str]) -> "Share":
        kept = ((s, tuple(f for f in s.files if f.path not in paths)) for s in self.checkpoints)
        return Share(self.unit, [save._replace(files=files) for save, files in kept if files])


def shares_in(scan: RunScan) -> list[Share]:
    """Oldest first."""
    saves: dict[str, list[Checkpoint]] = {}
    for save in scan.known:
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
    scant = tuple(_unrecognised_folders(scan))
    return replace(scan, checkpoints=(*scan.known, *scant)) if scant else scan


def _unrecognised_folders(scan: RunScan) -> Iterator[Checkpoint]:
    known = {file.path.partition("/")[0] for save in scan.known for file in save.files}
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
