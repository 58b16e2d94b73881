"""Lets the other workers of a pool take over some of a pass's uploads.

They only speed it up. The pass still visits every run, under the run's lock, and uploads whatever
is left; so a worker that is busy, late or killed costs time and nothing else.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from uuid import UUID

import httpx

from ckptflow.lifecycle.parse import Pass
from ckptflow.lifecycle.run_work import RunWork
from ckptflow.lifecycle.workspace import log
from ckptflow.tasks.sdk import Cancelled, PrefectException, get_client

_MOST_SHARES = 16


def backlog_size(run: RunWork) -> int:
    waiting = (v for v in run.history.versions if v.status == "complete" and not v.restorable)
    return sum(version.size or 0 for version in waiting if version.on_disk)


@contextmanager
def shared_uploads(work: Pass, deployment: str | None) -> Iterator[list[list[RunWork]]]:
    """The pass's runs in two batches: first those with nothing to upload, whose alerts can go."""
    sizes = {run: backlog_size(run) for run in work.runs}
    busy = [run for run in work.runs if sizes[run]]
    offers: list[UUID] = []
    if deployment and len(busy) > 1:
        try:
            busy = _offer(sorted(busy, key=lambda run: -sizes[run]), deployment, offers)
        except (httpx.HTTPError, PrefectException) as error:
            log.warning(f"The uploads are not shared through {deployment}: {type(error).__name__}")
    try:
        yield [[run for run in work.runs if not sizes[run]], busy]
    finally:
        _withdraw(offers)


def _offer(runs: Sequence[RunWork], name: str, offers: list[UUID]) -> list[RunWork]:
    """Returns the order for this pass: its own share, then the others' from their far ends."""
    with get_client(sync_client=True) as client:
        deployment = client.read_deployment_by_name(name)
        workers = client.read_workers_for_work_pool(deployment.work_pool_name or "")
        online = sum(worker.status.value == "ONLINE" for worker in workers)
        shares = max(1, min(online, len(runs), _MOST_SHARES))
        for number in range(1, shares):
            paths = [str(run.scan.origin) for run in runs[number::shares]]
            parameters = {
                # A path that JSON cannot carry stays with this pass.
                "sources": [path for path in paths if path.isprintable()],
                "host": runs[0].workspace.host,
            }
            offer = client.create_flow_run_from_deployment(deployment.id, parameters=parameters)
            offers.append(offer.id)
    return [*runs[::shares], *reversed([run for n, run in enumerate(runs) if n % shares])]


def _withdraw(offers: Sequence[UUID]) -> None:
    for offer in offers:
        with suppress(httpx.HTTPError, PrefectException), get_client(sync_client=True) as client:
            state = client.read_flow_run(offer).state
            if state and state.is_scheduled():
                client.set_flow_run_state(offer, Cancelled(message="The pass did these itself."))
