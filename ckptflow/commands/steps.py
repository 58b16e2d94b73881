"""How a command's steps are carried out. Here they are plain calls; flows make each a task."""

import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager
from contextvars import copy_context
from dataclasses import replace
from pathlib import PurePath
from typing import Protocol, TypeVar

from ckptflow.errors import Errors
from ckptflow.notify.outbox import Outbox
from ckptflow.pipeline.parse import load_runs
from ckptflow.pipeline.results import PassResult, RunResult, Stage
from ckptflow.runs.workspace import Workspace
from ckptflow.text import some


class HasErrors(Protocol):
    @property
    def errors(self) -> Errors: ...


T = TypeVar("T")
R = TypeVar("R", bound=HasErrors)
SMALL_RUN = 16 << 20  # bytes to upload


class Steps:
    has_events = False  # whether a Prefect server hears of findings and new saves
    lanes = 2  # how many small runs go at once

    def call(self, stage: str, subject: str, action: Callable[[], T]) -> T:
        """A step that raises if it fails."""
        return action()

    def attempts(self, stage: str, run: str, action: Callable[[], R]) -> list[R]:
        """A step whose errors stay with its run. The result of each time that it was tried."""
        return [action()]

    def parse(self, sources: Sequence[str], action: Callable[[], T]) -> T:
        subject = some([PurePath(*PurePath(source).parts[-2:]) for source in sources], 3)
        return self.call("parse", subject, action)

    def load(self, found: PassResult) -> PassResult:
        return load_runs(found)

    def stage(self, name: str, stage: Stage, result: RunResult) -> RunResult:
        """Each try starts from the same state, and what the earlier ones did still counts."""
        last = result

        def attempt() -> RunResult:
            nonlocal last
            last = replace(last, state=result.state, errors=result.errors).through(stage)
            return replace(last, errors=last.errors[len(result.errors) :])

        self.attempts(name, result.name, attempt)
        return last

    @contextmanager
    def sharing(self, runs: Sequence[RunResult]) -> Iterator[Sequence[RunResult]]:
        """The order in which a pass uploads these runs, of which others may take some."""
        yield runs

    def outbox(self, workspace: Workspace) -> Outbox:
        return Outbox(workspace)


DIRECT = Steps()


def in_background(action: Callable[[], T]) -> Future[T]:
    """Unlike an executor's, its thread does not hold up a process that was interrupted."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(action())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=copy_context().run, args=(run,), daemon=True).start()
    return future


def in_lanes(action: Callable[[T], None], items: Sequence[T], lanes: int) -> None:
    """Begins the items in order, `lanes` at a time. None is begun once one has raised."""
    left, taking = deque(items), threading.Lock()

    def work() -> None:
        try:
            while True:
                with taking:
                    if not left:
                        return
                    item = left.popleft()
                action(item)
        finally:
            with taking:
                left.clear()

    others = [in_background(work) for _ in range(min(lanes, len(items)) - 1)]
    try:
        work()
    except Exception:
        wait(others)
        raise
    wait(others)
    for other in others:
        other.result()
