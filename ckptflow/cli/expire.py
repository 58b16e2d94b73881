"""`ckptflow expire`."""

from typing import Annotated

from cyclopts import Parameter

from ckptflow.cli.options import COMMON, RULES, Apply, Common, Period, Rules, Runs


def expire(
    run: Runs,
    /,
    *,
    apply: Apply = False,
    grace: Annotated[
        Period, Parameter(help="Mark versions first, and delete those marked this long ago.")
    ] = None,
    rules: Rules = RULES,
    common: Common = COMMON,
) -> int:
    """Delete versions from the archive. Whatever is still on disk stays.

    Example: ckptflow expire exp1 --keep-every 10000 --keep-best 2 --metric eval_loss --apply
    """
    from ckptflow.cli.output.plans import print_plans
    from ckptflow.commands.retention import retain_archived
    from ckptflow.lifecycle.retain import Policies
    from ckptflow.settings import Settings

    def choose(settings: Settings) -> Policies:
        policy = rules.policy(settings.expire, grace=grace)
        return Policies(expire=policy, is_metric_typed=bool(rules.metric))

    workspace = common.workspace()
    result = retain_archived(workspace, run, choose, apply=apply)
    return print_plans(result, apply, common.json, workspace.settings.commands)
