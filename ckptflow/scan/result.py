"""What a scan is asked, and what it answers."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from ckptflow.model.saves import FINAL_MODEL, FileEntry, Pointer, RunProblem, Save
from ckptflow.sources.base import FileSource


@dataclass(frozen=True, slots=True, kw_only=True)
class ScanOptions:
    patterns: tuple[str, ...] = ()  # the user's own names, such as "snap_{step}.bin"
    exclude: tuple[str, ...] = ()  # real paths never entered: the archive and the catalog


@dataclass(frozen=True, slots=True, kw_only=True)
class RunScan:
    """One run as found in a source, from names, file status and state files alone."""

    name: str  # its path from the source's parent
    source: FileSource = field(compare=False, repr=False)
    root: str  # the real path of the folder that names and paths are relative to
    origin: str  # what identifies it: `root`, or a lone file with a name of its own
    saves: tuple[Save, ...] = ()
    pointers: tuple[Pointer, ...] = ()
    state_files: tuple[FileEntry, ...] = ()  # pointer files among them
    links: Mapping[str, str] = field(default_factory=dict)  # link -> the checkpoint it leads into
    # Links that are saves or their files -> the real path, which lies outside the run.
    followed: Mapping[str, str] = field(default_factory=dict)
    # Checkpoints that links elsewhere in the source lead into. Those links are not the run's own.
    linked_from_outside: frozenset[str] = frozenset()
    problems: tuple[RunProblem, ...] = ()
    only: str | None = None  # set if the source was this one checkpoint: others were not looked at

    @property
    def linked(self) -> tuple[str, ...]:
        return tuple(sorted({*self.links.values(), *self.linked_from_outside}))

    @property
    def pointed_at(self) -> float:
        """When its pointer files were last written."""
        paths = {pointer.path for pointer in self.pointers}
        return max((f.mtime_ns for f in self.state_files if f.path in paths), default=0) / 1e9

    def locate(self, path: str) -> str:
        """Where the source has a file or a checkpoint of this run."""
        return self.root if path == FINAL_MODEL else f"{self.root}/{path}"
