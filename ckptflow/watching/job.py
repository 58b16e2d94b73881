"""The user's command under `exec`, with every process that it starts.

It runs in this process group, with this terminal. `exec` adopts its orphans, so all of them stay
descendants of `exec`.
"""

import math
import os
import signal
import subprocess
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress

from ckptflow.errors import CkptflowError
from ckptflow.log import log
from ckptflow.sources.processes import Identity, Process, all_processes, process, with_descendants
from ckptflow.text import human_duration, some
from ckptflow.watching.children import JOB_SIGNALS, STOP_SIGNALS, adopt_orphans, die_with
from ckptflow.watching.guard import Guard, Witness, is_of_a_hook, job_mark
from ckptflow.watching.signalling import send_once
from ckptflow.workdir.occupancy import JOB_MARK

_SI_KERNEL = 0x80
_SPREAD = 0.1  # seconds in which a signal to a whole job reaches all of its processes
_LAST_WARNING = 3.0  # seconds between TERM and KILL, for a process that has had no signal
_AT_WORK = 0.25  # of a core, which a forgotten TensorBoard does not use
_UNKILLABLE = 10.0  # seconds after KILL; then it is stuck in the kernel


class NotStartedError(CkptflowError):
    def __init__(self, program: str, error: OSError) -> None:
        super().__init__(f"{program} cannot be started: {error.strerror}.")
        self.exit_status = 127 if isinstance(error, FileNotFoundError) else 126  # as in a shell


