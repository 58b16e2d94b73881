"""`ckptflow finish`."""

from typing import Annotated

from cyclopts import Parameter

from ckptflow.cli.options import COMMON, Common, Run


def finish(
    run: Run,
    /,
    *,
    gone: Annotated[
        bool, Parameter(help="Its folder was deleted too: nothing is on disk.")
    ] = False,
    common: Common = COMMON,
) -> int:
    """Mark a run as finished, so that it does not count as stalled until it saves again.

    Example: ckptflow finish exp1
    """
    from ckptflow.cli.output.terminal import print_json
    from ckptflow.commands import finish as command
    from ckptflow.text import printable

    mark = command.finish(common.workspace(), run, gone=gone)
    if common.json:
        print_json({"run": run, "finished": True, "gone": mark.gone})
    else:
        print(printable(f"{run} is marked as finished."))
    return 0
