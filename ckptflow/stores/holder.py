"""Who holds a lease, and whether that process is known to be dead."""

import os
import socket
import sys
import uuid
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple


class Holder(NamedTuple):
    host: str
    pid: int
    pid_space: str | None  # equal only where a pid means the same process
    started: str | None  # tells it from a later process with its pid

    def __str__(self) -> str:
        return f"process {self.pid} on {self.host}"


def this_process() -> Holder:
    pid = os.getpid()
    return Holder(socket.gethostname(), pid, _pid_space(), _status(pid)[1])


def is_dead(holder: Holder) -> bool:
    """False whenever it cannot be told from here."""
    if holder.pid_space is None or holder.pid <= 0:
        return False
    if (holder.host, holder.pid_space) != (socket.gethostname(), _pid_space()):
        return False
    try:
        os.kill(holder.pid, 0)
    except ProcessLookupError:
        return True
    except PermissionError:
        pass
    state, started = _status(holder.pid)
    return state == "Z" or (None not in (started, holder.started) and started != holder.started)


def _pid_space() -> str | None:
    """Containers can share a host name and a kernel, yet not see each other's processes."""
    if sys.platform == "darwin":
        return f"{uuid.getnode():x}"
    with suppress(OSError):
        if os.readlink("/proc/self") == str(os.getpid()):  # else this /proc is another's
            boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
            spaces = [Path("/proc/self/ns", kind) for kind in ("pid", "time")]
            return " ".join([boot, *(os.readlink(space) for space in spaces if space.is_symlink())])
    return None


def _status(pid: int) -> tuple[str | None, str | None]:
    """The process's state, and when it started."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].decode().split()
        return fields[0], fields[19]
    except (OSError, IndexError):
        return None, None
