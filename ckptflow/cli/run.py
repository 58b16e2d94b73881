"""`ckptflow run`."""

from typing import Annotated

from cyclopts import Parameter

from ckptflow.cli.options import (
    COMMON,
    FILES,
    STORAGE,
    TRANSFER,
    Common,
    DataDocs,
    FailOn,
    Files,
    Name,
    Sources,
    Storage,
    Transfer,
)


def run(
    *sources: Sources,
    name: Name = None,
    direct: Annotated[bool, Parameter(help="Run the same stages without Prefect.")] = False,
    fail_on: FailOn = None,
    storage: Storage = STORAGE,
    data_docs: DataDocs = None,
    allow_same_disk: Annotated[
        bool,
        Parameter(help="Prune by policy though the archive is on the same disk or in memory."),
    ] = False,
    transfer: Transfer = TRANSFER,
    files: Files = FILES,
    common: Common = COMMON,
) -> int:
    """Parse, validate, archive and catalog checkpoints, then apply the config's policies.

    Example: ckptflow run /scratch/runs --archive s3://team-checkpoints/llm
    """
    from ckptflow.cli.output.summary import conclude

    workspace = common.workspace(
        transfer,
        fail_on=fail_on,
        **vars(storage),
        data_docs=data_docs,
        allow_same_disk=allow_same_disk or None,
        **files.flags(),
    )
    if direct:
        from ckptflow.commands.run import run_pass
        from ckptflow.expectations.stage import validate

        result = run_pass(workspace, sources, name, validate=validate)
    else:
        from ckptflow.cli.with_prefect import run_with_prefect

        result = run_with_prefect(workspace, sources, name)
    return conclude(result, as_json=common.json, fail_on=workspace.settings.fail_on or "never")
