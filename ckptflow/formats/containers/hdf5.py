"""An HDF5 file, whose superblock tells its length and whether it was closed, and its datasets."""

import re
from typing import IO, BinaryIO, NamedTuple

from ckptflow.formats.common.damage import corrupt, require_size, truncated
from ckptflow.formats.common.reader import read_at
from ckptflow.formats.containers.libraries import ask

HDF5_MAGIC = b"\x89HDF\r\n\x1a\n"
_OPTIMIZER_GROUP = r"(?:^|/)(?:\w*_)?optimi[sz]er(?:s|_?\d+|_weights|_[a-z])?(?:/|$)"
_OPTIMIZER_NAME = (
    r"(?i)(?:\w*optimizer|sgd|n?adam\w*|ada(?:grad|delta|factor)|rmsprop|ftrl|lion|lamb|muon)"
    r"(?:_\d+)?"
)


class Dataset(NamedTuple):
    path: bytes
    objection: str | None  # why it must not be read; nothing else is known then
    shape: tuple[int, ...] = ()
    dtype: str = ""  # such as `<f4`, or the name by which Keras notes a type that HDF5 lacks
    offset: int | None = None  # if its values lie in the file as they would in memory
    owner: str = ""  # the name that Keras gave to the layer or optimizer

    @property
    def name(self) -> str:
        return self.path.decode(errors="replace")

    @property
    def is_of_optimizer(self) -> bool:
        is_named = re.fullmatch(_OPTIMIZER_NAME, self.owner)  # it may be any attribute of a model
        return bool(is_named or re.search(_OPTIMIZER_GROUP, self.name))


def datasets(file: IO[bytes], size: int) -> list[Dataset]:
    return [Dataset(*fields) for fields in ask(file, size, "datasets")]


def has_optimizer_group(file: IO[bytes], size: int) -> bool:
    """At the top, where a compiled model's is. This takes only a few reads."""
    names = [name.decode(errors="replace") for name in ask(file, size, "top_names")]
    return any(re.search(_OPTIMIZER_GROUP, name) for name in names)


def check_hdf5(file: BinaryIO, size: int) -> None:
    block = read_at(file, 0, 48, size) + file.read(32)
    version = block[8]
    if version > 3:
        raise corrupt(f"unknown HDF5 superblock version {version}")
    width, flags, addresses = (
        (block[13], block[20], 24 + 4 * version) if version < 2 else (block[9], block[11], 12)
    )
    if width not in (2, 4, 8, 16):
        raise corrupt("the HDF5 superblock is malformed")
    if flags & 1:
        raise truncated("the HDF5 file was not closed by its writer")
    end = int.from_bytes(block[addresses + 2 * width : addresses + 3 * width], "little")
    require_size(size, end, "its superblock", exact=False)
