"""The queue of a deployment that has one flow run at a time.

Under ENQUEUE, Prefect lets a run that finds the slot taken ask again every 30 seconds, without end
and in no order. So the run that holds the slot keeps the queue: it cancels the scheduled runs that
come due, and sees to it that one which a person started is next.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import copy_context
from functools import wraps
from typing import Any, ParamSpec

import httpx

from ckptflow.tasks.prefect_internals import release_state_events
from ckptflow.tasks.sdk import (
    AwaitingConcurrencySlot,
    Cancelled,
    Completed,
    FlowRun,
    FlowRunFilter,
    FlowRunSort,
    PrefectException,
    get_client,
    runtime,
)

P = ParamSpec("P")
INTERVAL = 15.0  # seconds between two looks at the queue
_PAGE = 200
# "Late" is a run for which no worker has room.
_WAITING = {"name": {"any_": ["AwaitingConcurrencySlot", "Late"]}}
_API_ERRORS = (httpx.HTTPError, PrefectException)  # the queue is never a reason to fail


def in_turn(work: Callable[P, dict[str, Any]]) -> Callable[P, dict[str, Any]]:
    """For a flow's function."""

    @wraps(work)
    def when_due(*args: P.args, **kwargs: P.kwargs) -> Any:
        if not (own := _holder_of_the_slot()):
            return work(*args, **kwargs)
        if _is_scheduled(own, starts=1) and (waiting := _tidy(own, calls_next=True)):
            release_state_events()
            message = f"It gave way to {waiting.name}, which was started by hand."
            return Completed(name="Skipped", message=message)
        with _keeping_the_queue(own):
            return work(*args, **kwargs)

    return when_due


def _holder_of_the_slot() -> FlowRun | None:
    """This flow run, if its deployment has one at a time."""
    if runtime.deployment.id:
        with suppress(*_API_ERRORS), get_client(sync_client=True) as client:
            own = client.read_flow_run(runtime.flow_run.id)
            if own.deployment_id:
                limit = client.read_deployment(own.deployment_id).global_concurrency_limit
                return own if limit and limit.active and limit.limit == 1 else None
    return None


def _is_scheduled(run: FlowRun, starts: int = 0) -> bool:
    """One that has had more `starts` is being retried by a person."""
    return run.auto_scheduled and run.run_count <= starts


@contextmanager
def _keeping_the_queue(own: FlowRun) -> Iterator[None]:
    ended = threading.Event()

    def keep() -> None:
        while not ended.wait(INTERVAL):
            _tidy(own)

    keeper = threading.Thread(target=copy_context().run, args=(keep,), daemon=True)
    keeper.start()
    try:
        yield
    except Exception:  # not when the process is told to stop
        _tidy(own, calls_next=True)
        raise
    else:
        _tidy(own, calls_next=True)
    finally:
        ended.set()
        keeper.join(INTERVAL)


def _tidy(own: FlowRun, *, calls_next: bool = False) -> FlowRun | None:
    """Returns the first of the runs that people have started, and that these workers would take."""
    wanted = FlowRunFilter.model_validate(
        {"deployment_id": {"any_": [own.deployment_id]}, "state": _WAITING}
    )
    with suppress(*_API_ERRORS), get_client(sync_client=True) as client:
        runs: list[FlowRun] = []
        while len(runs) % _PAGE == 0 and (
            page := client.read_flow_runs(
                flow_run_filter=wanted,
                sort=FlowRunSort.EXPECTED_START_TIME_ASC,
                limit=_PAGE,
                offset=len(runs),
            )
        ):
            runs += page
        for run in filter(_is_scheduled, runs):
            client.set_flow_run_state(run.id, Cancelled(message=f"{own.name} was still running."))
        by_hand = (r for r in runs if not _is_scheduled(r) and r.work_queue_id == own.work_queue_id)
        if (first := next(by_hand, None)) and calls_next:
            # Due since it was started, it is taken at the next poll, and before any other.
            due: Any = AwaitingConcurrencySlot(scheduled_time=first.expected_start_time)
            client.set_flow_run_state(first.id, due)
        return first
    return None
