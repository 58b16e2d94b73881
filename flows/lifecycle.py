"""The main job."""

from collections.abc import Sequence
from typing import Any

from ckptflow.commands.run import run_pass
from ckptflow.errors import CkptflowError
from ckptflow.expectations.stage import validate
from ckptflow.flows.job import in_this_flow_run, job, open_workspace, pass_concluded, sources_of
from ckptflow.flows.parameters import Line, Location, Locations
from ckptflow.pipeline.results import PassResult
from ckptflow.runs.workspace import Workspace
from ckptflow.tasks.sdk import flow
from ckptflow.tasks.stages import Tasks
from ckptflow.tasks.turns import in_turn
from ckptflow.tasks.wording import keeping_flags
from ckptflow.text import printable


@flow(persist_result=False)
@in_turn
def lifecycle(
    sources: Locations | None = None,
    archive: Location | None = None,
    catalog: Location | None = None,
    name: Line | None = None,
    config: Location | None = None,
    share_with: Line | None = None,
) -> dict[str, Any]:
    """Parse, validate, archive and catalog checkpoints, then apply the config's policies.

    Args:
        sources: Source keys, or absolute paths of runs, trees or patterns; else all the sources.
        archive: An absolute path or a bucket's URI; else the config's.
        catalog: An absolute path or a bucket's URI; else the config's, else ARCHIVE/catalog.
        name: Names the run (or prefixes a tree's runs) and continues that history.
        config: The absolute path of a ckptflow.toml.
        share_with: A deployment of the upload flow, through which other workers share the uploads.
    """
    with job():
        workspace = open_workspace(config, archive, catalog)
        tasks = Tasks(workspace, share_with)
        result = run_pass(
            workspace, sources_of(workspace, sources), name, validate=validate, steps=tasks
        )
    return pass_concluded(result)


def run_as_flow(
    workspace: Workspace,
    sources: Sequence[str],
    name: str | None = None,
    *,
    on_temporary_server: bool = False,
) -> PassResult:
    """The same pass for the command line, whose flags and progress bars no parameter can carry."""
    results = []
    exact = {printable(source): source for source in sources}  # Prefect stores only UTF-8

    @flow(name=lifecycle.name, description=lifecycle.description, persist_result=False)
    def from_the_command_line(sources: list[str], name: str | None) -> dict[str, Any]:
        with job():
            here = in_this_flow_run(workspace)
            tasks = Tasks(here, on_temporary_server=on_temporary_server)
            paths = [exact[source] for source in sources]
            results.append(run_pass(here, paths, name, validate=validate, steps=tasks))
        return pass_concluded(results[0])

    try:
        with keeping_flags():
            from_the_command_line(list(map(printable, sources)), name)
    except CkptflowError:
        if not (results and results[0].errors):
            raise
    return results[0]
