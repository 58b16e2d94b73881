"""A share of a pass's uploads, on another worker."""

from typing import Any

from ckptflow.commands import archive as command
from ckptflow.flows.job import conclude, job, open_workspace, sources_of
from ckptflow.flows.parameters import Line, Location, Locations
from ckptflow.tasks.artifacts import runs_section
from ckptflow.tasks.sdk import flow
from ckptflow.tasks.stages import Tasks


@flow(persist_result=False)
def upload(
    sources: Locations | None = None,
    archive: Location | None = None,
    catalog: Location | None = None,
    host: Line | None = None,
    config: Location | None = None,
) -> dict[str, Any]:
    """Check files and upload. The lifecycle flow starts it, and catalogs what it stored.

    Args:
        sources: The absolute paths of the run folders.
        archive: An absolute path or a bucket's URI; else the config's.
        catalog: An absolute path or a bucket's URI; else the config's, else ARCHIVE/catalog.
        host: The host that the archive knows these folders from; else this one.
        config: The absolute path of a ckptflow.toml.
    """
    with job():
        workspace = open_workspace(config, archive, catalog, host=host)
        result = command.upload(workspace, sources_of(workspace, sources), steps=Tasks(workspace))
    conclude([runs_section(result.runs)], result.errors)
    return {"runs": [run.summary() for run in result.runs]}
