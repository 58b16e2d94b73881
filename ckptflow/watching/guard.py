"""Two idle processes beside a job. One ends the job if `exec` is killed.

They also show where a signal went: one lies in the job's process group, and one outside it.
"""

import os
import resource
import signal
import subprocess
import time
import uuid
from collections.abc import Collection, Iterable
from contextlib import suppress
from functools import cache

from ckptflow.sources.processes import Identity, Process, all_processes, process, with_descendants
from ckptflow.watching.children import JOB_SIGNALS, die_with, fork
from ckptflow.workdir.occupancy import JOB_MARK

_GLANCE = 0.1  # seconds
_CPU_SHARE = 0.002


@cache
def job_mark() -> str:
    return uuid.uuid4().hex


def mark_hooks() -> None:
    """What a hook of this process leaves in the background is no part of the job."""
    os.environ[JOB_MARK] = f"{job_mark()}-hook"


def is_of_a_hook(found: Process) -> bool:
    return found.has_variable(JOB_MARK, f"{job_mark()}-hook")


def _die_of_job_signals() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    for number in JOB_SIGNALS:
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])


class Witness:
    """It is no fork, which `pkill ckptflow` would hit too."""

    def __init__(self) -> None:
        parent = os.getpid()

        def prepare() -> None:
            die_with(parent)
            _die_of_job_signals()

        self._process = None
        with suppress(OSError):
            self._process = subprocess.Popen(
                ["cat"], stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, preexec_fn=prepare
            )

    @property
    def pid(self) -> int | None:
        """None once it has ended."""
        return self._process.pid if self._process and self._process.poll() is None else None

    def dismiss(self) -> int | None:
        """Its status tells the first signal that it got."""
        witness, self._process = self._process, None
        if witness:
            witness.kill()
            witness.communicate()
        return witness.returncode if witness else None


class Guard:
    """It has a session of its own, so it outlives a `kill -9` of the whole process group."""

    def __init__(self, strangers: Collection[Identity]) -> None:
        self._status: int | None = None
        parent, owner, mark = os.getpid(), process(), job_mark()
        self.pid: int | None = None
        with suppress(OSError):
            if owner:
                self.pid = fork(lambda: _guard(parent, owner, mark, strangers))

    def has_ended(self) -> bool:
        return self._reap(os.WNOHANG) is not None

    def dismiss(self) -> int | None:
        """Its status tells the first signal that it got."""
        if self.pid:
            os.kill(self.pid, signal.SIGKILL)
        return self._reap(0)

    def _reap(self, options: int) -> int | None:
        if self.pid and (ended := os.waitpid(self.pid, options))[0]:
            self.pid, self._status = None, os.waitstatus_to_exitcode(ended[1])
        return self._status


def _guard(parent: int, owner: Process, mark: str, strangers: Collection[Identity]) -> None:
    os.setsid()
    _die_of_job_signals()
    own = process()
    spared = {*strangers, owner.identity, own.identity if own else None}
    known: set[Identity] = set()

    def family(roots: Iterable[Process], table: list[Process]) -> list[Process]:
        table = [each for each in table if each.identity not in spared]
        return with_descendants((each for each in roots if each.identity not in spared), table)

    look_at = 0.0
    while os.getppid() == parent:
        if time.monotonic() >= look_at:  # for those that clear their variables, the mark included
            cpu, table = time.process_time(), all_processes()
            roots = (each for each in table if each.parent == owner.pid or each.identity in known)
            known = {each.identity for each in family(roots, table)}
            look_at = time.monotonic() + max(0.5, (time.process_time() - cpu) / _CPU_SHARE)
        time.sleep(_GLANCE)
    # All are stopped first, so that none can start another or lose its parent meanwhile.
    doomed: dict[Identity, Process] = {}
    while True:
        table = [each for each in all_processes() if not is_of_a_hook(each)]
        roots = (p for p in table if p.identity in known or p.has_variable(JOB_MARK, mark))
        if not (new := [each for each in family(roots, table) if each.identity not in doomed]):
            break
        for each in new:
            each.send(signal.SIGSTOP)
            doomed[each.identity] = each
            known.add(each.identity)
    for each in doomed.values():
        each.send(signal.SIGKILL)
