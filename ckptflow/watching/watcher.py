"""Looks at the disk, and has child processes upload, run hooks and review. It only schedules."""

import logging
import math
import mmap
import resource
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import replace
from functools import partial
from multiprocessing.connection import Connection, wait
from typing import Literal, NamedTuple

from ckptflow import pulse
from ckptflow.errors import StoreError
from ckptflow.log import log
from ckptflow.model.starts import End
from ckptflow.pipeline.validate import validate
from ckptflow.runs.disk_space import room_lacking
from ckptflow.runs.search import scan_options
from ckptflow.scan.unknown import possible_saves
from ckptflow.sources.locations import remember_own_folders
from ckptflow.sources.uris import is_uri
from ckptflow.stores.locations import open_store
from ckptflow.text import some
from ckptflow.watching.children import PATIENCE, SHORTEST_HANG, Failure, announce
from ckptflow.watching.lanes import Lane, Task
from ckptflow.watching.looking import INTERVAL, Looker
from ckptflow.watching.work import Done, Faults, Work, politely
from ckptflow.workdir.occupancy import Occupancy

_IDLE_REVIEW = 1800.0  # seconds, to notice what others did to the archive
_REVIEW_OVERDUE = 60.0  # then it no longer waits for a pause between uploads
_ALL = ""  # a review looks at every run
Cause = Literal["succeeded", "failed", "terminated", "interrupted"]


class Hurry(NamedTuple):
    """The job was told to stop, so its machine may soon be gone."""


class Secure(NamedTuple):
    """The job waits until the newest save was sent. It comes back as news once that was tried."""


class Ending(NamedTuple):
    """The job has ended, or the watcher is told to."""

    cause: Cause
    wait: float  # seconds for a store that is down, and for a save that is being written
    may_still_save: bool = False
    runs: Collection[str] = ()  # those that `exec` holds
    end: End | None = None  # of its start

    @property
    def patience(self) -> float:
        return 0 if self.cause == "interrupted" else self.wait


class Saved(NamedTuple):
    """News for `exec`: the job has written to a save."""


