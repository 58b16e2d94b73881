"""`ckptflow prune`."""

from typing import Annotated

from cyclopts import Parameter

from ckptflow.cli.options import (
    COMMON,
    RULES,
    TRANSFER,
    Apply,
    Common,
    Name,
    Rules,
    Sources,
    Transfer,
)


def prune(
    *sources: Sources,
    apply: Apply = False,
    name: Name = None,
    allow_same_disk: Annotated[
        bool, Parameter(help="Delete though the archive is on the same file system.")
    ] = False,
    rules: Rules = RULES,
    transfer: Transfer = TRANSFER,
    common: Common = COMMON,
) -> int:
    """Delete archived checkpoints from the local disk.

    Example: ckptflow prune /scratch/runs/exp1 --keep-last 3 --apply
    """
    from ckptflow.cli.output.plans import print_plans
    from ckptflow.commands.retention import retain_sources

    workspace = common.workspace(transfer, allow_same_disk=allow_same_disk or None)
    result = retain_sources(workspace, sources, name, prune=rules.policy, apply=apply)
    return print_plans(result, common.json)
