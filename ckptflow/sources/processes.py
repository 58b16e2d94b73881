"""This machine's processes, as Linux shows them in /proc. Elsewhere none is seen."""

import os
import stat
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

Identity = tuple[int, int]  # the id and the time of birth, since ids are used again


class OpenFile(NamedTuple):
    pid: int
    path: str
    link: str  # leads to the file itself, whatever its name is by now


class Process(NamedTuple):
    """Ids are those of /proc, which may belong to a namespace above ours."""

    pid: int
    born: int  # in ticks since the boot
    name: str
    parent: int
    group: int
    cpu: float  # seconds

    @property
    def identity(self) -> Identity:
        return self.pid, self.born

    def local_pid(self) -> int | None:
        """The id by which this process can signal it."""
        depth = len(_status("self").get("NSpid", "0").split())
        ids = _status(self.pid).get("NSpid", str(self.pid)).split()
        now = process(self.pid)
        return int(ids[depth - 1]) if now and now.born == self.born and ids[depth - 1 :] else None

    def send(self, number: int) -> None:
        if pid := self.local_pid():
            with suppress(ProcessLookupError, PermissionError):
                os.kill(pid, number)

    def handles(self, number: int) -> bool:
        return _has_signal(self.pid, number, "SigCgt", "SigBlk")

    def ignores(self, number: int) -> bool:
        return _has_signal(self.pid, number, "SigIgn")

    def is_pending(self, number: int) -> bool:
        return _has_signal(self.pid, number, "ShdPnd")

    def has_variable(self, name: str, value: str) -> bool:
        """As it was started."""
        return f"{name}={value}".encode() in _read(f"{self.pid}/environ").split(b"\0")

    def age(self) -> float:
        """In seconds."""
        return float(_read("uptime").split()[0]) - self.born / os.sysconf("SC_CLK_TCK")


def process(pid: int | str = "self") -> Process | None:
    """None if it has ended."""
    head, _, rest = _read(f"{pid}/stat").decode(errors="replace").rpartition(") ")
    fields = rest.split()
    # One whose first thread has ended looks dead while the others work.
    if not head or (fields[0] in "ZX" and int(fields[17]) <= 1):
        return None
    own, _, name = head.partition(" (")
    cpu = (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")
    return Process(int(own), int(fields[19]), name, int(fields[1]), int(fields[2]), cpu)


def has_one_thread() -> bool:
    """Of this process. Those that libraries have started count too."""
    return len(_names_in("/proc/self/task")) == 1


def all_processes() -> list[Process]:
    pids = filter(str.isdecimal, _names_in("/proc") if process() else ())
    return [found for pid in pids if (found := process(pid))]


def files_being_written() -> Iterator[OpenFile]:
    """Of the processes that this one may see. No file is touched, so a dead mount does no harm."""
    for pid in filter(str.isdecimal, _names_in("/proc")):
        for link in (f"/proc/{pid}/fd/{number}" for number in _names_in(f"/proc/{pid}/fd")):
            with suppress(OSError):
                if os.lstat(link).st_mode & stat.S_IWUSR:
                    yield OpenFile(int(pid), os.readlink(link), link)


def with_descendants(roots: Iterable[Process], table: Collection[Process]) -> list[Process]:
    """Parents come before their children."""
    children: dict[int, list[Process]] = {}
    for each in table:
        children.setdefault(each.parent, []).append(each)
    family = list(roots)
    seen = {each.pid for each in family}
    for each in family:
        family += [child for child in children.pop(each.pid, ()) if child.pid not in seen]
    return family


def child_with(local_pid: int) -> Process | None:
    """By the id that `fork` gave."""
    if (own := process()) is None or own.pid == os.getpid():
        return own and process(local_pid)
    children = (each for each in all_processes() if each.parent == own.pid)
    return next((each for each in children if each.local_pid() == local_pid), None)


def _names_in(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:
        return []


def _read(path: str) -> bytes:
    try:
        with open(f"/proc/{path}", "rb") as file:
            return file.read()
    except OSError:
        return b""


def _status(pid: int | str) -> dict[str, str]:
    lines = _read(f"{pid}/status").decode(errors="replace").splitlines()
    return {key: value for key, _, value in (line.partition(":") for line in lines)}


def _has_signal(pid: int, number: int, *masks: str) -> bool:
    status = _status(pid)
    return any(int(status.get(mask, "0"), 16) >> (number - 1) & 1 for mask in masks)
