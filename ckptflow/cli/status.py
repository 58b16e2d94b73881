"""`ckptflow status`."""

from typing import Annotated

from cyclopts import Parameter

from ckptflow.cli.options import COMMON, FILES, Common, Files, LeftOut


def status(
    run: Annotated[
        str | None, Parameter(help="One run in full, or a line for each run of a tree or pattern.")
    ] = None,
    /,
    *,
    everything: Annotated[
        bool, Parameter(name="--all", help="With RUN, on a terminal: not only the newest 20.")
    ] = False,
    left_out: LeftOut = False,
    files: Files = FILES,
    common: Common = COMMON,
) -> int:
    """Show a line per run, those that need attention first, or one run in full.

    Example: ckptflow status exp1/checkpoints
    """
    from ckptflow.cli.output.left_out import print_left_out
    from ckptflow.cli.output.status import print_run, print_runs
    from ckptflow.cli.output.summary import exit_status
    from ckptflow.cli.output.terminal import print_json
    from ckptflow.commands.rows import left_out_json
    from ckptflow.commands.status_of_several import status_of

    found, run, errors = status_of(common.settings(**files.flags()), run)
    pending = {"pending": [each.summary() for each in found.pending]}
    if common.json and run is None:
        print_json({"runs": found.runs} | pending)
    elif common.json:
        parts = {name: getattr(found, name) for name in ("attempts", "checkpoints", "findings")}
        parts["left_out"] = (
            None if found.left_out is None else left_out_json(found.left_out, left_out)
        )
        print_json({"run": next(iter(found.runs), None)} | parts | pending)
    elif not found.runs:
        print("No save is whole yet.")
    elif run is None:
        print_runs(found.runs)
    else:
        print_run(found, everything)
        if found.left_out is not None:
            print_left_out(found.left_out, left_out)
        elif left_out:
            print("What is left out is not known: the run's folder is not on this machine.")
    if found.pending and not common.json:
        from ckptflow.cli.output.parts import print_pending

        print("Saves of several hosts:")
        print_pending(found.pending)
    return exit_status(errors)
