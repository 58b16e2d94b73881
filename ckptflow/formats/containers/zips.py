"""Zip containers: torch.save files, .keras files and the pieces of a distributed checkpoint."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, TYPE_CHECKING

from ckptflow.formats.common.damage import MIB, LimitError, corrupt, truncated

if TYPE_CHECKING:
    from zipfile import ZipFile

ZIP_MAGIC = b"PK\x03\x04"


@contextmanager
def open_zip(file: IO[bytes], *, deep: bool) -> Iterator["ZipFile"]:
    """Check the directory, and with `deep` each member's CRC. Also covers the caller's reads."""
    import lzma
    import struct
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


def read_member(archive: "ZipFile", name: str, limit: int) -> bytes:
    size = archive.getinfo(name).file_size
    if size > limit:
        raise LimitError(name, limit)
    with archive.open(name) as stream:
        return stream.read(size)
