"""Which kind of file system a path is on, and whether it is the one that should be there."""

import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ckptflow.errors import StoreError

FSTAB = Path("/etc/fstab")

# Not fuseblk, which is a local disk such as an NTFS one.
_FUSE = re.compile(r"fuse(\..*|fs.*)?|macfuse.*|osxfuse.*")
_NETWORK = re.compile(r"nfs4?|cifs|smb3|smbfs|afs|afpfs|lustre|gpfs|beegfs|ceph|panfs|wekafs|9p")
_IN_MEMORY = ("tmpfs", "ramfs", "devtmpfs", "rootfs", "hugetlbfs")
_RAM_DISK = re.compile(r"/dev/z?ram\d+(p\d+)?")
_LAYERS = 8  # of mounts that are made from others; they may form a circle


class Mount(NamedTuple):
    point: Path
    kind: str  # such as ext4 or fuse.rclone
    device: str = ""
    options: tuple[str, ...] = ()

    @property
    def is_fuse(self) -> bool:
        return _FUSE.fullmatch(self.kind) is not None

    @property
    def option_for_local_locks(self) -> str | None:
        """With one of these, a lock on a shared file system keeps no other host out."""
        local = ("nolock", "localflock", "local_lock=all", "local_lock=flock", "nobrl")
        return next((option for option in self.options if option in local), None)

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
        return _innermost(_parsed(_table()), real)
    return None


def memory_below(path: Path) -> Mount | None:
    """The file system that would lose what is written there when the machine stops, if any."""
    for _ in range(_LAYERS):
        if (mount := mount_of(path)) is None:
            break
        is_in_memory = mount.kind in _IN_MEMORY or _RAM_DISK.fullmatch(mount.device)
        if is_in_memory or not {"volatile", "fsync=volatile"}.isdisjoint(mount.options):
            return mount
        # A container cannot see the folders that its mounts are made from.
        if not ((below := _made_from(mount)) and os.path.exists(below)):
            break
        path = Path(below)
    return None


def _made_from(mount: Mount) -> str | None:
    """The folder that takes an overlay's writes, or the image behind a loop device."""
    if loop := re.match(r"/dev/(loop\d+)", mount.device):
        with suppress(OSError):
            image = Path("/sys/block", loop[1], "loop/backing_file").read_bytes()
            return os.fsdecode(image).removesuffix("\n")
    uppers = (each.partition("=")[2] for each in mount.options if each.startswith("upperdir="))
    return next(uppers, None)


def require_mounted(path: Path) -> None:
    """Refuses a path that belongs to a mount which fstab lists and which is absent."""
    try:
        listed, present = [*_parsed(os.fsdecode(FSTAB.read_bytes()))], [*_parsed(_table())]
    except OSError:
        return
    points = {mount.point for mount in present}
    # Only what is absent is asked for its links: a mount that is there may hang.
    listed = [
        each if each.point in points else each._replace(point=Path(os.path.realpath(each.point)))
        for each in listed
        if each.kind not in ("swap", "ignore")
    ]
    inside = path
    for _ in range(_LAYERS if listed else 0):
        real = Path(os.path.realpath(inside))
        # A container's volume may be mounted further in than what its image lists.
        mount = _innermost([*present, *listed], real)
        if mount is None or mount not in listed or mount.point == Path("/"):
            return
        if mount.point not in points:
            raise StoreError(
                f"{path} belongs to {mount.point}, which {FSTAB} lists and which is not mounted. "
                "Mount it or, if it is gone for good, take it out of that file."
            )
        if {"bind", "rbind"}.isdisjoint(mount.options):
            return
        inside = Path(mount.device, real.relative_to(mount.point))


def _innermost(mounts: Iterable[Mount], real: Path) -> Mount | None:
    above = [mount for mount in mounts if real.is_relative_to(mount.point)]
    # Of two on one point, the later hides the earlier.
    return max(reversed(above), key=lambda mount: len(mount.point.parts), default=None)


def _parsed(table: str) -> Iterator[Mount]:
    for line in table.splitlines():
        if found := re.match(r"\s*([^\s#]\S*)\s+(/\S*)\s+(\S+)\s*(\S*)", line):  # Linux, and fstab
            device, point, kind, options = map(_unescaped, found.groups())
            yield Mount(Path(point), kind, device, tuple(options.split(",")))
        elif found := re.match(r"[^#]*? on (/.*) \(([^,)]+)", line):  # macOS
            yield Mount(Path(found[1]), found[2])


def _unescaped(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), field)


def _table() -> str:
    if sys.platform == "linux":
        return os.fsdecode(Path("/proc/self/mounts").read_bytes())
    import subprocess

    return os.fsdecode(subprocess.run(["/sbin/mount"], capture_output=True).stdout)
