"""What Linux knows of an open folder beyond `stat`. Where it cannot say, the answer is None."""

import fcntl
import os
import struct
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

# By the numbers of statfs(2). Any other kind may be mounted on several hosts at once.
_LOCAL_FILE_SYSTEMS = {
    0xEF53: "ext2, ext3, ext4",
    0x58465342: "xfs",
    0x9123683E: "btrfs",
    0x2FC12FC1: "zfs",
    0xCA451A4E: "bcachefs",
    0xF2F52010: "f2fs",
    0x3153464A: "jfs",
    0x01021994: "tmpfs",
    0x858458F6: "ramfs",
    0x794C7630: "overlay",
    0x73717368: "squashfs",
    0xE0F5E1E2: "erofs",
    0x4D44: "vfat",
    0x2011BAB0: "exfat",
    0x7366746E: "ntfs3",
}
_MEMORY_FILES = {  # by the controller's name, which version 2 leaves out
    "": ("memory.max", "memory.current"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes"),
}
_AT_EMPTY_PATH = 0x1000
_STATX_BTIME = 0x800
_BTIME_OFFSET = 80
_FS_IOC_GETVERSION = 0x80007601 | struct.calcsize("l") << 16


@cache
def _libc() -> Any:
    import ctypes

    return ctypes.CDLL(None)


def prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        _libc().prctl(option, value)


def _call(name: str, *arguments: object) -> bytes | None:
    """The structure that a C function fills in as its last argument."""
    with suppress(ImportError, AttributeError, OSError):
        import ctypes

        result = ctypes.create_string_buffer(256)
        if sys.platform == "linux" and getattr(_libc(), name)(*arguments, result) == 0:
            return result.raw
    return None


def _local_kind(descriptor: int) -> str | None:
    found = _call("fstatfs", descriptor)
    return _LOCAL_FILE_SYSTEMS.get(struct.unpack_from("I", found)[0]) if found else None


def is_local(descriptor: int) -> bool:
    """Whether it is certain that the file system is this host's own."""
    return _local_kind(descriptor) is not None


def is_in_memory(descriptor: int) -> bool:
    return _local_kind(descriptor) in ("tmpfs", "ramfs")


def spare_memory() -> int | None:
    """The bytes that the machine has, or fewer if a control group of this process is limited."""
    spare = []
    with suppress(OSError, ValueError, IndexError):
        available = Path("/proc/meminfo").read_text().partition("MemAvailable:")[2]
        spare.append(1024 * int(available.split()[0]))
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controller, path = line.split(":", 2)
            group = Path(path.lstrip("/"))
            for each in (group, *group.parents) if controller in _MEMORY_FILES else ():
                folder = Path("/sys/fs/cgroup", controller, each)
                with suppress(OSError, ValueError):  # no limit
                    limit, used = (int((folder / n).read_text()) for n in _MEMORY_FILES[controller])
                    spare.append(limit - used)
    return min(spare, default=None)


def birth_ns(descriptor: int) -> int | None:
    found = _call("statx", descriptor, b"", _AT_EMPTY_PATH, _STATX_BTIME)
    if found is None or not struct.unpack_from("I", found)[0] & _STATX_BTIME:
        return None
    seconds, nanoseconds = struct.unpack_from("qI", found, _BTIME_OFFSET)
    return seconds * 10**9 + nanoseconds or None


def generation(descriptor: int) -> int | None:
    """A number that differs each time that an inode is used again."""
    with suppress(OSError):
        found = fcntl.ioctl(descriptor, _FS_IOC_GETVERSION, bytes(8))
        return struct.unpack_from("I", found)[0] or None
    return None


def boot_id() -> str | None:
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip() or None
    return None


def flock_holder(descriptor: int) -> int | None:
    """The id of the process that has flocked it."""
    with suppress(OSError, ValueError):
        status = os.fstat(descriptor)
        file = f"{os.major(status.st_dev):02x}:{os.minor(status.st_dev):02x}:{status.st_ino}"
        for fields in map(str.split, Path("/proc/locks").read_text().splitlines()):
            if fields[1:2] == ["FLOCK"] and fields[5:6] == [file]:
                return int(fields[4]) or None
    return None
