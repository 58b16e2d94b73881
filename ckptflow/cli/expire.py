"""`ckptflow expire`."""

from functools import partial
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
    from ckptflow.commands.retention import expire_run

    policy, workspace = partial(rules.policy, grace=grace), common.workspace()
    plans = expire_run(workspace, run, policy, apply=apply, asks=bool(rules.metric))
    return print_plans(plans, common.json, workspace.settings.commands)
