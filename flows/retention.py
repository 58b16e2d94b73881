"""Prunes the disk and expires the archive, outside a pass."""

from typing import Any

from ckptflow.flows.job import open_job
from ckptflow.flows.parameters import Location, Locations
from ckptflow.history.retention import Decision
from ckptflow.settings import Policy
from ckptflow.tasks import stages
from ckptflow.tasks.artifacts import plan_section
from ckptflow.tasks.sdk import flow


@flow(persist_result=False)
def retention(
    sources: Locations | None = None,
    apply: bool = False,
    prune: Policy | None = None,
    expire: Policy | None = None,
    archive: Location | None = None,
    catalog: Location | None = None,
    name: str | None = None,
    config: Location | None = None,
) -> dict[str, Any]:
    """Plan what the policies delete from the disk and from the archive; with apply, delete it.

    Args:
        sources: Run folders, trees of runs, patterns or source keys; else the config's sources.
        apply: Delete. Without it, the plan is only returned and shown.
        prune: What stays on the disk; else the config's policy.
        expire: What stays in the archive; else the config's policy.
        archive: A folder or s3://bucket/prefix; else the config's.
        catalog: A folder or s3://bucket/prefix; else the config's, else ARCHIVE/catalog.
        name: The name that the run was archived under, if it is not the folder's own.
        config: The path of a ckptflow.toml.
    """
    plan = []
    with open_job(config, archive, catalog) as job:
        job.work = stages.parse(
            job.workspace, job.sources(sources), name, "upload" if apply else "look"
        )
        for run in job.work.changed:
            on_disk = stages.decide(run, "prune", prune or run.settings.prune, apply=apply)
            stored = stages.decide(run, "expire", expire or run.settings.expire, apply=apply)
            plan += _rows(run.name, "prune", on_disk) + _rows(run.name, "expire", stored)
        job.report.append(plan_section(plan, applied=apply))
    return {"applied": apply, "plan": plan}


def _rows(run: str, policy: str, decisions: list[Decision]) -> list[dict[str, Any]]:
    return [
        {"run": run, "name": row.name, "version": row.id, "policy": policy}
        | {"action": "keep" if keep else "delete", "reason": reason}
        for row, keep, reason in decisions
    ]
