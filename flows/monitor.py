"""Watches an archive alone."""

from typing import Any

from ckptflow.commands import monitor as command
from ckptflow.expectations.stage import validate
from ckptflow.flows.job import job, open_workspace, pass_concluded
from ckptflow.flows.parameters import Location
from ckptflow.tasks.sdk import flow
from ckptflow.tasks.stages import Tasks
from ckptflow.tasks.turns import in_turn


@flow(persist_result=False)
@in_turn
def monitor(
    archive: Location | None = None,
    catalog: Location | None = None,
    config: Location | None = None,
) -> dict[str, Any]:
    """Validate and catalog what other machines have archived, and notice runs that have stalled.

    Args:
        archive: An absolute path or a bucket's URI; else the config's.
        catalog: An absolute path or a bucket's URI; else the config's, else ARCHIVE/catalog.
        config: The absolute path of a ckptflow.toml.
    """
    with job():
        workspace = open_workspace(config, archive, catalog)
        result = command.monitor(workspace, validate=validate, steps=Tasks(workspace))
    return pass_concluded(result)
