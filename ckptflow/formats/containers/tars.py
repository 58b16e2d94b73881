"""A tar archive, such as a .nemo file."""

from typing import BinaryIO

from ckptflow.formats.common.damage import DamageError, corrupt
from ckptflow.formats.common.reader import read_at


def check_tar(file: BinaryIO, size: int) -> None:
    import tarfile

    try:
        with tarfile.open(fileobj=file, mode="r:") as archive:
            archive.getmembers()
            end = archive.offset
    except (tarfile.TarError, ValueError, OverflowError, MemoryError, RecursionError) as error:
        kind = "truncated" if "end of data" in str(error) else "corrupt"
        raise DamageError(kind, f"the tar archive is damaged ({error})") from None
    if any(read_at(file, end, 2 * tarfile.BLOCKSIZE, size)):
        raise corrupt("the tar archive has a damaged header")
