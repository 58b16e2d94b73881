"""Runs a stage of the core as a task: its name, its assets, and a retry if that can help."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TypeVar
from weakref import WeakSet

from ckptflow.errors import CkptflowError, TransientStoreError
from ckptflow.lifecycle.run_work import RunWork
from ckptflow.lifecycle.workspace import Workspace
from ckptflow.stores.base import Store
from ckptflow.tasks.sdk import NO_CACHE, Asset, AssetProperties, materialize, runtime, task
from ckptflow.text import printable

T = TypeVar("T")

RETRY_DELAYS = [2.0, 10.0]  # seconds; the store has already retried each request
# After one task has used up its retries the store is down, and a thousand more need not wait.
_given_up: WeakSet[Workspace] = WeakSet()


class _RunFailedError(CkptflowError):
    """Fails a task run for errors that are kept with the run."""


def asset_of(store: Store, name: str) -> Asset:
    uri = store.uri().rstrip("/")
    uri = uri if "://" in uri else f"file://{uri}"
    key = re.sub(r"[^A-Za-z0-9/:._=+-]", "_", uri)[:500]  # Prefect refuses most punctuation
    return Asset(key=key, properties=AssetProperties(name=f"ckptflow {name}"))


def _retries_left(workspace: Workspace) -> bool:
    if runtime.task_run.run_count > len(RETRY_DELAYS):
        _given_up.add(workspace)
    return workspace not in _given_up


def as_task(
    stage: str,
    subject: str,
    workspace: Workspace,
    action: Callable[[], T],
    *,
    writes: Asset | None = None,
    reads: Sequence[Asset] = (),
) -> T:
    """Call `action` as the task run "STAGE SUBJECT".

    It takes no arguments, so Prefect neither walks nor hashes a history of a million rows.
    """

    def should_retry(_task: object, _task_run: object, state: Any) -> bool:
        error = state.result(raise_on_failure=False)
        return isinstance(error, TransientStoreError) and _retries_left(workspace)

    results: list[T] = []  # nor does it walk the result

    def attempt() -> None:
        results.append(action())

    options: dict[str, Any] = {
        "name": stage,
        "task_run_name": lambda: printable(f"{stage} {subject}".strip())[:200],
        "cache_policy": NO_CACHE,
        "persist_result": False,
        "retries": len(RETRY_DELAYS),
        "retry_delay_seconds": RETRY_DELAYS,
        "retry_condition_fn": should_retry,
        "asset_deps": list(reads),
    }
    decorate = materialize(writes, by="ckptflow", **options) if writes else task(**options)
    decorate(attempt)()
    return results[-1]


def as_run_task(
    stage: str,
    run: RunWork,
    action: Callable[[RunWork], T],
    *,
    writes: Asset | None = None,
    reads: Sequence[Asset] = (),
) -> T:
    """For a stage that keeps its errors in `run.errors`. They fail the task, not the other runs."""
    earlier = len(run.errors)
    results: list[T] = []

    def attempt() -> None:
        del run.errors[earlier:]  # those of the attempt before
        results.append(action(run))
        if errors := run.errors[earlier:]:
            may_pass = all(isinstance(error, TransientStoreError) for error in errors)
            message = printable(" ".join(map(str, errors)))
            raise TransientStoreError(message) if may_pass else _RunFailedError(message)

    with suppress(TransientStoreError, _RunFailedError):
        as_task(stage, run.name, run.workspace, attempt, writes=writes, reads=reads)
    return results[-1]