class Watcher:
    def __init__(self, work: Work, control: Connection, *, has_job: bool = False) -> None:
        """With `has_job`, it announces `Saved` and `Faults`."""
        self._has_job, self._occupancy = has_job, Occupancy()
        self._stirred_at = self._ending_at = -math.inf
        self._control, self._flag = control, mmap.mmap(-1, 1)  # the children share it
        self._deadline = memoryview(mmap.mmap(-1, 8)).cast("d")  # and this
        self._given, self._timers = work, work.settings.timers
        self._work = replace(
            work,
            validate=partial(politely, work.validate),
            is_newest_in_flight=lambda: bool(self._flag[0]),
            ends_at=lambda: self._deadline[0] or math.inf,
        )
        self._looker = Looker(work.settings, work.sources, work.name, node=work.node)
        self._newest = Lane(self._send_newest, self._timers, self._hear)
        self._backlog = Lane(lambda origins: self._work.send_backlog(origins), self._timers)
        self._hooks = Lane(lambda origins: self._work.run_hooks(origins), self._timers)
        self._review = Lane(lambda origins: self._work.review(origins), self._timers)
        self._errand = Lane(self._work.mark_as_finished, self._timers)
        self._room = Lane(work.make_room, self._timers)
        self._lanes = (
            *(self._newest, self._backlog, self._hooks, self._review, self._errand, self._room),
        )
        self._unsafe: dict[str, list[Failure]] = {}
        self._faulty: dict[str, bool] = {}
        self._ending: Ending | None = None
        self._review_at = math.inf  # though nothing changes
        self._unknown_at = -math.inf  # when sources without saves are searched for unknown ones
        self._stop_at = math.inf  # for all but the newest save, once it is told to stop
        self._is_in_a_hurry = self._has_raised_alarm = self._was_signalled = False
        self._is_looking, self._is_given_up, self._is_awaited = True, False, False

    def run(self) -> list[Failure]:
        """Until an `Ending` comes. Returns why a newest save is not stored, if one is not."""
        _prepare_to_fork(self._work)
        log.addFilter(once := _OncePerHour())
        try:
            self._go_on(lambda: self._ending is None)
            assert self._ending
            return self._end(self._ending)
        finally:
            log.removeFilter(once)
            for lane in self._lanes:
                lane.give_up()

    def _send_newest(self, origins: Collection[str]) -> Done:
        return self._work.send_newest(origins, has_company=bool(self._newest.children))

    def _hear(self, news: object) -> None:
        if isinstance(news, Faults) and self._has_job:
            self._faulty[news.origin] = bool(news.found)
            announce(news)

    def _go_on(self, condition: Callable[[], object], until: float = math.inf) -> None:
        while condition() and time.monotonic() < until:
            pulse.beat()
            self._start_lanes()
            pipes = [child.pipe for lane in self._lanes for child in lane.children]
            pause = max(0, min(self._looker.due - time.monotonic(), 1))
            pause = pause if self._is_looking else INTERVAL
            if self._control in wait([self._control, *pipes], pause):
                self._obey(self._control.recv())
            self._collect()
            if self._is_looking and time.monotonic() >= self._looker.due:
                self._look()

    def _obey(self, message: Secure | Hurry | Ending) -> None:
        if isinstance(message, Secure):
            self._looker.look_closely()
            self._look()
            self._newest.add(self._looker.origins or [_ALL])
            self._is_awaited = True
            return
        self._is_in_a_hurry, self._newest.retry_at = True, -math.inf
        self._looker.look_closely()
        if isinstance(message, Ending):
            self._ending = self._ending or message
            self._occupancy.leave()
            self._looker.minds_streams = not self._has_job
            if message.cause in ("terminated", "interrupted"):
                self._stop_at = min(self._stop_at, time.monotonic() + message.patience)
        else:
            self._was_signalled = True

    def _look(self) -> None:
        sight = self._looker.look()
        exclude = (*self._given.settings.exclude, *self._looker.streams)
        self._work = replace(self._work, settings=replace(self._work.settings, exclude=exclude))
        self._newest.add(sight.ripe)
        if sight.changed or time.monotonic() >= self._review_at:
            self._review.add([_ALL])
            self._review_at = math.inf
        if self._looker.without_saves and time.monotonic() >= self._unknown_at:
            self._unknown_at = time.monotonic() + _REVIEW_OVERDUE
            for failure in self._unknown_saves():
                log.warning(failure.message)
        if self._has_job and not self._ending:
            self._look_after_the_job()

    def _look_after_the_job(self) -> None:
        self._occupancy.hold(self._work.sources[0])
        self._work.note_the_job(has_saved=self._looker.stirred_at > self._stirred_at)
        if self._looker.stirred_at > self._stirred_at:
            self._stirred_at = self._looker.stirred_at
            announce(Saved())
        if self._room.is_idle:
            scans = self._looker.with_saves_aside
            self._room.add([scan.origin for scan in scans if room_lacking(scan) > 0])

    def _start_lanes(self) -> None:
        # In a hurry, a new save does not wait even for the one before it.
        self._newest.start_if_due(2 if self._is_in_a_hurry else 1)
        self._flag[0] = bool(self._newest.children)
        for lane in (self._backlog, self._hooks, self._errand, self._room):
            lane.start_if_due()
        is_overdue = time.monotonic() > self._review.not_before + _REVIEW_OVERDUE
        if not self._ending and (self._newest.is_idle or is_overdue):
            self._review.start_if_due()

    def _collect(self) -> None:
        for done in self._newest.collect():
            self._unsafe |= done.unsafe
            if self._is_awaited:
                self._is_awaited = False
                announce(Secure())
            self._backlog.add(done.backlog)
            self._after_upload(done.stored, done.unsafe.keys() - done.again)
        for done in self._backlog.collect():
            self._after_upload(done.stored, done.stored)
        for done in self._review.collect():
            now = time.monotonic()
            pause = max(self._timers.review, 2 * (now - self._review.started_at))
            self._review.not_before = now + pause
            due_in = math.inf if done.due_at is None else done.due_at - time.time()
            self._review_at = now + min(due_in if due_in > 0 else _REVIEW_OVERDUE, _IDLE_REVIEW)
            if self._newest.is_idle and self._backlog.is_idle:
                self._newest.add(done.backlog)
        for _ in self._room.collect():  # or until the next upload
            self._room.not_before = time.monotonic() + _REVIEW_OVERDUE
        for lane in (self._hooks, self._errand):
            list(lane.collect())
        self._raise_alarm_if_due(self._timers.alarm)

    def _after_upload(self, stored: set[str], may_owe_a_hook: set[str]) -> None:
        self._review.add([_ALL] if stored else [])
        self._room.not_before = -math.inf if stored else self._room.not_before
        settings = self._work.settings
        if settings.on_archived or any(table.on_archived for table in settings.sources.values()):
            self._hooks.add(may_owe_a_hook | stored)

    def _raise_alarm_if_due(self, after: float) -> None:
        lane = min(self._newest, self._backlog, key=lambda each: each.failing_since)
        failure, seconds = lane.failure, time.monotonic() - lane.failing_since
        silence = self._newest.silent_for()
        if silence >= max(self._timers.alarm, SHORTEST_HANG) and not self._ending:
            failure, seconds = self._hanging(), silence
            log.warning(failure.message)
        if failure is None and self._has_raised_alarm:
            self._has_raised_alarm = False
            log.info("Uploads work again.")
        elif failure and seconds >= after and not self._has_raised_alarm:
            self._has_raised_alarm = True
            self._errand.work = partial(self._work.raise_alarm, failure=failure)
            self._errand.add(self._looker.origins or [_ALL])

    def _hanging(self) -> Failure:
        return Failure(f"The upload to {self._work.settings.archive} hangs. Is its mount alive?")

    def _hangs(self, lane: Lane) -> bool:
        """For longer than the end may wait."""
        assert self._ending
        silence = min(lane.silent_for(), time.monotonic() - self._ending_at)
        return lane is not self._hooks and silence >= max(self._ending.patience, SHORTEST_HANG)

    def _end(self, ending: Ending) -> list[Failure]:
        began = self._ending_at = time.monotonic()
        deadline = began + ending.patience
        # The other hosts of a job that has failed may be gone.
        is_over = ending.cause == "failed"
        self._deadline[0] = min(deadline, began + self._timers.quiet) if is_over else deadline
        for lane in (self._review, self._room):
            lane.give_up()
        self._await_the_last_save(ending, began, deadline)
        self._is_looking = False  # or a trainer that goes on saving would keep it here for ever
        failures = self._store_the_last_save(ending, deadline)
        if self._is_given_up:
            for lane in (self._backlog, self._hooks):
                lane.give_up(patience=0)
        self._drain(self._backlog, 0, deadline)
        self._raise_alarm_if_due(after=0)
        self._drain(self._hooks, 0)
        self._drain(self._errand, self._timers.quiet)
        if not (self._newest.failure and self._newest.failure.may_pass):
            self._conclude(ending, failures)
        for each in self._looker.without_saves:
            log.warning(f"Nothing was archived from {each.path}. Does the job save there?")
        failures += map(Failure.of, self._looker.unreachable)
        return failures + self._unknown_saves()

    def _await_the_last_save(self, ending: Ending, began: float, deadline: float) -> None:
        looker = self._looker

        def may_change() -> bool:
            since = max(looker.stirred_at, began if ending.may_still_save else -math.inf)
            is_awaited = ending.may_still_save or looker.has_unfinished_saves
            return looker.is_stirring or (
                is_awaited and time.monotonic() < since + self._timers.quiet
            )

        self._look()
        self._go_on(may_change, deadline)

    def _store_the_last_save(self, ending: Ending, deadline: float) -> list[Failure]:
        if ending.cause == "succeeded" and not self._looker.is_stirring:
            # Nothing is being written any more, so a save that cannot be checked is whole.
            self._work = replace(self._work, settings=self._work.settings.overridden({"settle": 0}))
        if ending.end and not self._looker.is_stirring:
            self._work = replace(self._work, job_has_ended=True)
        # The verdict must not be on a save that is still in flight.
        self._go_on(lambda: self._newest.children and not self._hangs(self._newest))
        origins = sorted(self._looker.origins)
        self._unsafe = {origin: [Failure(f"{origin} could not be archived.")] for origin in origins}
        self._newest.add(origins)
        self._drain(self._newest, math.inf, deadline)
        if self._is_given_up:
            return [self._hanging()]
        return [each for origin in origins for each in self._unsafe[origin]]

    def _drain(self, lane: Lane, overtime: float, retry_until: float = -math.inf) -> None:
        """Its work is tried once more, and again while the store is down.

        `overtime` is how long it may go on when the time to stop has come.
        """
        lane.retry_at = -math.inf

        def has_work() -> bool:
            is_hopeful = lane.failure and lane.failure.may_pass and time.monotonic() < retry_until
            is_untried = lane.retry_at <= time.monotonic()
            return bool(lane.children or (lane.pending and (is_untried or is_hopeful)))

        def has_time() -> bool:
            return time.monotonic() < self._stop_at + overtime and not self._hangs(lane)

        self._go_on(lambda: has_work() and has_time())
        if hangs := self._hangs(lane):
            lane.fail(self._hanging())
            self._is_given_up |= lane is self._newest
        lane.give_up(patience=0 if hangs else PATIENCE)

    def _conclude(self, ending: Ending, failures: list[Failure]) -> None:
        """The catalog and the alerts. A job that is being stopped does not wait for the suite."""
        origins, work = self._looker.origins, self._given

        def run(task: Task, origins: Collection[str]) -> None:
            self._errand.work = task
            self._errand.add(origins)
            self._drain(self._errand, math.inf)

        def record_end(_: object) -> Done:
            assert ending.end
            is_reviewed = origins and not (work.node and work.node.number)
            self._work.record_end(ending.runs, ending.end, catalog=not is_reviewed)
            return Done()

        if ending.end:
            run(record_end, [_ALL])
        # A job that was warned of its time limit often saves and exits with 0.
        if ending.cause == "succeeded" and not (failures or self._was_signalled):
            run(self._work.mark_as_finished, [o for o in origins if not self._faulty.get(o)])
        is_forced = self._stop_at < math.inf
        run((replace(work, validate=validate) if is_forced else work).review, origins)

    def _unknown_saves(self) -> list[Failure]:
        failures = []
        for each in self._looker.without_saves:
            path, found = each.path, []
            with suppress(StoreError):  # the next listing reports it
                found = possible_saves(
                    each.source,
                    path,
                    scan_options(self._work.settings),
                    but_files=not self._work.node,
                )
            if found:
                message = (
                    f"{path} holds no save that ckptflow knows, and this is not archived: "
                    f"{some(f'{name} ({why})' for name, why in found)}."
                )
                failures.append(Failure(message, may_pass=False))
        return failures


def _prepare_to_fork(work: Work) -> None:
    """What every upload needs is imported once. pyarrow is not, since it starts threads."""
    remember_own_folders(work.settings)
    for location in filter(is_uri, (work.settings.archive, work.settings.catalog_location)):
        open_store(location)
    with suppress(OSError, ValueError):  # a save in flight is held open
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


class _OncePerHour(logging.Filter):
    """Each look and each try would say the same again."""

    def __init__(self) -> None:
        super().__init__()
        self._said: dict[str, float] = {}

    def filter(self, record: logging.LogRecord) -> bool:
        message, now = record.getMessage(), time.monotonic()
        self._said = {text: at for text, at in self._said.items() if now - at < 3600}
        is_new = message not in self._said
        self._said.setdefault(message, now)
        return is_new
