"""`exec`: resume, run the job beside a watcher, heal it, and store its last save.

This process only waits for signals. All that can hang or crash happens in its children.
"""

import math
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import chain
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, TypeVar

from ckptflow.errors import UsageError
from ckptflow.log import log
from ckptflow.model.starts import End, EndedBy, Maker
from ckptflow.pipeline.fetch import Restored
from ckptflow.sources.uris import is_uri
from ckptflow.text import human_duration, some
from ckptflow.watching.admission import Admission, Admitted
from ckptflow.watching.arguments import Arguments, Parent, variables
from ckptflow.watching.children import (
    JOB_SIGNALS,
    PATIENCE,
    SHORTEST_HANG,
    STOP_SIGNALS,
    Child,
    Failure,
    Stopwatch,
)
from ckptflow.watching.guard import mark_hooks
from ckptflow.watching.healing import Fallback, Fault
from ckptflow.watching.job import Job, NotStartedError
from ckptflow.watching.watcher import Cause, Ending, Hurry, Saved, Secure, Watcher
from ckptflow.watching.work import Faults, LeftBehind, Work

T = TypeVar("T")
# Given the versions of a save to go behind, if it is still the latest.
Resume = Callable[[Maker, frozenset[str]], Restored]

_WAKING = (signal.SIGCHLD, signal.SIGALRM)
_AWAITED = (*JOB_SIGNALS, *_WAKING)
_TICK = 0.25  # seconds
_LONGEST_LOOK = 30.0  # of a watcher at its folder; it ends a hanging upload itself
_STILL_AT_WORK = "it was still at work in the background when --wait was over."
_LAST_WATCHERS = 3  # that may die before the last save counts as not stored


class Limits(NamedTuple):
    restarts: int
    wait: float
    save_timeout: float | None


class _Result(NamedTuple):
    """What `exec` makes of a start."""

    status: int  # negative for the signal that ended the command
    fault: str | None = None  # why `exec` stopped the job, or does not count it as a success

    def __str__(self) -> str:
        if self.status < 0:
            return self.fault or f"The command was killed by signal {-self.status}."
        return self.fault or f"The command ended with status {self.status}."


class _Ready(NamedTuple):
    """What `resume` has done."""

    parent: Parent | None
    start: str | None
    is_fallback: bool
    is_stored: bool

    @classmethod
    def of(cls, restored: Restored) -> "_Ready":
        rows, path, start = restored.chosen, restored.path, restored.start
        parent = Parent(path, None) if path else None
        if path and rows:
            parent = Parent(path, rows[0].step, rows[0].name, frozenset(v.id for v in rows))
        is_stored = is_uri(str(path)) or all(row.restorable for row in rows)
        return cls(parent, start.id if start else None, restored.is_fallback, is_stored)


class _CannotStartError(Exception):
    def __init__(self, failure: Failure) -> None:
        self.failure = failure


