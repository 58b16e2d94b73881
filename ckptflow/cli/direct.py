"""A pass without Prefect: the same stages as the flow, in the same order."""

from collections.abc import Sequence

from ckptflow.expectations.stage import validate
from ckptflow.lifecycle.archiving import archive_run
from ckptflow.lifecycle.cataloging import catalog_run
from ckptflow.lifecycle.parse import Pass, parse
from ckptflow.lifecycle.retaining import retain_run
from ckptflow.lifecycle.workspace import Workspace


def run_direct(workspace: Workspace, sources: Sequence[str], name: str | None = None) -> Pass:
    work = parse(workspace, sources, name)
    validate(work)
    for run in work.runs:
        archive_run(run)
        catalog_run(run)
        retain_run(run)
    return work
