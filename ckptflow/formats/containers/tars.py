"""A tar archive, such as a .nemo file."""

from typing import TYPE_CHECKING, BinaryIO

from ckptflow.formats.common.damage import DamageError, corrupt
from ckptflow.formats.common.reader import read_at

if TYPE_CHECKING:
    from tarfile import TarInfo


def is_tar(head: bytes) -> bool:
    return head[257:262] == b"ustar"


def tar_entries(file: BinaryIO, size: int) -> list["TarInfo"]:
    """Raises unless the archive is whole."""
    import tarfile

    try:
        with tarfile.open(fileobj=file, mode="r:") as archive:
            entries, end = archive.getmembers(), archive.offset
    except (tarfile.TarError, ValueError, OverflowError, MemoryError, RecursionError) as error:
        kind = "truncated" if "end of data" in str(error) else "corrupt"
        raise DamageError(kind, f"the tar archive is damaged ({error})") from None
    if any(read_at(file, end, 2 * tarfile.BLOCKSIZE, size)):
        raise corrupt("the tar archive has a damaged header")
    return entries
