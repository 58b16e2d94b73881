"""Notes which saves a folder was given as copies, in case it becomes a fork.

The note is an attribute of the folder, so that a copy holds nothing but the save's files.
"""

import os
from contextlib import suppress
from pathlib import Path

from ckptflow.archive.codec import decode_or_none, encode
from ckptflow.model.access import Access
from ckptflow.model.forks import Origin
from ckptflow.workdir.moving import write_atomically
from ckptflow.workdir.names import COPIES_FILE

_ATTRIBUTE = "user.ckptflow.copies"
_KEPT = 6


def copies_in(root: Path) -> list[Origin]:
    """Oldest first."""
    data = None
    with suppress(OSError, AttributeError):
        data = os.getxattr(root, _ATTRIBUTE)
    with suppress(OSError):
        data = (root / COPIES_FILE).read_bytes()
    return decode_or_none(data, list[Origin]) or []


def note_copy(root: Path, origin: Origin, access: Access) -> None:
    data = encode([*(each for each in copies_in(root) if each != origin), origin][-_KEPT:])
    try:
        os.setxattr(root, _ATTRIBUTE, data)
        (root / COPIES_FILE).unlink(missing_ok=True)
    except (OSError, AttributeError):  # NFS 3 has no attributes, nor has Python on macOS
        write_atomically(root, COPIES_FILE, data, access)


def forget_copies(root: Path) -> None:
    """The note would outlast a folder that was emptied for another job."""
    with suppress(OSError, AttributeError):
        os.removexattr(root, _ATTRIBUTE)
    with suppress(OSError):
        (root / COPIES_FILE).unlink()
