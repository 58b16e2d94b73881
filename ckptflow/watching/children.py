"""Work in a forked process, which gives all its memory back and cannot take its parent down."""

import logging
import mmap
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any, Generic, NamedTuple, NoReturn, TypeVar

from ckptflow import pulse
from ckptflow.errors import CkptflowError, TransientStoreError, collecting
from ckptflow.log import log
from ckptflow.sources import kernel
from ckptflow.sources.processes import child_with

T = TypeVar("T")

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
# What terminals and schedulers send to a whole job. The parent alone decides what follows.
JOB_SIGNALS = (*STOP_SIGNALS, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU)
PATIENCE = 3.0  # seconds for a child to let go of its locks
SHORTEST_HANG = 5.0  # a busy machine can hold a process up for a while
_INTERRUPT = signal.SIGALRM
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_BUSY = 0.03  # of a core. A process that only polls uses less.
_LONGEST_TICK = 2.0  # seconds
_to_parent: list[Connection] = []  # in a child


class Failure(NamedTuple):
    message: str
    exit_status: int = 3
    may_pass: bool = True

    @classmethod
    def of(cls, error: CkptflowError) -> "Failure":
        return cls(str(error), error.exit_status, isinstance(error, TransientStoreError))


class _Said(NamedTuple):
    level: int
    message: str


class _Outcome(NamedTuple):
    value: Any


def announce(news: object) -> None:
    """Tells the parent before this child has ended."""
    for pipe in _to_parent:
        pipe.send(news)


class Stopwatch:
    """It has to be read often. A long gap is time in which the whole job was suspended."""

    def __init__(self) -> None:
        self._seconds, self._read_at = 0.0, time.monotonic()

    def read(self) -> float:
        before, self._read_at = self._read_at, time.monotonic()
        self._seconds += min(self._read_at - before, _LONGEST_TICK)
        return self._seconds


class Child(Generic[T]):
    """`work` is given its end of a pipe, and `hear` what it announces."""

    def __init__(
        self,
        work: Callable[[Connection], T],
        hear: Callable[[object], None] = lambda news: None,
        *,
        may_wait: bool = False,
        logs_through_parent: bool = False,
    ) -> None:
        """With `may_wait`, a wait for another process's lock is no silence."""
        self.pipe, theirs = Pipe()
        self.outcome: T | Failure = Failure("A process of ckptflow's was killed.")
        self._hear, self._is_reaped = hear, False
        self._beat, self._silence = mmap.mmap(-1, 1), Stopwatch()
        self._cpu, parent = (time.monotonic(), 0.0), os.getpid()

        def note_beat(is_waiting: bool) -> None:
            self._beat[0] |= may_wait or not is_waiting

        def main() -> None:
            die_with(parent)
            pulse.listen(note_beat)
            _to_parent[:] = [theirs]
            for number in JOB_SIGNALS:
                signal.signal(number, lambda *_: None)  # a hook would inherit SIG_IGN
            if logs_through_parent:
                log.handlers = [_ToParent()]
            with suppress(KeyboardInterrupt):
                signal.signal(_INTERRUPT, signal.default_int_handler)
                signal.pthread_sigmask(signal.SIG_SETMASK, [])
                theirs.send(_Outcome(_outcome_of(work, theirs)))

        with theirs:
            self.pid = fork(main)

    def has_ended(self) -> bool:
        """Takes what it has sent so far."""
        is_alive = not self._reap()
        try:
            while not self.pipe.closed and self.pipe.poll():
                if isinstance(sent := self.pipe.recv(), _Outcome):
                    self.outcome = sent.value
                elif isinstance(sent, _Said):
                    log.log(*sent)
                else:
                    self._hear(sent)
        except (EOFError, OSError):
            is_alive = False
        if not is_alive:
            self.stop(patience=0)
        return not is_alive

    def silent_for(self) -> float:
        """Seconds since it last moved a byte or did some computing, as on a mount that hangs."""
        now, (then, before) = time.monotonic(), self._cpu
        if now - then >= 1 and (found := child_with(self.pid)):
            self._cpu = now, found.cpu
            self._beat[0] |= found.cpu - before > _BUSY * (now - then)
        if self._beat[0]:
            self._beat[0], self._silence = 0, Stopwatch()
        return self._silence.read()

    def send(self, message: object) -> None:
        with suppress(OSError):
            self.pipe.send(message)

    def stop(self, patience: float = PATIENCE) -> None:
        """One that the kernel cannot end is left."""
        for number, seconds in ((_INTERRUPT, patience), (signal.SIGKILL, 1.0)):
            if seconds and not self._reap():
                os.kill(self.pid, number)
                deadline = time.monotonic() + seconds
                while not self._reap() and time.monotonic() < deadline:
                    time.sleep(0.002)
        self._is_reaped = True
        self.pipe.close()

    def _reap(self) -> bool:
        try:
            self._is_reaped = self._is_reaped or bool(os.waitpid(self.pid, os.WNOHANG)[0])
        except ChildProcessError:
            self._is_reaped = True
        return self._is_reaped


def fork(main: Callable[[], object]) -> int:
    """`main` begins with the job's signals blocked."""
    _flush()
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [*JOB_SIGNALS, _INTERRUPT])
    try:
        return os.fork() or _run_and_exit(main)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _run_and_exit(main: Callable[[], object]) -> NoReturn:
    try:
        main()
        _flush()
    finally:
        os._exit(0)


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(AttributeError, OSError, ValueError):
            stream.flush()


def die_with(parent: int) -> None:
    """So that not even a `kill -9` of the parent leaves this process behind."""
    kernel.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os.kill(os.getpid(), signal.SIGKILL)


def adopt_orphans() -> None:
    """From now on, a descendant whose parent dies becomes a child of this process."""
    kernel.prctl(_PR_SET_CHILD_SUBREAPER, 1)


class _ToParent(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        announce(_Said(record.levelno, record.getMessage()))


def _outcome_of(work: Callable[[Connection], T], pipe: Connection) -> T | Failure:
    errors: list[CkptflowError] = []
    try:
        with collecting(errors, "ckptflow"):
            return work(pipe)
    except Exception:
        return Failure(traceback.format_exc().rstrip(), may_pass=False)
    return Failure.of(errors[0])
