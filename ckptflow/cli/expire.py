"""`ckptflow expire`."""

from ckptflow.cli.options import COMMON, RULES, Apply, Common, Rules, Run


def expire(
    run: Run, /, *, apply: Apply = False, rules: Rules = RULES, common: Common = COMMON
) -> int:
    """Delete versions from the archive. Whatever is still on disk stays.

    Example: ckptflow expire exp1 --keep-every 10000 --keep-best 2 --metric eval_loss --apply
    """
    from ckptflow.cli.output.plans import print_plans
    from ckptflow.commands.retention import expire_run

    return print_plans(expire_run(common.workspace(), run, rules.policy, apply=apply), common.json)
