"""What a scan is asked, and what it answers."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from ckptflow.model.checkpoints import (
    FINAL_MODEL,
    Aside,
    Checkpoint,
    FileEntry,
    Pointer,
    RunProblem,
)
from ckptflow.sources.base import FileSource
from ckptflow.text import run_name


@dataclass(frozen=True, slots=True, kw_only=True)
class ScanOptions:
    patterns: tuple[str, ...] = ()  # the user's own names, such as "snap_{step}.bin"
    exclude: tuple[str, ...] = ()  # real paths never entered: the archive and the catalog
    excluded: tuple[tuple[str, str], ...] = ()  # the user's globs, each after the path it is for
    nearest: bool = False  # one run is wanted: data sets, and most of what lies below it, are not
    webhook: str | None = field(default=None, repr=False)  # a file that holds it is a secret
    secrets_wanted: tuple[str, ...] = ()  # patterns of the real paths that `include` spells out


class Above(NamedTuple):
    """A folder between the source and a run's home."""

    location: str
    ways: frozenset[str]  # its entries that are runs, or lead to them
    is_shared: bool  # its settings are the run's too; otherwise the run only counts its files


@dataclass(frozen=True, slots=True, kw_only=True)
class RunScan:
    """One run as found in a source, from names, file status and state files alone."""

    name: str  # its path from the source's parent
    source: FileSource = field(compare=False, repr=False)
    root: str  # the real path of the folder that names and paths are relative to
    origin: str  # what identifies it: `root`, or a lone file with a name of its own
    checkpoints: tuple[Checkpoint, ...] = ()
    aside: tuple[Aside, ...] = ()  # they are not among `checkpoints`
    withheld: tuple[FileEntry, ...] = ()  # secrets, which lie in saves and are no part of them
    copies: Mapping[str, str] = field(default_factory=dict)  # `resume`'s own -> the original
    pointers: tuple[Pointer, ...] = ()
    state_files: tuple[FileEntry, ...] = ()  # pointer files among them
    links: Mapping[str, str] = field(default_factory=dict)  # link -> the checkpoint it leads into
    # Links that are saves or their files -> the real path, which lies outside the run.
    followed: Mapping[str, str] = field(default_factory=dict)
    # Checkpoints that links elsewhere in the source lead into. Those links are not the run's own.
    linked_from_outside: frozenset[str] = frozenset()
    problems: tuple[RunProblem, ...] = ()
    only: str | None = None  # set if the source was this one checkpoint: others were not looked at
    notes: tuple[str, ...] = ()  # on readings of its folders that could have gone otherwise
    # Files whose content is known without reading them -> its digest.
    digests: Mapping[FileEntry, str] = field(default_factory=dict, compare=False, repr=False)

    # What the source around it shows. A scan of the run alone does not renew these.
    home: str = ""  # the real path of a folder around `root` that holds the run's settings
    neighbours: tuple[str, ...] = ()  # other runs' folders within `home` or `root`
    above: tuple[Above, ...] = ()  # the nearest first

    def __post_init__(self) -> None:
        object.__setattr__(self, "name", run_name(self.name))

    @property
    def owned(self) -> set[str]:
        """The real paths of its saves, state files and links."""
        loose = (s for s in self.checkpoints if not s.is_folder or s.name == FINAL_MODEL)
        files = [*(f for save in loose for f in save.files), *self.withheld, *self.state_files]
        paths = {*(file.path for file in files), *self.links, *self.copies}
        paths |= {save.name for save in self.checkpoints if save.name != FINAL_MODEL}
        return {f"{self.root}/{path}" for path in paths}

    @property
    def known(self) -> tuple[Checkpoint, ...]:
        """All but its unknown files, which come first."""
        return self.checkpoints[bool(self.checkpoints) and self.checkpoints[0].is_unknown :]

    def whole_aside(self, version: str | None = None) -> list[Aside]:
        """One that was cut short leaves its id to the save that the job makes in its place."""
        return [e for e in self.aside if e.kind != "cut" and version in (None, e.version)]

    @property
    def linked(self) -> tuple[str, ...]:
        return tuple(sorted({*self.links.values(), *self.linked_from_outside}))

    @property
    def pointed_at(self) -> float:
        """When its pointer files were last written."""
        paths = {pointer.path for pointer in self.pointers}
        return max((f.mtime_ns for f in self.state_files if f.path in paths), default=0) / 1e9

    def path_to(self, location: str) -> str:
        """From `root`, and with `../` if it lies outside."""
        folder, way_up = self.root, ""
        while not f"{location}/".startswith(f"{folder}/"):
            folder, way_up = folder.rpartition("/")[0], f"{way_up}../"
        return (way_up + location[len(folder) + 1 :]).rstrip("/") or "."

    def locate(self, path: str) -> str:
        """Where the source has a file or a checkpoint of this run."""
        return self.root if path == FINAL_MODEL else f"{self.root}/{path}"