class Supervisor:
    def __init__(self, work: Work, admission: Admission, resume: Resume, limits: Limits) -> None:
        self._work, self._admission, self._resume, self._limits = work, admission, resume, limits
        self._watcher: Child[list[Failure]] | None = None
        self._keeper: Child[None] | None = None  # of the lease
        self._stopped_by: int | None = None
        self._fallback = Fallback()
        self._start: str | None = None
        self._began, self._left_behind_at = 0.0, -1.0
        self._end: End | None = None
        self._faults: dict[str, list[Fault]] = {}  # by origin
        self._is_secured = False  # its parent was sent, or that was tried
        self._is_stored = False  # likewise its last save
        self._unsaved, self._saved_at = Stopwatch(), 0.0

    def run(self, arguments: Arguments) -> tuple[int, list[Failure]]:
        """The status is the command's, and negative for the signal that ended it."""
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        signal.signal(signal.SIGALRM, lambda *_: None)  # a library's thread may get a tick
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _AWAITED)
        try:
            result, failures = self._run_starts(arguments, mask)
            self._end = self._end or _end_of(result.status)  # of one whose job never ran
            if self._watcher:
                failures += self._store_the_last_save(result.status)
                result = self._judged(result)
            elif self._admission.runs and not self._is_stored:
                self._record_end(is_last=True)
            if self._fallback.before and result.status and not self._stopped_by:
                # The latest returns, so that the folder is as it was.
                self._in_a_child(lambda: _Ready.of(self._resume("restore", frozenset())))
        except KeyboardInterrupt:
            return -signal.SIGINT, [Failure("Interrupted: the newest save may not be stored.")]
        finally:
            if self._watcher:
                self._watcher.stop(patience=10)
            self._give_up_the_lease()
            while signal.sigpending() & set(_AWAITED):
                signal.sigwait(_AWAITED)
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        failures = [Failure(result.fault), *failures] if result.fault else failures
        return result.status or (3 if failures else 0), failures

    def _run_starts(
        self, arguments: Arguments, mask: set[int | signal.Signals]
    ) -> tuple[_Result, list[Failure]]:
        result, restarts, fallback = _Result(0), self._limits.restarts, self._fallback
        for number in range(restarts + 1):
            try:
                parent = self._find_parent(is_first=not number)
                if self._stopped_by:
                    return _Result(-self._stopped_by), []
                if number:
                    log.warning(f"Restart {number} of {restarts}.")
                words, wait = arguments.words(parent), self._limits.wait
                job = Job(words, variables(parent), mask, wait, self._helpers)
            except (NotStartedError, UsageError) as error:
                return _Result(error.exit_status), [Failure.of(error)]
            except _CannotStartError as error:
                return _Result(error.failure.exit_status), [error.failure]
            result = self._see_through(job)
            if job.survivors:  # no restart may run beside them
                stuck = some(f"{each.name} ({each.pid})" for each in job.survivors)
                return result, [Failure(f"Not even KILL has ended {stuck}.")]
            if number == restarts or self._stopped_by:
                break
            if not result.status:
                failures = self._store_the_last_save(0)
                if not (result := self._judged(result)).fault or self._stopped_by:
                    return result, failures
            has_saved = self._record_end()
            if self._fault("resume_ignored"):  # it would do so again
                break
            log.warning(str(result))
            if fallback.has_failed_twice(parent, has_saved) and parent:
                if fallback.before:
                    message = "Two starts from the save before it have failed too. Giving up."
                    return result, [Failure(message)]
                log.warning(f"Two starts in a row from {parent.name} have failed to save.")
                fallback.before = parent.versions
        return result, []

    def _find_parent(self, *, is_first: bool) -> Parent | None:
        """Also None if `exec` was told to stop meanwhile."""

        def resume() -> _Ready:
            if is_first:
                self._work.open_archive()
            before = self._fallback.before
            return _Ready.of(self._admission.wait_for(lambda: self._resume("exec", before)))

        self._end, self._is_stored = None, False
        deadline = time.monotonic() + (0 if is_first else self._limits.wait)
        while isinstance(ready := self._in_a_child(resume), Failure):
            if self._stopped_by:
                return None
            if not ready.may_pass or (left := deadline - time.monotonic()) <= 0:
                raise _CannotStartError(ready)
            log.warning(f"{ready.message} Trying for another {human_duration(left)}.")
            self._next_signal(self._work.settings.timers.retry)
        self._start, self._began = ready.start, time.time()
        self._fallback.before = self._fallback.before if ready.is_fallback else frozenset()
        if not ready.is_stored:
            self._secure_the_parent()
        return ready.parent

    def _secure_the_parent(self) -> None:
        """A job that ignores it may save over it. If that takes too long, the job goes first."""
        self._keep_watching()
        self._is_secured, deadline = False, time.monotonic() + self._limits.wait
        if watcher := self._watcher:
            watcher.send(Secure())
            while time.monotonic() < deadline and not (
                self._is_secured or self._stopped_by or watcher.has_ended()
            ):
                self._next_signal(_TICK / 5)
                self._keep_up()

    def _record_end(self, *, is_last: bool = False) -> bool:
        """Returns whether the start may have made a good save."""
        runs, end = self._admission.runs, self._end
        assert end
        found = self._in_a_child(
            lambda: self._work.record_end(runs, end, catalog=is_last, will_restart=not is_last),
            is_last=is_last,
        )
        if isinstance(found, Failure):
            return True
        self._faults = {"": found[0]}
        return found[1]

    def _give_up_the_lease(self) -> None:
        """If the store does not answer, it runs out."""
        if keeper := self._keeper:
            keeper.send(None)
            deadline = time.monotonic() + PATIENCE
            while not keeper.has_ended() and time.monotonic() < deadline:
                self._next_signal()
            keeper.stop(patience=0)

    def _in_a_child(self, work: Callable[[], T], *, is_last: bool = False) -> T | Failure:
        """With `is_last`, it goes on though `exec` was told to stop, but not for long."""

        def marked(_: Connection) -> T:
            mark_hooks()
            return work()

        child = Child(marked, self._hear, may_wait=True)
        deadline = time.monotonic() + (SHORTEST_HANG if is_last else math.inf)
        while not (child.has_ended() or (self._stopped_by and not is_last)):
            self._keep_up()
            if time.monotonic() > deadline or self._hangs(child, SHORTEST_HANG):
                child.stop(patience=0)
                return self._no_answer()
            self._next_signal(_TICK / 5)
        self._keep_up()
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

    def _see_through(self, job: Job) -> _Result:
        self._keep_up()
        self._unsaved, fault, cause = Stopwatch(), None, None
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
                self._end = _end_of(status, cause or ("signal" if self._stopped_by else None))
                return _Result(3, f"The job was stopped: {fault}") if fault else _Result(status)
            command_seen_at = command_seen_at if job.outlives_the_command else time.monotonic()
            if not job.is_ending and (reason := self._reason_to_stop()):
                cause, fault = reason
                log.warning(f"Stopping the job: {fault}")
                job.stop()
            was_interrupted = self._stopped_by == signal.SIGINT
            if received := self._next_signal():
                if self._watcher:
                    self._watcher.send(Hurry())
                if received.si_signo == signal.SIGINT and was_interrupted and job.is_ending:
                    job.kill()
                else:
                    job.pass_on(received)

    def _reason_to_stop(self) -> tuple[EndedBy, str] | None:
        if (fault := self._fault("resume_ignored", "nan")) and fault.stops:
            return fault.stops, fault.message
        if self._left_behind_at >= self._began:
            return "signal", "another host has started it anew."
        timeout = self._limits.save_timeout
        if timeout is None or self._unsaved.read() < timeout:
            return None
        # A watcher that is held up has not seen the saves.
        if not self._watcher or self._watcher.silent_for() > SHORTEST_HANG / 2:
            return None
        return "hang", f"it has not saved for {human_duration(timeout)}."

    def _fault(self, *stops: EndedBy | None) -> Fault | None:
        """One of this start's, of the first of these kinds that it has."""
        own = [f for f in chain(*self._faults.values()) if f.is_of(self._start, self._began)]
        return next((fault for kind in stops for fault in own if fault.stops == kind), None)

    def _judged(self, result: _Result) -> _Result:
        """A job that ignored its save, or whose last save is bad, is no success."""
        if result.fault or (self._stopped_by and result.status):
            return result
        fault = self._fault("resume_ignored", *(() if result.status else ("nan", None)))
        return _Result(3, f"{str(result)[:-1]}, but {fault.message}") if fault else result

    def _hear(self, news: object) -> None:
        if isinstance(news, Saved):
            self._unsaved, self._saved_at = Stopwatch(), time.monotonic()
        elif isinstance(news, Faults):
            self._faults[news.origin] = news.found
        elif isinstance(news, LeftBehind):
            self._left_behind_at = news.at
        elif isinstance(news, Secure):
            self._is_secured = True
        elif isinstance(news, Admitted):
            self._admission.note(news)
            if self._keeper:
                self._keeper.send(news.lease)

    def _keep_up(self) -> None:
        """With the watcher's news and with the lease."""
        if self._watcher:
            self._watcher.has_ended()
        if self._admission.lease.subjects and (not self._keeper or self._keeper.has_ended()):
            with suppress(OSError):
                self._keeper = Child(self._admission.keep, self._hear)

    def _helpers(self) -> list[int]:
        return [child.pid for child in (self._watcher, self._keeper) if child]

    def _keep_watching(self) -> None:
        delay = 0.0
        self._keep_up()
        if self._watcher and self._watcher.has_ended():
            cause = self._watcher.outcome
            log.warning(f"The watcher starts again. {getattr(cause, 'message', '')}".strip())
            self._watcher, delay = None, self._work.settings.timers.retry
        if self._watcher is None:
            try:
                self._watcher = Child(lambda pipe: self._watch(pipe, delay), self._hear)
            except OSError as error:
                log.warning(f"The watcher cannot be started: {error.strerror}.")

    def _watch(self, control: Connection, delay: float) -> list[Failure]:
        mark_hooks()
        control.poll(delay)
        return Watcher(self._work, control, has_job=True).run()

    def _store_the_last_save(self, status: int) -> list[Failure]:
        self._is_stored = True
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
                self._keep_up()
                if not isinstance(outcome := watcher.outcome, Failure):
                    break
        self._watcher = None
        return [outcome] if isinstance(outcome, Failure) else outcome

    def _ending(self, status: int) -> Ending:
        cause: Cause = "failed" if status else "succeeded"
        if self._stopped_by:
            is_by_hand = self._stopped_by in (signal.SIGINT, signal.SIGQUIT)
            cause = "interrupted" if is_by_hand else "terminated"
        return Ending(cause, self._limits.wait, runs=self._admission.runs, end=self._end)

    def _next_signal(self, timeout: float = _TICK) -> signal.struct_siginfo | None:
        """None when a child has ended, and now and then, since one may be waiting for its pipe."""
        # Not `sigtimedwait`: suspended past its timeout, as by Ctrl-Z, it returns a made-up signal.
        signal.setitimer(signal.ITIMER_REAL, timeout, timeout)
        found = signal.sigwaitinfo(_AWAITED)
        signal.setitimer(signal.ITIMER_REAL, 0)
        number = found.si_signo
        if number in STOP_SIGNALS and signal.getsignal(number) != signal.SIG_IGN:
            self._stopped_by = number
        return None if number in _WAKING else found


def _end_of(status: int, cause: EndedBy | None = None) -> End:
    by: EndedBy = "signal" if status < 0 else "exit_status" if status else "finished"
    return End(time.time(), cause or by, 128 - status if status < 0 else status)
