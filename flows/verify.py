"""Checks the archive against its manifests."""

from typing import Any

from ckptflow.commands import verify as command
from ckptflow.errors import UsageError
from ckptflow.flows.job import conclude, job, open_workspace, plain_findings
from ckptflow.flows.parameters import Line, Location, as_list
from ckptflow.runs.advising import adviser_of
from ckptflow.runs.state import Run
from ckptflow.tasks.artifacts import advice_section, findings_section, verified_section
from ckptflow.tasks.sdk import flow
from ckptflow.tasks.stages import Tasks
from ckptflow.tasks.turns import in_turn
from ckptflow.text import parse_share


@flow(persist_result=False)
@in_turn
def verify(
    runs: list[Line] | Line | None = None,
    deep: bool = False,
    archive: Location | None = None,
    catalog: Location | None = None,
    config: Location | None = None,
    sample: Line | None = None,
) -> dict[str, Any]:
    """Check the archive against its manifests. Damage is a finding; it does not fail the run.

    Args:
        runs: The names of the runs to verify; else all.
        deep: Read every byte, not only sizes and stored checksums.
        archive: An absolute path or a bucket's URI; else the config's.
        catalog: An absolute path or a bucket's URI; else the config's, else ARCHIVE/catalog.
        config: The absolute path of a ckptflow.toml.
        sample: Also read a rotating share such as 1%; else the config's verify_sample.
    """
    with job():
        workspace = open_workspace(config, archive, catalog)
        share = None if deep else workspace.settings.verify_sample
        try:
            share = parse_share(sample) if sample else share
        except ValueError as error:
            raise UsageError(f"`sample`: {error}.") from None
        result = command.verify(
            workspace, as_list(runs), deep=deep, sample=share, steps=Tasks(workspace)
        )
    advice = advice_section(
        adviser_of(Run.of(workspace, each.run), each.findings, each.last_pass.totals)
        for each in result.runs
        if each.last_pass
    )
    conclude(
        [findings_section(result.findings), advice, verified_section(result.runs)], result.errors
    )
    summaries = [run.summary() for run in result.runs]
    return {"runs": summaries, "findings": plain_findings(result.findings)}
