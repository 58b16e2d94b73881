"""`exec`: resume, run the job beside a watcher, heal it, and store its last save.

This process only waits for signals. All that can hang or crash happens in its children.
"""

import signal
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, TypeVar

from ckptflow.errors import UsageError
from ckptflow.lifecycle.fetch import Restored
from ckptflow.log import log
from ckptflow.text import human_duration, some
from ckptflow.watching.arguments import Arguments, Parent, variables
from ckptflow.watching.children import (
    JOB_SIGNALS,
    SHORTEST_HANG,
    STOP_SIGNALS,
    Child,
    Failure,
    Stopwatch,
)
from ckptflow.watching.guard import job_mark, mark_hooks
from ckptflow.watching.healing import BadSave, Choice, Fallback, has_unknown_saves_since, marks_in
from ckptflow.watching.job import Job, NotStartedError
from ckptflow.watching.watcher import Ending, Hurry, Saved, Watcher
from ckptflow.watching.work import Work

T = TypeVar("T")
# Given the versions of a save to go behind, if it is still the latest.
Resume = Callable[[frozenset[str]], Restored]

_WAKING = (signal.SIGCHLD, signal.SIGALRM)
_AWAITED = (*JOB_SIGNALS, *_WAKING)
_TICK = 0.25  # seconds
_LONGEST_LOOK = 30.0  # of a watcher at its folder; it ends a hanging upload itself
_STILL_AT_WORK = "it was still at work in the background when --wait was over"
_LAST_WATCHERS = 3  # that may die before the last save counts as not stored


class Limits(NamedTuple):
    restarts: int
    wait: float
    save_timeout: float | None


class _End(NamedTuple):
    """How a start ended."""

    status: int  # negative for the signal that ended the command
    fault: str | None = None  # why `exec` stopped the job, or does not count it as a success

    def __str__(self) -> str:
        if self.status < 0:
            return self.fault or f"The command was killed by signal {-self.status}."
        return self.fault or f"The command ended with status {self.status}."


class _CannotStartError(Exception):
    def __init__(self, failure: Failure) -> None:
        self.failure = failure


