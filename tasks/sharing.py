"""Lets the other workers of a pool take over some of a pass's uploads.

They only speed it up. The pass still visits every run, under the run's lock, and uploads whatever
is left; so a worker that is busy, late or killed costs time and nothing else.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from uuid import UUID

import httpx

from ckptflow.log import log
from ckptflow.pipeline.backlog import backlog_size
from ckptflow.pipeline.results import RunResult
from ckptflow.tasks.refusals import refusal
from ckptflow.tasks.sdk import Cancelled, PrefectException, get_client
from ckptflow.text import is_printable

_MOST_SHARES = 16


@contextmanager
def shared_uploads(
    runs: Sequence[RunResult], deployment: str | None
) -> Iterator[Sequence[RunResult]]:
    offers: list[UUID] = []
    if deployment and len(runs) > 1:
        try:
            runs = _offer(sorted(runs, key=backlog_size, reverse=True), deployment, offers)
        except (httpx.HTTPError, PrefectException) as error:
            log.warning(f"The uploads are not shared through {deployment}: {refusal(error)}")
    try:
        yield runs
    finally:
        _withdraw(offers)


def _offer(runs: Sequence[RunResult], name: str, offers: list[UUID]) -> list[RunResult]:
    """Returns the order for this pass: its own share, then the others' from their far ends."""
    with get_client(sync_client=True) as client:
        deployment = client.read_deployment_by_name(name)
        workers = client.read_workers_for_work_pool(deployment.work_pool_name or "")
        online = sum(worker.status.value == "ONLINE" for worker in workers)
        shares = max(1, min(online, len(runs), _MOST_SHARES))
        for number in range(1, shares):
            paths = [each.run.scan.origin for each in runs[number::shares]]
            parameters = {
                # A path that the form would not carry exactly stays with this pass.
                "sources": [path for path in paths if is_printable(path) and path == path.strip()],
                "host": runs[0].run.workspace.host,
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
