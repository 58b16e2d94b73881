"""Makes a Prefect server hold the planned deployments, their pools and their automations."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from uuid import UUID

from prefect import get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import DeploymentScheduleCreate, WorkPoolCreate
from prefect.client.schemas.filters import DeploymentFilter, DeploymentFilterTags
from prefect.client.schemas.objects import ConcurrencyLimitConfig, ConcurrencyLimitStrategy
from prefect.deployments.runner import DeploymentApplyError, RunnerDeployment
from prefect.exceptions import ObjectAlreadyExists, ObjectNotFound
from prefect.types.entrypoint import EntrypointType

from ckptflow.archive.layout import short_hash
from ckptflow.deployments import automations
from ckptflow.deployments.schedules import Planned
from ckptflow.errors import CkptflowError, UsageError
from ckptflow.flows.restore import restore
from ckptflow.flows.upload import upload
from ckptflow.settings import Settings
from ckptflow.stores.locations import open_store
from ckptflow.tasks.events import archive_tag
from ckptflow.tasks.prefect_internals import send_once
from ckptflow.tasks.refusals import refusal

# A worker imports Prefect before any of ckptflow, so these must be in its environment already.
FLOW_RUN_ENVIRONMENT = {
    "DO_NOT_TRACK": "1",
    "PYTHONUTF8": "1",  # names mean the same in every locale
    "PREFECT_FLOWS_HEARTBEAT_FREQUENCY": str(automations.HEARTBEAT),
}
# tasks/turns.py keeps scheduled runs from piling up in the queue.
_ONE_AT_A_TIME = ConcurrencyLimitConfig(
    limit=1, collision_strategy=ConcurrencyLimitStrategy.ENQUEUE
)


def apply(
    planned: Sequence[Planned],
    settings: Settings,
    config: Path,
    prefix: str = "",
    register: Callable[[RunnerDeployment], object] = lambda deployment: deployment.apply(),
) -> dict[UUID, Planned]:
    """Deployments that this config asked for earlier, and no longer does, are deleted."""
    tag = archive_tag(open_store(settings.archive).uri())
    owner = f"config-{short_hash(config, prefix, size=4)}"
    with get_client(sync_client=True) as client:
        for each in planned:
            _refuse_takeover(client, each, owner)
        for pool in sorted({each.pool for each in planned if each.pool}):
            _ensure_pool(client, pool)
        automations.notice_killed_runs(client, tag)
        if settings.webhook:
            automations.deliver_alerts(client, tag, settings.webhook)
        else:
            automations.stop_delivering(client, tag)
        applied = {}
        for each in planned:
            try:
                deployment_id = register(_deployment(each, config, ["ckptflow", tag, owner]))
            except DeploymentApplyError as error:
                raise CkptflowError(
                    f"Prefect refused {each.full_name}: {refusal(error)}."
                ) from None
            applied[UUID(str(deployment_id))] = each
        owned = DeploymentFilter(tags=DeploymentFilterTags(all_=[owner]))
        for deployment in client.read_deployments(deployment_filter=owned):
            if deployment.id not in applied:
                client.delete_deployment(deployment.id)
    send_once(automations.arming_events(tag, list(applied)))
    return applied


def _refuse_takeover(client: SyncPrefectClient, planned: Planned, owner: str) -> None:
    try:
        present = client.read_deployment_by_name(planned.full_name)
    except ObjectNotFound:
        return
    if not present.paused and owner not in present.tags:
        raise UsageError(
            f"The deployment {planned.full_name} on this server belongs to another config. "
            "Keep the two apart with --prefix, or delete that one."
        )


def _ensure_pool(client: SyncPrefectClient, name: str) -> None:
    """Not through `prefect work-pool create`, which makes the server call GitHub."""
    from prefect.workers.process import ProcessWorker

    template = ProcessWorker.get_default_base_job_template()
    try:
        client.read_work_pool(name)
    except ObjectNotFound:
        with suppress(ObjectAlreadyExists):
            client.create_work_pool(
                WorkPoolCreate(name=name, type="process", base_job_template=template)
            )


def _deployment(planned: Planned, config: Path, tags: list[str]) -> RunnerDeployment:
    summary = (planned.flow.description or "").partition("\n")[0]
    deployment = RunnerDeployment.from_flow(
        planned.flow,
        planned.name,
        schedules=[DeploymentScheduleCreate(schedule=planned.schedule)] if planned.schedule else [],
        paused=False,
        # Restores and shares differ from run to run, and need not wait for each other.
        concurrency_limit=None if planned.flow in (restore, upload) else _ONE_AT_A_TIME,
        parameters={**planned.parameters, "config": str(config)},
        description=f"### {planned.title}\n\n{summary}",
        tags=[planned.title, *tags],  # Prefect has no titles
        version=version("ckptflow"),
        job_variables={"env": FLOW_RUN_ENVIRONMENT} if planned.pool else None,
        entrypoint_type=EntrypointType.MODULE_PATH,
    )
    # Assigned, since only a None that was set takes a deployment off the pool that it was on.
    deployment.work_pool_name = planned.pool
    deployment.work_queue_name = planned.pool and (planned.queue or "default")
    return deployment