class Supervisor:
    def __init__(self, work: Work, resume: Resume, limits: Limits) -> None:
        self._work, self._resume, self._limits = work, resume, limits
        self._watcher: Child[list[Failure]] | None = None
        self._search: Child[bool] | None = None  # for saves of an unknown kind
        self._stopped_by: int | None = None
        self._fallback = Fallback()
        self._earlier_saves: frozenset[str] = frozenset()  # marks
        self._bad: list[BadSave] = []  # of this start
        self._unsaved, self._saved_at = Stopwatch(), 0.0

    def run(self, arguments: Arguments) -> tuple[int, list[Failure]]:
        """The status is the command's, and negative for the signal that ended it."""
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _AWAITED)
        job_mark()  # before any fork
        try:
            end, failures = self._run_starts(arguments, mask)
            if self._watcher:
                failures += self._store_the_last_save(end.status)
                end = self._judged(end)
            if self._fallback.before and end.status and not self._stopped_by:
                # The latest returns, so that the folder is as it was.
                self._in_a_child(lambda: Choice.of(self._resume(frozenset())))
        except KeyboardInterrupt:
            return -signal.SIGINT, [Failure("Interrupted: the newest save may not be stored.")]
        finally:
            if self._watcher:
                self._watcher.stop(patience=10)
            while signal.sigpending() & set(_AWAITED):
                signal.sigwait(_AWAITED)
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        failures = [Failure(end.fault), *failures] if end.fault else failures
        return end.status or (3 if failures else 0), failures

    def _run_starts(
        self, arguments: Arguments, mask: set[int | signal.Signals]
    ) -> tuple[_End, list[Failure]]:
        end, restarts = _End(0), self._limits.restarts
        for number in range(restarts + 1):
            try:
                parent = self._find_parent(is_first=not number)
                if self._stopped_by:
                    return _End(-self._stopped_by), []
                if self._fallback.has_failed and self._fallback.before:
                    message = "Two starts from the save before it have failed too. Giving up."
                    return end, [Failure(message)]
                if number:
                    log.warning(f"Restart {number} of {restarts}.")
                words, wait = arguments.words(parent), self._limits.wait
                job = Job(words, variables(parent), mask, wait, self._helpers)
            except (NotStartedError, UsageError) as error:
                return _End(error.exit_status), [Failure.of(error)]
            except _CannotStartError as error:
                return _End(error.failure.exit_status), [error.failure]
            end = self._see_through(job)
            if job.survivors:  # no restart may run beside them
                stuck = some(f"{each.name} ({each.pid})" for each in job.survivors)
                return end, [Failure(f"Not even KILL has ended {stuck}.")]
            if number == restarts or self._stopped_by:
                break
            if not end.status:
                failures = self._store_the_last_save(0)
                if not (end := self._judged(end)).fault or self._stopped_by:
                    return end, failures
            log.warning(str(end))
        return end, []

    def _find_parent(self, *, is_first: bool) -> Parent | None:
        patience, fallback = 0 if is_first else self._limits.wait, self._fallback
        choice = self._resume_within(patience, is_first=is_first)
        if fallback.has_failed and not (fallback.before or self._stopped_by or self._work.node):
            assert choice
            log.warning(f"Two starts in a row from {choice.name} have failed to save.")
            fallback.go_behind()
            choice = self._resume_within(patience)
        return choice and choice.parent

    def _resume_within(self, patience: float, *, is_first: bool = False) -> Choice | None:
        """None if `exec` was told to stop meanwhile."""

        def resume() -> tuple[frozenset[str], Choice]:
            if is_first:
                self._work.open_archive()
            marks = marks_in(self._work.sources, self._work.settings)
            return marks, Choice.of(self._resume(self._fallback.before))

        deadline = time.monotonic() + patience
        while isinstance(found := self._in_a_child(resume), Failure):
            if self._stopped_by:
                return None
            if not found.may_pass or (left := deadline - time.monotonic()) <= 0:
                raise _CannotStartError(found)
            log.warning(f"{found.message} Trying for another {human_duration(left)}.")
            self._next_signal(self._work.settings.timers.retry)
        self._earlier_saves |= found[0]
        self._fallback.note(found[1])
        return found[1]

    def _in_a_child(self, work: Callable[[], T]) -> T | Failure:
        def marked(_: Connection) -> T:
            mark_hooks()
            return work()

        child = Child(marked, may_wait=True)
        while not (child.has_ended() or self._stopped_by):
            self._read_news()
            if self._hangs(child, SHORTEST_HANG):
                return self._no_answer()
            self._next_signal()
        child.stop()
        return child.outcome

    def _hangs(self, child: Child[Any], at_least: float) -> bool:
        """Then it is killed."""
        if hangs := child.silent_for() >= max(self._limits.wait, at_least):
            child.stop(patience=0)
        return hangs

    def _no_answer(self) -> Failure:
        places = f"{self._work.settings.archive} or {self._work.sources[0]}"
        return Failure(f"{places} does not answer. Is its mount alive?", may_pass=False)

    def _see_through(self, job: Job) -> _End:
        self._read_news()
        self._bad, self._unsaved, fault = [], Stopwatch(), None
        command_seen_at = time.monotonic()
        while True:
            self._keep_watching()
            if (status := job.status()) is not None:
                # One that went to the whole job may have ended the command before it was read.
                while signal.sigpending() & set(_AWAITED):
                    self._next_signal()
                if not (status or fault or self._stopped_by) and job.is_out_of_time:
                    # The watcher may see the command's own last save a moment late.
                    has_saved = self._saved_at > command_seen_at + self._work.settings.timers.quiet
                    fault = _STILL_AT_WORK if job.was_at_work or has_saved else None
                return _End(3, f"The job was stopped: {fault}.") if fault else _End(status)
            command_seen_at = command_seen_at if job.outlives_the_command else time.monotonic()
            if not job.is_ending and (fault := self._reason_to_stop()):
                log.warning(f"Stopping the job: {fault}.")
                job.stop()
            was_interrupted = self._stopped_by == signal.SIGINT
            if received := self._next_signal():
                if self._watcher:
                    self._watcher.send(Hurry())
                if received.si_signo == signal.SIGINT and was_interrupted and job.is_ending:
                    job.kill()
                else:
                    job.pass_on(received)

    def _reason_to_stop(self) -> str | None:
        if nonfinite := next((each for each in self._bad if each.is_nonfinite), None):
            return str(nonfinite)
        timeout, work = self._limits.save_timeout, self._work
        if timeout is None or self._unsaved.read() < timeout:
            return None
        # A watcher that is held up has not seen the saves.
        if not self._watcher or self._watcher.silent_for() > SHORTEST_HANG / 2:
            return None
        if self._search is None:
            self._search = Child(
                lambda _: has_unknown_saves_since(timeout, work.sources, work.settings)
            )
        if not self._search.has_ended():
            return None
        has_saved, self._search = self._search.outcome is True, None
        if has_saved:
            self._unsaved = Stopwatch()
        return None if has_saved else f"it has not saved for {human_duration(timeout)}"

    def _judged(self, end: _End) -> _End:
        """A job whose last save is bad is no success."""
        if end.status or not self._bad:
            return end
        return _End(3, f"The command ended with status 0, but {self._bad[-1]}.")

    def _read_news(self) -> None:
        if watcher := self._watcher:
            watcher.has_ended()
            for news in watcher.news:
                if isinstance(news, Saved):
                    self._unsaved, self._saved_at = Stopwatch(), time.monotonic()
                    if search := self._search:  # its answer would be stale when it is next asked
                        search.stop(patience=0)
                        self._search = None
                elif isinstance(news, list):
                    self._bad = [each for each in news if each.mark not in self._earlier_saves]
            watcher.news.clear()

    def _helpers(self) -> list[int]:
        return [child.pid for child in (self._watcher, self._search) if child]

    def _keep_watching(self) -> None:
        delay = 0.0
        self._read_news()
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
        mark_hooks()
        control.poll(delay)
        return Watcher(self._work, control, has_job=True).run()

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
                    if self._hangs(watcher, _LONGEST_LOOK):
                        self._watcher = None
                        return [self._no_answer()]
                    received = self._next_signal()
                    if received and received.si_signo == self._stopped_by == signal.SIGINT:
                        raise KeyboardInterrupt
                    if received:  # a TERM that comes only now limits the rest too
                        watcher.send(self._ending(status))
                self._read_news()
                if not isinstance(outcome := watcher.outcome, Failure):
                    break
        self._watcher = None
        return [outcome] if isinstance(outcome, Failure) else outcome

    def _ending(self, status: int) -> Ending:
        if self._stopped_by:
            is_by_hand = self._stopped_by in (signal.SIGINT, signal.SIGQUIT)
            return Ending("interrupted" if is_by_hand else "terminated", self._limits.wait)
        return Ending("failed" if status else "succeeded", self._limits.wait)

    def _next_signal(self, timeout: float = _TICK) -> signal.struct_siginfo | None:
        """None when a child has ended, and now and then, since one may be waiting for its pipe."""
        # Not `sigtimedwait`: suspended past its timeout, as by Ctrl-Z, it returns a made-up signal.
        signal.setitimer(signal.ITIMER_REAL, timeout)
        found = signal.sigwaitinfo(_AWAITED)
        signal.setitimer(signal.ITIMER_REAL, 0)
        number = found.si_signo
        if number in STOP_SIGNALS and signal.getsignal(number) != signal.SIG_IGN:
            self._stopped_by = number
        return None if number in _WAKING else found
