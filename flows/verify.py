"""Checks the archive against its manifests."""

from typing import Any

from ckptflow.commands import verify as command
from ckptflow.flows.job import conclude, job, open_workspace, plain_findings
from ckptflow.flows.parameters import Location, as_list
from ckptflow.tasks.artifacts import findings_section, verified_section
from ckptflow.tasks.sdk import flow
from ckptflow.tasks.stages import Tasks


@flow(persist_result=False)
def verify(
    runs: list[str] | str | None = None,
    deep: bool = False,
    archive: Location | None = None,
    catalog: Location | None = None,
    config: Location | None = None,
) -> dict[str, Any]:
    """Check the archive against its manifests. Damage is a finding; it does not fail the run.

    Args:
        runs: The names of the runs to verify; else all.
        deep: Read every byte, not only sizes and stored checksums.
        archive: A folder or s3://bucket/prefix; else the config's.
        catalog: A folder or s3://bucket/prefix; else the config's, else ARCHIVE/catalog.
        config: The path of a ckptflow.toml.
    """
    with job():
        workspace = open_workspace(config, archive, catalog)
        result = command.verify(workspace, as_list(runs), deep=deep, steps=Tasks(workspace))
    conclude([findings_section(result.findings), verified_section(result.runs)], result.errors)
    summaries = [run.summary() for run in result.runs]
    return {"runs": summaries, "findings": plain_findings(result.findings)}
