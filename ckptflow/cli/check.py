"""`ckptflow check`."""

from typing import Annotated

from cyclopts import Parameter

from ckptflow.cli.options import (
    COMMON,
    FILES,
    Common,
    DataDocs,
    FailOn,
    Files,
    LeftOut,
    Name,
    Sources,
)


def check(
    *sources: Sources,
    name: Name = None,
    deep: Annotated[bool, Parameter(help="Read every byte: CRCs and tensor values.")] = False,
    fail_on: FailOn = None,
    data_docs: DataDocs = None,
    left_out: LeftOut = False,
    files: Files = FILES,
    common: Common = COMMON,
) -> int:
    """Parse and validate only; write nothing.

    Example: ckptflow check /scratch/runs/exp1 --deep
    """
    from ckptflow.cli.output.summary import conclude
    from ckptflow.commands import check as command
    from ckptflow.expectations.stage import validate

    # Only the flag makes `check` write Data Docs, never the config.
    workspace = common.workspace(fail_on=fail_on, data_docs=data_docs or "", **files.flags())
    result = command.check(workspace, sources, name, validate=validate, deep=deep)
    level = workspace.settings.fail_on or "error"
    return conclude(
        result, as_json=common.json, fail_on=level, archives=False, list_left_out=left_out
    )
