"""Which kind of file system a path is on."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

# Not fuseblk, which is a local disk such as an NTFS one.
_FUSE = re.compile(r"fuse(\..*|fs.*)?|macfuse.*|osxfuse.*")
_NETWORK = re.compile(r"nfs4?|cifs|smb3|smbfs|afs|afpfs|lustre|gpfs|beegfs|ceph|panfs|wekafs|9p")


class Mount(NamedTuple):
    point: Path
    kind: str  # such as ext4 or fuse.rclone

    @property
    def is_fuse(self) -> bool:
        return _FUSE.fullmatch(self.kind) is not None

    @property
    def is_remote(self) -> bool:
        is_in_container = self.kind == "fuse.fuse-overlayfs"
        return (self.is_fuse and not is_in_container) or _NETWORK.fullmatch(self.kind) is not None


def mount_of(path: Path) -> Mount | None:
    """The path need not exist. None if the system does not tell."""
    real = Path(os.path.realpath(path))
    with suppress(OSError):
        os.stat(real)  # has an automounter mount it
    with suppress(OSError):
        above = [mount for mount in _mounts() if real.is_relative_to(mount.point)]
        # Of two on one point, the later hides the earlier.
        return max(reversed(above), key=lambda mount: len(mount.point.parts), default=None)
    return None


def _mounts() -> Iterator[Mount]:
    for line in _table().splitlines():
        if found := re.match(r"\S+ (/\S*) (\S+) ", line):  # Linux, with spaces in octal
            yield Mount(Path(re.sub(r"\\([0-7]{3})", _unescaped, found[1])), found[2])
        elif found := re.match(r".*? on (/.*) \(([^,)]+)", line):  # macOS
            yield Mount(Path(found[1]), found[2])


def _unescaped(octal: re.Match[str]) -> str:
    return chr(int(octal[1], 8))


def _table() -> str:
    if sys.platform == "linux":
        return os.fsdecode(Path("/proc/self/mounts").read_bytes())
    import subprocess

    return os.fsdecode(subprocess.run(["/sbin/mount"], capture_output=True).stdout)
