"""Work in a forked process, which gives all its memory back and cannot take its parent down."""

import logging
import multiprocessing
import os
import signal
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Generic, NamedTuple, TypeVar

from ckptflow.errors import CkptflowError, TransientStoreError, collecting
from ckptflow.log import log

T = TypeVar("T")

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
# What terminals and schedulers send to a whole job. The parent alone decides what follows.
JOB_SIGNALS = (*STOP_SIGNALS, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU)
_INTERRUPT = signal.SIGALRM
_PR_SET_PDEATHSIG = 1
_FORK = multiprocessing.get_context("fork")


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


class Child(Generic[T]):
    """`work` is given its end of a pipe. With `hear`, the parent gets its log instead of stderr."""

    def __init__(
        self, work: Callable[[Connection], T], hear: Callable[[int, str], None] | None = None
    ) -> None:
        self.pipe, theirs = _FORK.Pipe()
        self.outcome: T | Failure = Failure("A process of ckptflow's was killed.")
        self._hear = hear
        self._process = _FORK.Process(target=_main, args=(work, theirs, os.getpid(), bool(hear)))
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [*JOB_SIGNALS, _INTERRUPT])
        try:
            self._process.start()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            theirs.close()

    def has_ended(self) -> bool:
        """Takes what it has sent so far."""
        is_alive = self._process.is_alive()
        try:
            while not self.pipe.closed and self.pipe.poll():
                if not isinstance(sent := self.pipe.recv(), _Said):
                    self.outcome = sent
                elif self._hear:
                    self._hear(*sent)
        except (EOFError, OSError):
            is_alive = False
        if not is_alive:
            self._process.join()
            self.pipe.close()
        return not is_alive

    def send(self, message: object) -> None:
        with suppress(OSError):
            self.pipe.send(message)

    def stop(self, patience: float = 3.0) -> None:
        """It gets a moment to let go of its locks."""
        if self._process.is_alive() and self._process.pid:
            os.kill(self._process.pid, _INTERRUPT)
            self._process.join(patience)
            self._process.kill()
        self._process.join()
        self.pipe.close()


def die_with(parent: int) -> None:
    """So that not even a `kill -9` of the parent leaves this process behind."""
    if sys.platform == "linux":
        import ctypes

        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os.kill(os.getpid(), signal.SIGKILL)


class _ToParent(logging.Handler):
    def __init__(self, pipe: Connection) -> None:
        super().__init__()
        self._pipe = pipe

    def emit(self, record: logging.LogRecord) -> None:
        self._pipe.send(_Said(record.levelno, record.getMessage()))


def _main(work: Callable[[Connection], T], pipe: Connection, parent: int, is_heard: bool) -> None:
    die_with(parent)
    for number in JOB_SIGNALS:
        signal.signal(number, lambda *_: None)  # unlike SIG_IGN, a hook does not inherit this
    if is_heard:
        log.handlers = [_ToParent(pipe)]
    with suppress(KeyboardInterrupt):
        signal.signal(_INTERRUPT, signal.default_int_handler)
        signal.pthread_sigmask(signal.SIG_SETMASK, [])
        pipe.send(_outcome_of(work, pipe))


def _outcome_of(work: Callable[[Connection], T], pipe: Connection) -> T | Failure:
    errors: list[CkptflowError] = []
    try:
        with collecting(errors, "ckptflow"):
            return work(pipe)
    except Exception:
        return Failure(traceback.format_exc().rstrip(), may_pass=False)
    return Failure.of(errors[0])
