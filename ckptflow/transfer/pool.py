"""Runs trees of transfer steps on one pool of threads.

A job is a generator. It yields a list of things that may run side by side, functions or further
jobs, and is sent their results. If one fails, those not yet started are dropped, and the error is
thrown into the job once the others have returned. No thread ever waits for another, so any number
of files and parts keeps exactly the pool's threads busy.
"""

import heapq
import itertools
import queue
import threading
import time
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias, TypeVar, cast

from ckptflow.errors import CkptflowError, ColdObjectError, DamagedObjectError, StoreError
from ckptflow.stores import stopping
from ckptflow.stores.base import Store

T = TypeVar("T")
Job: TypeAlias = Generator[Sequence["Callable[[], Any] | Job[Any]"], list[Any], T]

# A thread that is stuck in a system call is left behind. It stops before its next chunk.
_GRACE_SECONDS = 1.0
_TICK_SECONDS = 0.1


def run_jobs(
    jobs: Iterable[Job[T]],
    threads: int,
    store: Store | None = None,
    tick: Callable[[], None] | None = None,
) -> Generator[tuple[int, T | CkptflowError]]:
    """Yield each job's index and outcome as it ends. Earlier jobs get the threads first.

    When a job fails and `store` turns out to be out of order, the rest fail at once.
    `tick` is called in the caller's thread before each outcome, and often while none comes.
    """
    pool = _Pool(threads, store)
    try:
        for _ in range(pool.start(jobs)):
            index, outcome = pool.next_finished(tick)
            if isinstance(outcome, BaseException) and not isinstance(outcome, CkptflowError):
                raise outcome
            yield index, outcome
    finally:
        pool.stop()


def run_here(job: Job[T]) -> T:
    """Step by step in this thread, for a job within a step of another."""
    advance: Callable[[], Sequence[Any]] = job.__next__
    while True:
        try:
            steps = advance()
        except StopIteration as end:
            return cast(T, end.value)
        try:
            advance = partial(job.send, [s() if callable(s) else run_here(s) for s in steps])
        except BaseException as error:
            advance = partial(job.throw, error)


@dataclass(slots=True, eq=False)
class _Node:
    work: Callable[[], Any] | Job[Any]
    parent: "_Node | None"
    index: int  # among its siblings
    rank: tuple[int, int]  # its top job, then deeper first: begun files go before new ones
    waiting: int = 0
    results: list[Any] | None = None  # of its children; None until it has yielded
    error: BaseException | None = None  # the first among its children


class _Pool:
    def __init__(self, threads: int, store: Store | None) -> None:
        self.finished: queue.SimpleQueue[tuple[int, Any]] = queue.SimpleQueue()
        self._store = store
        self._limit = threads
        self._threads: list[threading.Thread] = []
        self._ready: list[tuple[tuple[int, int], int, int, _Node]] = []
        self._serial = itertools.count()
        self._changed = threading.Condition()
        self._stop = threading.Event()
        self._closed = False
        self._fatal: BaseException | None = None

    def start(self, jobs: Iterable[Job[Any]]) -> int:
        nodes = [_Node(job, None, index, (index, 0)) for index, job in enumerate(jobs)]
        self._schedule(nodes)
        return len(nodes)

    def next_finished(self, tick: Callable[[], None] | None) -> tuple[int, Any]:
        while tick:
            tick()
            with suppress(queue.Empty):
                return self.finished.get(timeout=_TICK_SECONDS)
        return self.finished.get()

    def stop(self) -> None:
        self._fail_all(stopping.StoppedError("The transfer was stopped."))
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        deadline = time.monotonic() + _GRACE_SECONDS
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join(max(0, deadline - time.monotonic()))

    def _fail_all(self, error: BaseException) -> None:
        self._fatal = self._fatal or error
        self._stop.set()

    def _schedule(self, nodes: list[_Node]) -> None:
        with self._changed:
            for node in nodes:
                heapq.heappush(self._ready, (node.rank, node.index, next(self._serial), node))
            self._changed.notify(len(nodes))
            for _ in range(min(len(nodes), self._limit - len(self._threads))):
                if not self._closed:
                    thread = threading.Thread(target=self._work, name="transfer", daemon=True)
                    thread.start()
                    self._threads.append(thread)

    def _work(self) -> None:
        stopping.stop_on(self._stop)
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._ready or self._closed)
                if not self._ready:
                    return
                node: _Node | None = heapq.heappop(self._ready)[-1]
            while node is not None:
                node = self._advance(node)

    def _advance(self, node: _Node) -> _Node | None:
        """Run a node until it yields or ends. Returns the node to run next in this thread."""
        error = node.error or self._inherited_error(node)
        try:
            if callable(node.work):
                return self._finish(node, error or node.work())
            if error:
                node.error = None
                steps = node.work.throw(error)
            else:
                steps = next(node.work) if node.results is None else node.work.send(node.results)
        except StopIteration as end:
            return self._finish(node, end.value)
        except BaseException as failure:
            # One error may be raised in thousands of steps, and would collect all their frames.
            repeated = failure is error and isinstance(failure, CkptflowError)
            return self._finish(node, failure.with_traceback(None) if repeated else failure)
        node.results, node.waiting = [None] * len(steps), len(steps)
        rank = (node.rank[0], node.rank[1] - 1)
        children = [_Node(step, node, index, rank) for index, step in enumerate(steps)]
        if len(children) > 1:
            self._schedule(children)
            return None
        return children[0] if children else node

    def _inherited_error(self, node: _Node) -> BaseException | None:
        parent = node.parent
        while parent is not None and parent.error is None:
            parent = parent.parent
        return self._fatal if parent is None else parent.error

    def _finish(self, node: _Node, outcome: Any) -> _Node | None:
        if isinstance(outcome, stopping.StoppedError):
            outcome = self._fatal or outcome
        parent = node.parent
        if parent is None:
            self._fail_all_if_store_is_down(outcome)
            self.finished.put((node.index, outcome))
            return None
        with self._changed:
            if isinstance(outcome, BaseException):
                parent.error = parent.error or outcome
            elif parent.results:
                parent.results[node.index] = outcome
            parent.waiting -= 1
            return None if parent.waiting else parent

    def _fail_all_if_store_is_down(self, outcome: Any) -> None:
        if self._store is None or self._fatal or not isinstance(outcome, StoreError):
            return
        if not isinstance(outcome, DamagedObjectError | ColdObjectError):
            try:
                self._store.reach()
            except BaseException as error:
                self._fail_all(error)
