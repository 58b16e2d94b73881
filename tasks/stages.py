"""A command's steps as Prefect tasks: each with its name, its assets, and a retry if it helps."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from ckptflow.commands.steps import R, Steps, T
from ckptflow.errors import CkptflowError, TransientStoreError
from ckptflow.notify.messages import Message, Owed
from ckptflow.notify.outbox import Outbox
from ckptflow.pipeline.results import RunResult
from ckptflow.runs.workspace import Workspace
from ckptflow.stores.base import Store
from ckptflow.tasks.events import send_events
from ckptflow.tasks.sdk import (
    NO_CACHE,
    Asset,
    AssetProperties,
    get_current_settings,
    materialize,
    runtime,
    task,
)
from ckptflow.tasks.sharing import shared_uploads
from ckptflow.tasks.wording import reword
from ckptflow.text import count, printable

RETRY_DELAYS = [2.0, 10.0]  # seconds; the store has already retried each request
_SAVES_AT_ONCE = 500


class _RunFailedError(CkptflowError):
    """Fails a task run for errors that stay with one run."""


def _asset_of(store: Store, name: str) -> Asset:
    uri = store.uri().rstrip("/")
    uri = uri if "://" in uri else f"file://{uri}"
    key = re.sub(r"[^A-Za-z0-9/:._=+-]", "_", uri)[:500]  # Prefect refuses most punctuation
    return Asset(key=key, properties=AssetProperties(name=f"ckptflow {name}"))


class Tasks(Steps):
    def __init__(
        self, workspace: Workspace, share_with: str | None = None, on_temporary_server: bool = False
    ) -> None:
        self._workspace, self._share_with = workspace, share_with
        # Else they stay new for a server that lasts.
        self.has_events = bool(get_current_settings().api.url) and not on_temporary_server
        # Once a task has used up its retries the store is down, and a thousand more need not wait.
        self._given_up = False

    def call(self, stage: str, subject: str, action: Callable[[], T]) -> T:
        """The task has no arguments and no result, so Prefect never walks a long history."""
        results: list[T] = []

        def attempt() -> None:
            try:
                results.append(action())
            except CkptflowError as error:
                reword(error)
                raise

        archive = _asset_of(self._workspace.archive, "archive")
        writes = {"archive": archive, "catalog": _asset_of(self._workspace.catalog, "catalog")}
        options: dict[str, Any] = {
            "name": stage,
            "task_run_name": lambda: printable(f"{stage} {subject}".strip())[:200],
            "cache_policy": NO_CACHE,
            "persist_result": False,
            "retries": len(RETRY_DELAYS),
            "retry_delay_seconds": RETRY_DELAYS,
            "retry_condition_fn": self._should_retry,
            "asset_deps": [archive] if stage == "catalog" else [],
        }
        if stage in writes:
            materialize(writes[stage], by="ckptflow", **options)(attempt)()
        else:
            task(**options)(attempt)()
        return results[-1]

    def _should_retry(self, _task: object, _task_run: object, state: Any) -> bool:
        if not isinstance(state.result(raise_on_failure=False), TransientStoreError):
            return False
        self._given_up |= runtime.task_run.run_count > len(RETRY_DELAYS)
        return not self._given_up

    def attempts(self, stage: str, run: str, action: Callable[[], R]) -> list[R]:
        """A result's errors fail the task, not the other runs."""
        results: list[R] = []

        def attempt() -> None:
            results.append(action())
            if errors := results[-1].errors:
                for error in errors:
                    reword(error)
                may_pass = all(isinstance(error, TransientStoreError) for error in errors)
                message = printable(" ".join(map(str, errors)))
                raise TransientStoreError(message) if may_pass else _RunFailedError(message)

        with suppress(TransientStoreError, _RunFailedError):
            self.call(stage, run, attempt)
        return results

    @contextmanager
    def sharing(self, runs: Sequence[RunResult]) -> Iterator[Sequence[RunResult]]:
        with shared_uploads(runs, self._share_with) as in_order:
            yield in_order

    def outbox(self, workspace: Workspace) -> Outbox:
        if not self.has_events:
            return Outbox(workspace)
        return Outbox(workspace, {"announced": self._emit_findings, "event": self._emit_saves})

    def _emit_findings(self, owed: Owed) -> Iterator[Sequence[Message]]:
        """All or none, since their ids change with their run's note."""
        if runs := list(owed.notes):
            subject = runs[0] if len(runs) == 1 else count(len(runs), "run")
            self.call("announce", subject, partial(send_events, self._workspace, owed.messages))
            yield owed.messages

    def _emit_saves(self, owed: Owed) -> Iterator[Sequence[Message]]:
        for start in range(0, len(owed.messages), _SAVES_AT_ONCE):
            send_events(self._workspace, batch := owed.messages[start : start + _SAVES_AT_ONCE])
            yield batch
