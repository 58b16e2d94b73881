"""Checks the archive against its manifests."""

from typing import Any

from ckptflow.flows.job import open_job, plain_findings
from ckptflow.flows.parameters import Location, as_list
from ckptflow.lifecycle.parse import Pass
from ckptflow.lifecycle.verifying import open_for_verifying
from ckptflow.tasks import stages
from ckptflow.tasks.alerts import announce
from ckptflow.tasks.artifacts import findings_section, verified_section
from ckptflow.tasks.sdk import flow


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
    with open_job(config, archive, catalog) as job:
        job.work = work = Pass(job.workspace, open_for_verifying(job.workspace, as_list(runs)))
        results = {run: stages.verify(run, deep=deep) for run in work.runs}
        announce(work, work.runs)
        findings = [(run.name, each) for run, result in results.items() for each in result.findings]
        job.report += [findings_section(findings), verified_section(results)]
    return {
        "runs": [
            {
                "run": run.name,
                "versions": each.versions,
                "objects": each.objects,
                "bytes": each.size,
            }
            for run, each in results.items()
        ],
        "findings": plain_findings(findings),
    }
