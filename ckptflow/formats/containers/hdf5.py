"""An HDF5 file, whose superblock tells its length and whether it was closed."""

from typing import BinaryIO

from ckptflow.formats.common.damage import corrupt, require_size, truncated
from ckptflow.formats.common.reader import read_at

HDF5_MAGIC = b"\x89HDF\r\n\x1a\n"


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
