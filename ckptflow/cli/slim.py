"""`ckptflow slim`."""

from typing import Annotated

from cyclopts import Parameter

from ckptflow.cli.options import COMMON, Apply, Common, Runs, Whole


def slim(
    run: Runs,
    /,
    *,
    keep_full: Annotated[
        Whole, Parameter(help="The newest N resumable saves keep their optimizer state.")
    ] = None,
    apply: Apply = False,
    common: Common = COMMON,
) -> int:
    """Drop the optimizer state of older archived saves. Their weights stay.

    A slimmed save can be restored, but not resumed from. Saves that are on disk are left whole.

    Example: ckptflow slim exp1 --keep-full 3 --apply
    """
    from ckptflow.cli.output.plans import print_plans
    from ckptflow.commands.retention import retain_archived
    from ckptflow.errors import UsageError
    from ckptflow.lifecycle.retain import Policies
    from ckptflow.settings import Settings, Slim

    def choose(settings: Settings) -> Policies:
        if rule := Slim(keep_full=keep_full) if keep_full else settings.slim:
            return Policies(slim=rule)
        raise UsageError("Say with --keep-full N how many of the newest saves stay resumable.")

    if keep_full is not None and keep_full < 1:
        raise UsageError(f"--keep-full must be at least 1, not {keep_full}.")
    workspace = common.workspace()
    result = retain_archived(workspace, run, choose, apply=apply)
    return print_plans(result, apply, common.json, workspace.settings.commands)
