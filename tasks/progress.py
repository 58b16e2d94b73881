"""Shows long transfers as progress artifacts."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import copy_context
from typing import Any

import httpx

from ckptflow.runs.workspace import Meter
from ckptflow.tasks.markup import as_markdown
from ckptflow.tasks.sdk import PrefectException, create_progress_artifact, update_progress_artifact
from ckptflow.text import human_size
from ckptflow.transfer.objects import Progress

INTERVAL = 3.0  # seconds; a shorter transfer leaves no artifact


def with_artifacts(meter: Meter) -> Meter:
    """A meter that reports to `meter` and to Prefect."""

    @contextmanager
    def both(label: str, total: int) -> Iterator[Progress]:
        done, counting, ended = 0, threading.Lock(), threading.Event()

        def percent() -> float:
            return min(100.0, 100 * done / max(total, 1))

        # In a thread of its own, so that a slow API never holds up a transfer.
        title = f"{as_markdown(label)} ({human_size(total)})"
        reporter = threading.Thread(
            target=copy_context().run, args=(_report, title, percent, ended), daemon=True
        )
        with meter(label, total) as other:

            def advance(size: int) -> None:
                nonlocal done
                with counting:
                    done += size
                other(size)

            reporter.start()
            try:
                yield advance
            finally:
                ended.set()
                reporter.join(INTERVAL)

    return both


def _report(title: str, percent: Callable[[], float], ended: threading.Event) -> None:
    artifact: Any = None
    is_last = ended.wait(INTERVAL)
    while artifact or not is_last:
        with suppress(httpx.HTTPError, PrefectException):
            if artifact:
                update_progress_artifact(artifact, percent())
            else:
                artifact = create_progress_artifact(percent(), description=title)
        if is_last:
            return
        is_last = ended.wait(INTERVAL)
