"""`ckptflow prune`."""

from dataclasses import replace
from typing import Annotated

from cyclopts import Parameter

from ckptflow.cli.options import (
    COMMON,
    RULES,
    TRANSFER,
    Apply,
    Common,
    Name,
    NodeOption,
    Rules,
    Size,
    Sources,
    Transfer,
    node_of,
)


def prune(
    *sources: Sources,
    apply: Apply = False,
    name: Name = None,
    node: NodeOption = None,
    max_size: Annotated[
        Size, Parameter(help="Delete the oldest, across runs, until all take at most this.")
    ] = None,
    min_free: Annotated[
        Size, Parameter(help="Delete the oldest, across runs, until the disk has this free.")
    ] = None,
    finished: Annotated[
        bool, Parameter(help="Delete every save of the runs that are finished and archived.")
    ] = False,
    allow_same_disk: Annotated[
        bool, Parameter(help="Delete though the archive is on the same disk or in memory.")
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
    from ckptflow.lifecycle.prune import Pruning
    from ckptflow.lifecycle.retain import Policies
    from ckptflow.settings import Settings

    def choose(settings: Settings) -> Policies:
        policy = Pruning.of(rules.policy(settings.prune, max_size=max_size, min_free=min_free))
        return Policies(replace(policy, finished=finished), is_metric_typed=bool(rules.metric))

    workspace = common.workspace(transfer, allow_same_disk=allow_same_disk or None)
    if this := node_of(node):
        from ckptflow.commands import nodes

        result = nodes.prune(workspace, nodes.one_folder(sources), name, this, choose, apply)
    else:
        result = retain_sources(workspace, sources, name, choose, apply=apply)
    return print_plans(result, apply, common.json, workspace.settings.commands)
