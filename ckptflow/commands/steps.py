"""How a command's steps are carried out. Here they are plain calls; flows make each a task."""

import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager
from contextvars import copy_context
from dataclasses import replace
from pathlib import PurePath
from typing import Protocol, TypeVar, get_args

from ckptflow.catalog.last_pass import LastPass
from ckptflow.errors import CkptflowError, Errors, collecting
from ckptflow.lifecycle.alerts import post_alerts
from ckptflow.lifecycle.handover import NewSave, begin_handover, hand_over
from ckptflow.lifecycle.hook import prepare_hook, run_hook
from ckptflow.lifecycle.results import PassResult, RunResult, Stage
from ckptflow.lifecycle.told import Receiver, Told
from ckptflow.runs.state import RunState
from ckptflow.runs.workspace import Workspace
from ckptflow.text import some


class HasErrors(Protocol):
    @property
    def errors(self) -> Errors: ...


T = TypeVar("T")
R = TypeVar("R", bound=HasErrors)
_EVENTS_AT_ONCE = 500


class Steps:
    has_events = False  # whether anyone hears of what `emit_archived` is given
    posted_apart: str | None = None  # a kind of finding that the caller posts by itself

    def call(self, stage: str, subject: str, action: Callable[[], T]) -> T:
        """A step that raises if it fails."""
        return action()

    def attempts(self, stage: str, run: str, action: Callable[[], R]) -> list[R]:
        """A step whose errors stay with its run. The result of each time that it was tried."""
        return [action()]

    def parse(self, sources: Sequence[str], action: Callable[[], T]) -> T:
        subject = some([PurePath(*PurePath(source).parts[-2:]) for source in sources], 3)
        return self.call("parse", subject, action)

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

    def outbox(self, workspace: Workspace) -> "Outbox":
        return Outbox(workspace, self)

    def announce(self, workspace: Workspace, cataloged: Mapping[str, LastPass]) -> Errors:
        errors: list[CkptflowError] = []
        with collecting(errors, "alerts"):
            post_alerts(workspace, cataloged, but=self.posted_apart)
        return tuple(errors)

    def emit_archived(self, saves: Sequence[NewSave]) -> bool:
        return False


DIRECT = Steps()


class Outbox:
    """All that a pass tells its receivers: new saves, and alerts."""

    def __init__(self, workspace: Workspace, steps: Steps) -> None:
        self._workspace, self._steps, self._told = workspace, steps, Told(workspace.catalog)
        self.errors: list[CkptflowError] = []
        self._refused: set[str] = set()  # runs whose saves a receiver has not taken
        self._has_begun = False

    def begin(self, state: RunState) -> None:
        self._has_begun = True
        prepare_hook(state)
        if self._steps.has_events:
            begin_handover(state, "event")

    def hand_over(self, result: RunResult) -> None:
        if (known := result.state or result.last_pass) and result.name not in self._refused:
            if self._owes("event", result):
                emit, is_taken = self._steps.emit_archived, False
                with collecting(self.errors, result.name):
                    is_taken = hand_over(result.run, known, "event", emit, _EVENTS_AT_ONCE)
                self._refused |= set() if is_taken else {result.name}
            if self._owes("hook", result) and not run_hook(result.run, known):
                self._refused.add(result.name)

    def announce(self, results: Sequence[RunResult]) -> None:
        runs = PassResult(results).by_name.values()
        owing = [r for r in runs if self._owes("posted", r) or self._owes("announced", r)]
        if cataloged := {each.name: each.last_pass for each in owing if each.last_pass}:
            self.errors += self._steps.announce(self._workspace, cataloged)
        for receiver in get_args(Receiver) if self._has_begun or any(r.state for r in runs) else ():
            heard = (each for each in runs if self._listens(receiver, each))
            self._told.record(receiver, {r.name: r.last_pass for r in heard if r.last_pass})

    def _listens(self, receiver: Receiver, result: RunResult) -> bool:
        wanted = {
            "hook": result.run.settings.on_archived,
            "posted": self._workspace.settings.webhook,
        }
        return bool(wanted.get(receiver, self._steps.has_events))

    def _owes(self, receiver: Receiver, result: RunResult) -> bool:
        """Whether it may."""
        if not (result.last_pass and self._listens(receiver, result)):
            return False
        return not (result.skipped and self._told.knows(receiver, result.name, result.last_pass))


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
