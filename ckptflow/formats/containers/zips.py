"""Zip containers: torch.save files, .keras files and the pieces of a distributed checkpoint."""

import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, TYPE_CHECKING

from ckptflow.formats.common.damage import MIB, LimitError, corrupt, truncated
from ckptflow.formats.containers.slices import open_slice

if TYPE_CHECKING:
    from zipfile import ZipFile, ZipInfo

ZIP_MAGIC = b"PK\x03\x04"


@contextmanager
def open_zip(file: IO[bytes], *, deep: bool) -> Iterator["ZipFile"]:
    """Check the directory, and with `deep` each member's CRC. Also covers the caller's reads."""
    import lzma
    import zipfile
    import zlib

    malformed = (
        *(zipfile.BadZipFile, zlib.error, lzma.LZMAError, struct.error),
        *(EOFError, ValueError, OverflowError, RuntimeError),
    )
    try:
        archive = zipfile.ZipFile(file)
    except malformed as error:
        if "not a zip file" in str(error):
            raise truncated("the zip directory at its end is missing") from None
        raise corrupt(f"the zip directory is damaged ({error})") from None
    with archive:
        members = archive.infolist()
        # A file that is cut right behind a zip stored within it seems to end in a directory.
        if min((member.header_offset for member in members), default=1) != 0:
            raise truncated("the zip directory does not describe the whole file")
        checksummed = [member for member in members if member.CRC]
        for member in members:
            if not member.CRC:
                del member.CRC  # PyTorch can be told to write zeros; zipfile then skips its check
        try:
            for member in checksummed if deep else ():
                with archive.open(member) as stream:
                    while stream.read(4 * MIB):
                        pass
            yield archive
        except malformed as error:
            raise corrupt(f"a zip member is damaged ({str(error)[:200]})") from None


def start_of(archive: "ZipFile", entry: "ZipInfo") -> int:
    """Where a member's data begin in the file."""
    assert archive.fp
    archive.fp.seek(entry.header_offset)
    header = archive.fp.read(30)
    if len(header) < 30 or not header.startswith(ZIP_MAGIC):
        raise corrupt("a member's header is damaged")
    return entry.header_offset + 30 + int(sum(struct.unpack("<HH", header[26:])))


def open_member(archive: "ZipFile", entry: "ZipInfo") -> IO[bytes]:
    """Seeking in it is quick unless it is compressed."""
    assert archive.fp
    if entry.compress_type:
        return archive.open(entry)
    return open_slice(archive.fp, start_of(archive, entry), entry.file_size)


def read_member(archive: "ZipFile", name: str, limit: int) -> bytes:
    size = archive.getinfo(name).file_size
    if size > limit:
        raise LimitError(name, limit)
    with archive.open(name) as stream:
        return stream.read(size)
