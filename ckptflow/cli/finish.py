"""`ckptflow finish`."""

from typing import Annotated

from cyclopts import Parameter

from ckptflow.cli.options import COMMON, Common, Runs


def finish(
    run: Runs,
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
    from ckptflow.cli.output.summary import exit_status
    from ckptflow.cli.output.terminal import print_json
    from ckptflow.commands import finish as command
    from ckptflow.text import printable

    names, errors = command.finish_runs(common.workspace(), run, gone=gone)
    if common.json:
        done = {"run": run, "finished": not errors, "gone": gone, "runs": names}
        print_json(done | {"errors": list(map(str, errors))})
    for name in [] if common.json else names:
        print(printable(f"{name} is marked as finished."))
    return exit_status(errors)
