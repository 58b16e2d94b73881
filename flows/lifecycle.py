"""The main job."""

from typing import Any

from ckptflow.flows.job import open_job, plain_findings
from ckptflow.flows.parameters import Location, Locations
from ckptflow.lifecycle.outcome import summary
from ckptflow.tasks import stages
from ckptflow.tasks.alerts import announce
from ckptflow.tasks.artifacts import findings_section, runs_section
from ckptflow.tasks.sdk import flow
from ckptflow.tasks.sharing import shared_uploads


@flow(persist_result=False)
def lifecycle(
    sources: Locations | None = None,
    archive: Location | None = None,
    catalog: Location | None = None,
    name: str | None = None,
    config: Location | None = None,
    share_with: str | None = None,
) -> dict[str, Any]:
    """Parse, validate, archive and catalog checkpoints, then apply the config's policies.

    Args:
        sources: Run folders, trees of runs, patterns or source keys; else the config's sources.
        archive: A folder or s3://bucket/prefix; else the config's.
        catalog: A folder or s3://bucket/prefix; else the config's, else ARCHIVE/catalog.
        name: Names the run (or prefixes a tree's runs) and continues that history.
        config: The path of a ckptflow.toml.
        share_with: A deployment of the upload flow, through which other workers share the uploads.
    """
    with open_job(config, archive, catalog) as job:
        job.work = work = stages.parse(job.workspace, job.sources(sources), name)
        with shared_uploads(work, share_with) as batches:
            stages.validate(work)
            for runs in batches:
                for run in runs:
                    stages.archive(run)
                    stages.catalog(run)
                    stages.retain(run)
                announce(work, runs, temporary=job.on_temporary_server)
        job.report += [findings_section(work.findings), runs_section(work.runs)]
    return {"runs": summary(work)["runs"], "findings": plain_findings(work.findings)}
