"""The shape of each record in an archive. Fields may be added, with a default; none may change."""

import math
from dataclasses import dataclass
from typing import Annotated, Generic, Literal, TypeVar, cast

from msgspec import Meta, Struct

from ckptflow.model.access import Access
from ckptflow.model.checkpoints import (
    FINAL_MODEL,
    OWN_PREFIX,
    FileEntry,
    FolderId,
    Mode,
    Role,
    StepKind,
)
from ckptflow.model.forks import Origin
from ckptflow.model.health import Stamp
from ckptflow.model.values import Values
from ckptflow.model.versions import Place, TimeSource
from ckptflow.stores.keys import is_key

T = TypeVar("T")

# What the catalog's columns can hold.
Time = Annotated[float, Meta(ge=0, le=1e11)]
Number = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
Count = Annotated[int, Meta(ge=0, le=2**62)]
# The surrogates that are let through stand for the bytes of a name that is not UTF-8.
Text = Annotated[str, Meta(pattern="^[^\ud800-\udc7f\udd00-\udfff]*$")]
Real = float | Literal["nan", "inf", "-inf"]  # JSON has no such numbers


def as_real(value: float) -> Real:
    return value if math.isfinite(value) else cast(Real, str(value))


def require_inside(path: str) -> str:
    if not is_key(path):
        raise ValueError(f"the path {path!r} would lead out of the run folder")
    if path.startswith(OWN_PREFIX):
        raise ValueError(f"the path {path!r} is reserved")
    return path


class Record(Struct, frozen=True):
    pass


class FormatRecord(Record, frozen=True):
    format_version: int


class PlaceRecord(Record, frozen=True):
    host: str
    path: str


class Top(Record, frozen=True):
    """The folder that a run's last start was given, if its job may make a new one below that."""

    place: Place
    beside: tuple[Text, ...] = ()  # the paths below it that had saves by then, but no run
    is_open: bool = True  # until its start is known to make no more folders
    is_alone: bool = False  # `exec` was given its name, so no run of another name is its own
    is_watched: bool = False  # by `exec`, so its job may begin again in a further folder
    is_contested: bool = False  # another run's start awaited a folder there at the same time


class RunRecord(Record, frozen=True):
    places: list[PlaceRecord]
    wanted: Text | None = None
    directories: tuple[tuple[Place, FolderId], ...] = ()  # those that it was seen in, oldest first
    home: Text | None = None  # what its keys are made from, if that is not its name
    formerly: tuple[Text, ...] = ()
    cataloged_as: Text | None = None  # until a rename has moved its catalog
    top: Top | None = None


class RegistryRecord(Record, frozen=True):
    runs: dict[Text, RunRecord]


class EventRecord(Record, frozen=True):
    id: Text
    action: Text
    occurred_at: Time
    name: Text | None
    version: Text | None
    host: Text | None
    flow_run_id: Text | None


class PieceRecord(Record, frozen=True):
    # Below the run's `_data/_pieces/`: the version that added it, its BLAKE3, and its planes.
    object: Annotated[str, Meta(pattern=r"^[0-9a-f]+/[0-9a-f]{64}\.[14]$")]
    size: Count  # in the store
    checksum: str | None
    extents: tuple[tuple[Count, Count], ...]


class FileRecord(Record, frozen=True, omit_defaults=True):
    path: Text
    role: Role
    size: Annotated[int, Meta(ge=0, le=2**63 - 1)]
    mtime_ns: Number
    ctime_ns: Number  # with `inode`, the change token
    inode: Annotated[int, Meta(ge=0)]
    block_size: int
    blake3: tuple[str, ...]
    checksum: str | None
    node: Count | None = None  # in a save from several hosts: the one that alone needs it
    pieces: tuple[PieceRecord, ...] = ()  # if it is compressed
    seal: str = ""  # a hash over `blake3` and `pieces`, which only a restore would try together
    access: Access | None = None

    def __post_init__(self) -> None:
        require_inside(self.path)
        bytes.fromhex("".join(self.blake3))
        if self.inode >> 64:
            raise ValueError("the inode has more than 64 bits")


class SlimRecord(Record, frozen=True):
    at: Time
    dropped: tuple[tuple[FileEntry, Text], ...]  # each with its digest

    def __post_init__(self) -> None:
        for file, _ in self.dropped:
            ctime_ns, inode = file.token
            numbers = (file.size or 0, file.mtime_ns, ctime_ns)
            if inode >> 64 or any(not -(2**63) <= number < 2**63 for number in numbers):
                raise ValueError(f"a number of {file.path!r} has more than 64 bits")


class NoteRecord(Record, frozen=True):
    kind: Text
    message: Text


