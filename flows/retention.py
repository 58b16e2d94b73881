"""Prunes the disk and expires the archive, outside a pass."""

from dataclasses import replace
from typing import Any

from ckptflow.commands.retention import retain_sources
from ckptflow.errors import UsageError
from ckptflow.flows.job import conclude, job, open_workspace, sources_of
from ckptflow.flows.parameters import Line, Location, Locations
from ckptflow.pipeline.retain import Policies
from ckptflow.settings import Policy, Settings, refuse_misplaced_rules
from ckptflow.tasks.artifacts import plan_section
from ckptflow.tasks.sdk import flow
from ckptflow.tasks.stages import Tasks


def _laid_over(given: Policy | None, configured: Policy | None) -> Policy | None:
    """As with flags. A form cannot leave `min_keep` out, so its default lowers nothing."""
    if given and given.metric:
        given = replace(given, metric=given.metric.strip())
    if not (given and configured):
        return given or configured
    is_default = given.min_keep == Policy().min_keep
    min_keep = max(given.min_keep, configured.min_keep) if is_default else given.min_keep
    return configured.changed(vars(given) | {"min_keep": min_keep})


@flow(persist_result=False)
def retention(
    sources: Locations | None = None,
    apply: bool = False,
    prune: Policy | None = None,
    expire: Policy | None = None,
    archive: Location | None = None,
    catalog: Location | None = None,
    name: Line | None = None,
    config: Location | None = None,
) -> dict[str, Any]:
    """Plan what the policies delete from the disk and from the archive; with apply, delete it.

    Args:
        sources: Source keys, or absolute paths of runs, trees or patterns; else all the sources.
        apply: Delete. Without it, the plan is only returned and shown.
        prune: What stays on the disk. Keys that are left out come from the config's policy.
        expire: What stays in the archive. Keys that are left out come from the config's policy.
        archive: An absolute path or a bucket's URI; else the config's.
        catalog: An absolute path or a bucket's URI; else the config's, else ARCHIVE/catalog.
        name: The name that the run was archived under, if it is not the folder's own.
        config: The absolute path of a ckptflow.toml.
    """

    def choose(own: Settings) -> Policies:
        return Policies(_laid_over(prune, own.prune), _laid_over(expire, own.expire), own.slim)

    with job():
        try:
            refuse_misplaced_rules(prune, expire)
        except ValueError as error:
            raise UsageError(f"{error}.") from None
        workspace = open_workspace(config, archive, catalog)
        folders, tasks = sources_of(workspace, sources), Tasks(workspace)
        result = retain_sources(workspace, folders, name, choose, apply=apply, steps=tasks)
    rows = [
        {"run": plan.run, "name": row.name, "version": row.id, "policy": plan.policy}
        | {"action": plan.action(keep), "reason": reason}
        | {"goes_after": plan.goes_after(row.id)}
        | plan.facts_of(row)
        for plan in result.plans
        for row, keep, reason in plan.decisions
    ]
    pinned = {row.id for plan in result.plans for row, _, _ in plan.decisions if row.pinned}
    conclude([plan_section(rows, pinned, applied=apply)], result.errors)
    return {"applied": apply, "plan": rows}
