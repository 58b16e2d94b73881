"""A share of a pass's uploads, on another worker."""

from typing import Any

from ckptflow.flows.job import open_job
from ckptflow.flows.parameters import Location, Locations
from ckptflow.lifecycle.outcome import summary
from ckptflow.tasks import stages
from ckptflow.tasks.artifacts import runs_section
from ckptflow.tasks.sdk import flow


@flow(persist_result=False)
def upload(
    sources: Locations | None = None,
    archive: Location | None = None,
    catalog: Location | None = None,
    host: str | None = None,
    config: Location | None = None,
) -> dict[str, Any]:
    """Check files and upload. The lifecycle flow starts it, and catalogs what it stored.

    Args:
        sources: The run folders.
        archive: A folder or s3://bucket/prefix; else the config's.
        catalog: A folder or s3://bucket/prefix; else the config's, else ARCHIVE/catalog.
        host: The host that the archive knows these folders from; else this one.
        config: The path of a ckptflow.toml.
    """
    with open_job(config, archive, catalog, host=host) as job:
        job.work = work = stages.parse(job.workspace, job.sources(sources), purpose="upload")
        for run in work.runs:
            stages.archive(run)
        job.report.append(runs_section(work.runs))
    return {"runs": summary(work)["runs"]}