class Job:
    def __init__(
        self,
        words: Sequence[str],
        environment: Mapping[str, str],
        mask: Iterable[int],
        wait: float,
        helpers: Callable[[], Collection[int]],
    ) -> None:
        """`mask` has the signals that were blocked before `exec` blocked its own.

        `helpers` gives the ids of `exec`'s other children.
        """
        parent = os.getpid()

        def prepare() -> None:
            die_with(parent)
            if callable(signal.getsignal(signal.SIGINT)):
                signal.signal(signal.SIGINT, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

        adopt_orphans()
        self._wait, self._helpers, self._exec = wait, helpers, process()
        # Such as the `tee` that the shell had started before it became `exec`.
        self._strangers = {each.identity for each in self._descendants(lambda _: True)}
        self._told: set[Identity] = set()  # to stop
        self._left_to_parents: dict[Process, int] = {}
        self._deadline, self._idle_cpu = math.inf, 0.0
        self.outlives_the_command = self.is_out_of_time = False
        self.was_at_work = False  # when the time after a successful command was up
        self.survivors: list[Process] = []  # of KILL
        self._guard, self._witness = Guard(self._strangers), Witness()
        try:
            marked = {**environment, JOB_MARK: job_mark()}
            self._command = subprocess.Popen(words, env=marked, close_fds=False, preexec_fn=prepare)
        except OSError as error:
            self._dismiss()
            raise NotStartedError(words[0], error) from None
        self._before_its_start: set[int] = set(signal.sigpending())

    @property
    def is_ending(self) -> bool:
        return self._deadline < math.inf

    def status(self) -> int | None:
        """The command's, negative for the signal that killed it. None while any process lives."""
        status = self._command.poll()
        self._reap_orphans()
        if self._guard.has_ended() and not _is_signal_on_its_way():
            self._guard = Guard(self._strangers)
        if status is None and not self.is_ending:
            return None
        members = self._members()
        if not members and status is not None:
            self._dismiss()
            return status
        if status and not self.is_ending:
            if _is_signal_on_its_way():
                return None
            self.stop()  # what a crashed launcher leaves behind will not end by itself
        self._deadline = min(self._deadline, time.monotonic() + self._wait)
        if status is not None and not self.outlives_the_command:
            self.outlives_the_command = True
            self._idle_cpu = sum(each.cpu for each in members) + _AT_WORK * self._wait
            left = human_duration(max(0, self._deadline - time.monotonic()))
            log.info(f"Waiting up to {left} for the rest of the job: {_named(members)}.")
        self._signal_the_orphaned(members)
        if time.monotonic() >= self._deadline - min(_LAST_WARNING, self._wait / 2):
            if not self.is_out_of_time and status == 0 and not self._told:
                log.warning(f"Stopping the rest of the job after --wait: {_named(members)}.")
                self.was_at_work = sum(each.cpu for each in members) > self._idle_cpu
            self.is_out_of_time = True
            if time.monotonic() >= self._deadline:
                return self.kill()
            self.stop()
        return None

    def pass_on(self, received: signal.struct_siginfo) -> None:
        """To those that have not had it too: a second Ctrl-C would cut a last save short."""
        number = received.si_signo
        is_from_a_key = received.si_code == _SI_KERNEL and number in (signal.SIGINT, signal.SIGQUIT)
        time.sleep(_SPREAD)
        to_group = self._witness.dismiss() == -number or is_from_a_key
        to_group = to_group and number not in self._before_its_start
        self._before_its_start.discard(number)
        old, self._guard, self._witness = self._guard, Guard(self._strangers), Witness()
        to_all = old.dismiss() == -number and to_group
        members = self._members()
        group = self._exec.group if self._exec else None
        reached = [each for each in members if to_all or (to_group and each.group == group)]
        if self._exec is None and not to_group:
            self._command.send_signal(number)
        self._send(number, members, reached)
        if number in (signal.SIGTERM, signal.SIGHUP) and signal.getsignal(number) != signal.SIG_IGN:
            self._deadline = min(self._deadline, time.monotonic() + self._wait)

    def stop(self) -> None:
        """TERM for those that were not told yet. They have `wait` to end."""
        if self._exec is None and not self.is_ending:
            self._command.terminate()
        self._deadline = min(self._deadline, time.monotonic() + self._wait)
        members = self._members()
        self._send(signal.SIGTERM, members, [p for p in members if p.identity in self._told])

    def kill(self) -> int:
        if members := self._members():
            log.warning(f"Killing what is left of the job: {_named(members)}.")
        self._command.kill()
        deadline = time.monotonic() + _UNKILLABLE
        while (members or self._command.poll() is None) and time.monotonic() < deadline:
            for each in members:
                each.send(signal.SIGKILL)
            time.sleep(0.01)
            members = self._members()
        status, self.survivors = self._command.poll(), members
        self._reap_orphans()
        self._dismiss()
        return -signal.SIGKILL if status is None else status

    def _send(self, number: int, members: Sequence[Process], reached: Sequence[Process]) -> None:
        deaf = [each for each in members if number != signal.SIGTERM and each.ignores(number)]
        left = send_once(number, members, reached)
        self._left_to_parents |= dict.fromkeys(left, number)
        if number in STOP_SIGNALS:
            self._told.update(each.identity for each in members if each not in [*left, *deaf])

    def _signal_the_orphaned(self, members: Sequence[Process]) -> None:
        """Their launcher has ended without taking them along."""
        alive = {each.identity: each for each in members}
        for was, number in list(self._left_to_parents.items()):
            if (now := alive.get(was.identity)) and now.parent != was.parent:
                family = with_descendants([now], members)
                ids = {each.identity for each in family}
                owed = self._left_to_parents.items()
                self._left_to_parents = {p: n for p, n in owed if p.identity not in ids}
                self._send(number, [each for each in family if each.identity not in self._told], [])

    def _members(self) -> list[Process]:
        own = {*self._helpers(), self._guard.pid, self._witness.pid}

        def belongs(child: Process) -> bool:
            is_other = child.identity in self._strangers or child.local_pid() in own
            return not (is_other or is_of_a_hook(child))

        return self._descendants(belongs)

    def _descendants(self, belongs: Callable[[Process], bool]) -> list[Process]:
        table = all_processes()
        children = [each for each in table if self._exec and each.parent == self._exec.pid]
        return with_descendants(filter(belongs, children), table)

    def _reap_orphans(self) -> None:
        """The statuses of `exec`'s own children are left for those who wait for them."""
        own = {*self._helpers(), self._command.pid, self._guard.pid, self._witness.pid}
        with suppress(ChildProcessError, AttributeError):  # macOS has no waitid, and adopts none
            while ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                if ended.si_pid in own:
                    return
                os.waitpid(ended.si_pid, 0)

    def _dismiss(self) -> None:
        self._witness.dismiss()
        self._guard.dismiss()


def _is_signal_on_its_way() -> bool:
    """One that goes to the whole job may end other processes before it reaches this one."""
    time.sleep(_SPREAD)
    return not signal.sigpending().isdisjoint(JOB_SIGNALS)


def _named(members: Sequence[Process]) -> str:
    return some((f"{each.name} ({each.local_pid() or each.pid})" for each in members), 4)
