"""`ckptflow forget`."""

from ckptflow.cli.options import COMMON, Apply, Common, Run


def forget(run: Run, /, *, apply: Apply = False, common: Common = COMMON) -> int:
    """Delete a run from the archive and the catalog, for good. Its folder stays as it is.

    Example: ckptflow forget exp1 --apply
    """
    from ckptflow.cli.output.forgetting import print_forgetting
    from ckptflow.commands import forget as command

    workspace = common.workspace()
    print_forgetting(command.forget(workspace, run, apply=apply), workspace, common.json)
    return 0
