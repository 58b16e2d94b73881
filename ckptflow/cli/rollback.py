"""`ckptflow rollback`."""

from typing import Annotated

from cyclopts import Parameter

from ckptflow.cli.options import COMMON, WHICH, Common, Run, Which


def rollback(
    run: Run,
    /,
    *,
    undo: Annotated[bool, Parameter(help="Resume from the newest save again.")] = False,
    which: Which = WHICH,
    common: Common = COMMON,
) -> int:
    """Make every folder of a run resume from an earlier save, even while its job runs.

    Example: ckptflow rollback exp1 --step 5000
    """
    from ckptflow.cli.output.terminal import print_json
    from ckptflow.commands import rollback as command
    from ckptflow.history.selection import Selection
    from ckptflow.text import printable

    result = command.rollback(common.workspace(), run, Selection(**vars(which)), undo=undo)
    latest = result.latest[0].name if result.latest else None
    if common.json:
        print_json({"run": run, "rolled_back": result.undo is not None, "latest": latest})
    elif result.undo:
        print(printable(f"{run} is rolled back to {latest}. The next start goes on from there."))
        print(printable(f"To undo that: {result.undo}"))
    else:
        print(printable(f"{run} is not rolled back. It resumes from {latest or 'no save'}."))
    return 0
