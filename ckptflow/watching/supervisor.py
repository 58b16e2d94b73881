"""`exec`: resume, run the command beside a watcher, and store its last save.

This process only waits for signals. All that can hang or crash happens in its children.
"""

import signal
import time
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from pathlib import Path

from ckptflow.log import log
from ckptflow.text import human_duration
from ckptflow.watching.children import JOB_SIGNALS, STOP_SIGNALS, Child, Failure
from ckptflow.watching.command import Command, NotStartedError
from ckptflow.watching.watcher import Ending, Hurry, Watcher
from ckptflow.watching.work import Work

_WAKING = (signal.SIGCHLD, signal.SIGALRM)
_AWAITED = (*JOB_SIGNALS, *_WAKING)
_LAST_WATCHERS = 3  # that may die before the last save counts as not stored


class Supervisor:
    def __init__(self, work: Work, resume: Callable[[], Path | str | None], wait: float) -> None:
        self._work, self._resume, self._wait = work, resume, wait
        self._watcher: Child[list[Failure]] | None = None
        self._stopped_by: int | None = None

    def run(self, words: Sequence[str], restarts: int) -> tuple[int, list[Failure]]:
        """The status is the command's, and negative for the signal that ended it."""
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _AWAITED)
        try:
            status, failures = self._run_command(words, restarts, mask)
            if self._watcher:
                failures += self._store_the_last_save(status)
        except KeyboardInterrupt:
            return -signal.SIGINT, [Failure("Interrupted: the newest save may not be stored.")]
        finally:
            if self._watcher:
                self._watcher.stop(patience=10)
            while signal.sigpending() & set(_AWAITED):
                signal.sigwait(_AWAITED)
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        return status or (3 if failures else 0), failures

    def _run_command(
        self, words: Sequence[str], restarts: int, mask: set[int | signal.Signals]
    ) -> tuple[int, list[Failure]]:
        for left in range(restarts, -1, -1):
            checkpoint = self._find_checkpoint(patience=self._wait if self._watcher else 0)
            if self._stopped_by:
                return -self._stopped_by, []
            if isinstance(checkpoint, Failure):
                return checkpoint.exit_status, [checkpoint]
            try:
                command = Command(words, checkpoint, mask)
            except NotStartedError as error:
                return error.exit_status, [Failure.of(error)]
            status = self._see_through(command)
            if not (status and left) or self._stopped_by:
                break
            how = f"was killed by signal {-status}" if status < 0 else f"ended with status {status}"
            log.warning(f"The command {how}. Restart {restarts - left + 1} of {restarts}.")
        return status, []

    def _find_checkpoint(self, patience: float) -> Path | str | Failure | None:
        deadline = time.monotonic() + patience
        while True:
            child = Child(lambda _: self._resume())
            while not (child.has_ended() or self._stopped_by):
                self._next_signal()
            child.stop()
            found = child.outcome
            if not (isinstance(found, Failure) and found.may_pass) or self._stopped_by:
                return found
            if (left := deadline - time.monotonic()) <= 0:
                return found
            log.warning(f"{found.message} Trying for another {human_duration(left)}.")
            self._next_signal(self._work.settings.timers.retry)

    def _see_through(self, command: Command) -> int:
        while True:
            self._keep_watching()
            if (status := command.status()) is not None:
                # One that went to the whole job may have ended the command before it was read.
                while signal.sigpending() & set(_AWAITED):
                    self._next_signal()
                return status
            if received := self._next_signal():
                if self._watcher:
                    self._watcher.send(Hurry())
                command.pass_on(received)

    def _keep_watching(self) -> None:
        delay = 0.0
        if self._watcher and self._watcher.has_ended():
            cause = self._watcher.outcome
            log.warning(f"The watcher starts again. {getattr(cause, 'message', '')}".strip())
            self._watcher, delay = None, self._work.settings.timers.retry
        if self._watcher is None:
            try:
                self._watcher = Child(lambda pipe: self._watch(pipe, delay))
            except OSError as error:
                log.warning(f"The watcher cannot be started: {error.strerror}.")

    def _watch(self, control: Connection, delay: float) -> list[Failure]:
        control.poll(delay)
        return Watcher(self._work, control).run()

    def _store_the_last_save(self, status: int) -> list[Failure]:
        if self._ending(status).cause == "interrupted":
            log.info("Storing the last save. Ctrl-C again gives up.")
        else:
            log.info("The command has ended. Waiting until its last save is stored and cataloged.")
        outcome: list[Failure] | Failure = Failure("The watcher could not be started.")
        for _ in range(_LAST_WATCHERS):
            self._keep_watching()
            if watcher := self._watcher:
                watcher.send(self._ending(status))
                while not watcher.has_ended():
                    received = self._next_signal()
                    if received and received.si_signo == self._stopped_by == signal.SIGINT:
                        raise KeyboardInterrupt
                    if received:  # a TERM that comes only now limits the rest too
                        watcher.send(self._ending(status))
                if not isinstance(outcome := watcher.outcome, Failure):
                    return outcome
        assert isinstance(outcome, Failure)
        return [outcome]

    def _ending(self, status: int) -> Ending:
        if self._stopped_by:
            is_by_hand = self._stopped_by in (signal.SIGINT, signal.SIGQUIT)
            return Ending("interrupted" if is_by_hand else "terminated", self._wait)
        return Ending("failed" if status else "succeeded", self._wait)

    def _next_signal(self, timeout: float = 1.0) -> signal.struct_siginfo | None:
        """None when a child has ended, and now and then, since one may be waiting for its pipe."""
        # Not `sigtimedwait`: suspended past its timeout, as by Ctrl-Z, it returns a made-up signal.
        signal.setitimer(signal.ITIMER_REAL, timeout)
        found = signal.sigwaitinfo(_AWAITED)
        signal.setitimer(signal.ITIMER_REAL, 0)
        number = found.si_signo
        if number in STOP_SIGNALS and signal.getsignal(number) != signal.SIG_IGN:
            self._stopped_by = number
        return None if number in _WAKING else found
