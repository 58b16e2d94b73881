"""`ckptflow status`."""

from typing import Annotated, Literal

from cyclopts import Parameter

from ckptflow.cli.options import COMMON, FILES, Common, FailOn, Files, LeftOut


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
    fail_on: Annotated[
        FailOn, Parameter(help="Exit 1 if a finding this severe is open. Not safe is a warning.")
    ] = None,
    format: Annotated[
        Literal["table", "json", "prometheus"] | None, Parameter(help="Else table.")
    ] = None,
    files: Files = FILES,
    common: Common = COMMON,
) -> int:
    """Show a line per run, those that need attention first, or one run in full.

    Example: ckptflow status exp1/checkpoints
    """
    from ckptflow.cli.output.status import print_run, print_runs
    from ckptflow.cli.output.summary import exit_status, print_left_out
    from ckptflow.cli.output.terminal import print_json
    from ckptflow.commands.rows import left_out_json
    from ckptflow.commands.status import status_of
    from ckptflow.errors import UsageError
    from ckptflow.report.standing import LEVELS, level_of

    if common.json and format not in (None, "json"):
        raise UsageError(f"--json and --format {format} contradict each other. Give one.")
    format = "json" if common.json else format or "table"
    found, run, errors = status_of(common.settings(**files.flags()), run)
    pending = {"pending": [each.summary() for each in found.pending]}
    if format == "prometheus":
        from ckptflow.cli.output.prometheus import print_metrics

        print_metrics(found.runs)
    elif format == "json" and run is None:
        print_json({"runs": found.runs} | pending)
    elif format == "json":
        parts = {name: getattr(found, name) for name in ("attempts", "checkpoints", "findings")}
        parts["left_out"] = (
            None if found.left_out is None else left_out_json(found.left_out, left_out)
        )
        parts["advice"] = [
            {"kind": kind, "remedy": each.remedy, "commands": [a._asdict() for a in each.actions]}
            for kind, each in found.advice.items()
        ]
        print_json({"run": next(iter(found.runs), None)} | parts | pending)
    elif not found.runs:
        print("No save is whole yet.")
    elif run is None:
        print_runs(found.runs, found.commands)
    else:
        print_run(found, everything)
        if found.left_out is not None:
            print_left_out(found.left_out, left_out)
        elif left_out:
            print("What is left out is not known: the run's folder is not on this machine.")
    if found.pending and format == "table":
        from ckptflow.cli.output.parts import print_pending

        print("Saves of several hosts:")
        print_pending(found.pending, found.commands)
    failing = LEVELS[LEVELS.index(fail_on) :] if fail_on and fail_on != "never" else ()
    return exit_status(errors) or int(any(level_of(each) in failing for each in found.runs))
