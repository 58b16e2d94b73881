"""One kind of a watcher's work: the runs that wait for it, and the processes that are at it."""

import math
import time
from collections.abc import Callable, Collection, Iterator

from ckptflow.log import log
from ckptflow.settings import Timers
from ckptflow.watching.children import PATIENCE, Child, Failure
from ckptflow.watching.work import Done

Task = Callable[[Collection[str]], Done]
_LONGEST_PAUSE = 300.0  # seconds, after a failure that will not pass by itself


class Lane:
    def __init__(
        self, work: Task, timers: Timers, hear: Callable[[object], None] = lambda news: None
    ) -> None:
        self.work, self._timers, self._hear = work, timers, hear
        self.pending: set[str] = set()
        self.not_before = -math.inf  # a rest, which its owner sets
        self.retry_at = -math.inf
        self.children: dict[Child[Done], set[str]] = {}
        self.failure: Failure | None = None  # of the last try
        self.failing_since = math.inf
        self.started_at = 0.0
        self._pause = 0.0

    @property
    def is_idle(self) -> bool:
        return not (self.children or self.pending)

    def silent_for(self) -> float:
        """Seconds for which none of its processes has got on."""
        return min((child.silent_for() for child in self.children), default=0)

    def add(self, origins: Collection[str]) -> None:
        """New work does not sit out the pause that another's failure has earned."""
        if origins:
            self.pending.update(origins)
            self.retry_at = -math.inf

    def start_if_due(self, width: int = 1) -> None:
        is_due = time.monotonic() >= max(self.not_before, self.retry_at)
        if self.pending and len(self.children) < width and is_due:
            origins, self.pending, self.started_at = self.pending, set(), time.monotonic()
            try:
                child = Child(lambda _: self.work(origins), self._hear, logs_through_parent=True)
                self.children[child] = origins
            except OSError as error:
                self._note(Done(again=origins, failures=[Failure(f"No new process: {error}")]))

    def collect(self) -> Iterator[Done]:
        for child in [child for child in self.children if child.has_ended()]:
            origins, done = self.children.pop(child), child.outcome
            if isinstance(done, Failure):
                done = Done(again=origins, failures=[done], unsafe={o: [done] for o in origins})
            self._note(done)
            yield done

    def fail(self, failure: Failure) -> None:
        self.failure, self.failing_since = failure, min(self.failing_since, time.monotonic())

    def give_up(self, patience: float = PATIENCE) -> None:
        while self.children:
            self.children.popitem()[0].stop(patience)
        self.pending.clear()

    def _note(self, done: Done) -> None:
        now, self.failure = time.monotonic(), next(iter(done.failures), None)
        for failure in done.failures:
            log.warning(failure.message)
        self.failing_since = min(self.failing_since, now) if self.failure else math.inf
        may_pass = self.failure and self.failure.may_pass
        longest = self._timers.longest_retry if may_pass else _LONGEST_PAUSE
        self._pause = min(max(self._timers.retry, 2 * self._pause), longest) if done.again else 0
        self.retry_at = -math.inf if self.pending else now + self._pause
        self.pending |= done.again
