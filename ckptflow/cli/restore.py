"""`ckptflow restore`."""

from typing import Annotated

from cyclopts import Parameter

from ckptflow.cli.options import COMMON, TRANSFER, WHICH, Common, Rank, Transfer, Which


def restore(
    run: Annotated[
        str,
        Parameter(help="The run's name or former folder; with --best, also a tree or a pattern."),
    ],
    /,
    *,
    to: Annotated[str, Parameter(help="The run folder to fill.")],
    weights_only: Annotated[bool, Parameter(help="Only weights, config and tokenizer.")] = False,
    everything: Annotated[
        bool, Parameter(name="--all", help="Also the newest version of every other name.")
    ] = False,
    force: Annotated[bool, Parameter(help="Replace a checkpoint of other content.")] = False,
    copy: Annotated[
        bool, Parameter(help="Only fetch the files; change nothing about the run.")
    ] = False,
    rank: Rank = None,
    which: Which = WHICH,
    transfer: Transfer = TRANSFER,
    common: Common = COMMON,
) -> int:
    """Fill a run folder with the latest and the trainer's best; print the path to resume from.

    With --step it is a rollback: that save is the latest until the run saves again. --copy
    fetches it without that.

    Example: ckptflow restore exp1 --to /scratch/runs/exp1
    """
    from ckptflow.cli.output.restored import print_restored
    from ckptflow.commands import restore as command
    from ckptflow.history.selection import Selection

    restored = command.restore(
        common.workspace(transfer),
        run,
        to,
        Selection(**vars(which)),
        weights_only=weights_only,
        everything=everything,
        force=force,
        rank=rank,
        copy=copy,
    )
    return print_restored(restored, common.json)
