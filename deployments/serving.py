"""Runs a config's deployments on this machine, each flow run in a process of its own."""

import asyncio
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from uuid import UUID

from prefect import get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import GlobalConcurrencyLimitUpdate
from prefect.client.schemas.filters import FlowRunFilter
from prefect.client.schemas.schedules import IntervalSchedule
from prefect.runner import Runner
from prefect.settings import get_current_settings
from prefect.states import Crashed

from ckptflow.deployments.applying import FLOW_RUN_ENVIRONMENT, apply
from ckptflow.deployments.schedules import Planned
from ckptflow.flows.lifecycle import lifecycle
from ckptflow.settings import Settings
from ckptflow.tasks.prefect_internals import quiet_waiting_runs


def serve(
    planned: Sequence[Planned],
    settings: Settings,
    config: Path,
    prefix: str,
    on_ready: Callable[[], None],
) -> None:
    """Until SIGTERM, which cancels the flow runs in progress and pauses the schedules."""
    for name, value in FLOW_RUN_ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    intervals = [source.every / 2 for source in settings.sources.values() if source.every]
    poll = min([get_current_settings().runner.poll_frequency, *intervals])
    # A run that is fetched early takes the deployment's one slot while it waits for its time.
    runner = Runner("ckptflow", query_seconds=poll, prefetch_seconds=0, limit=None)
    applied = apply(planned, settings, config, prefix, runner.add_deployment)
    with get_client(sync_client=True) as client:
        for deployment_id, each in applied.items():
            _forget_interrupted(client, deployment_id)
            if each.flow is lifecycle and isinstance(each.schedule, IntervalSchedule):
                client.create_flow_run_from_deployment(deployment_id)  # the first pass, at once
    quiet_waiting_runs()
    on_ready()
    asyncio.run(runner.start())


def _forget_interrupted(client: SyncPrefectClient, deployment_id: UUID) -> None:
    """A killed server loses its leases but not the slots they held, which would block every run."""
    unfinished = FlowRunFilter.model_validate(
        {
            "deployment_id": {"any_": [deployment_id]},
            "state": {"type": {"any_": ["PENDING", "RUNNING", "CANCELLING"]}},
        }
    )
    for run in client.read_flow_runs(flow_run_filter=unfinished):
        reason = "The process that served this deployment was killed during this run."
        client.set_flow_run_state(run.id, Crashed(message=reason), force=True)
    limit = client.read_deployment(deployment_id).global_concurrency_limit
    if limit and limit.active_slots:
        freed = GlobalConcurrencyLimitUpdate(active_slots=0)
        client.update_global_concurrency_limit(limit.name, freed)