class ManifestRecord(Record, frozen=True, omit_defaults=True):
    format_version: int
    run: str
    version: Annotated[str, Meta(pattern="^[0-9a-f]+$")]
    name: Text
    format: Text
    series: Text
    step: Number | None
    step_kind: StepKind
    epoch: float | None
    rank: Annotated[int, Meta(ge=0, le=2**31)] | None
    family: Text | None
    revision: Number
    is_folder: bool
    resumable: bool | None
    world_size: Number | None
    best: Text | None
    final_step: Number | None
    written_last: Text | None
    saved_at: Time | None
    time_source: TimeSource
    host: Text
    run_path: Text
    archived_at: Time
    flow_run_id: Text | None
    metrics: dict[Text, Real]
    notes: list[NoteRecord]
    files: list[FileRecord]
    checkable: bool = True
    arrival: Count = 0
    first_seen: Time | None = None
    start: Text = ""
    job: Number = 0
    writer: Text = ""
    save_id: Text = ""
    lacked: tuple[Text, ...] = ()
    values: Values | None = None
    modes: tuple[tuple[Text, Mode], ...] = ()
    nodes: Count = 0  # how many hosts each wrote a part of it
    slimming: SlimRecord | None = None
    expiry: EventRecord | None = None  # only in the copy that is kept of an expired version's

    def __post_init__(self) -> None:
        """Its paths will be written to and deleted."""
        if not self.files or len({file.path for file in self.files}) < len(self.files):
            raise ValueError("its list of files is empty or names one twice")
        if self.name != FINAL_MODEL:
            inside = f"{require_inside(self.name)}/"
            if self.is_folder and not all(file.path.startswith(inside) for file in self.files):
                raise ValueError(f"it lists files outside {self.name}")


class PinRecord(Record, frozen=True):
    name: str
    is_plain: bool = True  # False: it came with a name, and goes with it


class ForkRecord(Record, frozen=True):
    home: Text  # of the fork


class DamageRecord(Record, frozen=True):
    problems: list[tuple[Text, str]]  # a finding's kind and message


class StateFileRecord(Record, frozen=True):
    path: str
    mtime_ns: Number
    blake3: str
    access: Access | None = None

    def __post_init__(self) -> None:
        require_inside(self.path)


class SnapshotRecord(Record, frozen=True):
    files: list[StateFileRecord]
    pointers: dict[str, str]  # a pointer file -> the checkpoint that it names
    pointed_at: float
    pointed_in: tuple[str, str]  # host and folder
    links: dict[str, str]
    linked: tuple[str, ...]
    digest: Annotated[str, Meta(pattern="^[0-9a-f]+$")]


class FolderRecord(Record, frozen=True):
    host: Text
    path: Text
    folder_id: FolderId | None
    versions: list[str]
    seen: Count
    sightings: list[tuple[str, Stamp, Count, str]] = []  # version, stamp, arrival and start


class ValuesRecord(Record, frozen=True):
    values: Values
    stamp: Stamp | None


class RulingRecord(Record, frozen=True):
    accepted: bool
    saves: tuple[str, ...]
    reason: Text | None
    at: Time
    is_open_ended: bool
    holds_on: bool = False  # for saves that are written after it, too
    counts_anew: bool = False


class MarkRecord(Record, frozen=True):
    """On a version that no rule keeps. Its grace is counted from it."""

    at: Time
    life: str  # changes when the version is archived anew, pinned or restored, which voids the mark


class FinishedRecord(Record, frozen=True):
    at: Time
    gone: bool = False


@dataclass(frozen=True, slots=True)
class Kind(Generic[T]):
    """A folder of records under a run's `_meta/`."""

    folder: str
    shape: type[T]


# Named by version.
MANIFESTS = Kind("manifests", ManifestRecord)
EXPIRED = Kind("expired", ManifestRecord)
SLIMMED = Kind("slimmed", ManifestRecord)  # what is left of it; takes its manifest's place
PINS = Kind("pins", PinRecord)
FORKS = Kind("forks", ForkRecord)  # and a dash, and a hash of the fork's home
MARKS = Kind("marks", MarkRecord)
DAMAGED = Kind("damaged", DamageRecord)  # what `verify` found
VALUES = Kind("values", ValuesRecord)  # those that the manifest lacks
# Numbered.
RULINGS = Kind("rulings", RulingRecord)
# Numbered, and only the newest counts.
SNAPSHOTS = Kind("state", SnapshotRecord)
ORIGINS = Kind("origin", Origin)
FINISHED = Kind("finished", FinishedRecord)
INHERITED = Kind("inherited", dict[str, Count])  # version -> bytes of pieces that outlived theirs
# Named by a hash.
FOLDERS = Kind("folders", FolderRecord)  # of the folder, which is the `writer` of its saves
EVENTS = Kind("log", EventRecord)
