"""The commands that show what happened."""

from typing import Annotated, Literal

from cyclopts import Parameter

from ckptflow.cli.options import Common, FailOn, Files, LeftOut, Run
from ckptflow.cli.output.terminal import print_json, print_path
from ckptflow.errors import UsageError


def status(
    *runs: Annotated[
        str, Parameter(help="One run in full, or a line for each of several, a tree or a pattern.")
    ],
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
    files: Files = Files(),
    common: Common = Common(),
) -> int:
    """Show a line per run, those that need attention first, or one run in full.

    Example: ckptflow status exp1/checkpoints
    """
    from ckptflow.cli.output.status import print_run, print_runs
    from ckptflow.cli.output.summary import exit_status, print_left_out
    from ckptflow.commands.rows import left_out_json
    from ckptflow.commands.status import status_of
    from ckptflow.report.standing import LEVELS, level_of

    chosen = common.format(format)
    found, run, errors = status_of(common.settings(files), runs)
    pending = {"pending": [each.summary() for each in found.pending]}
    if chosen == "prometheus":
        from ckptflow.cli.output.prometheus import print_metrics

        print_metrics(found.runs)
    elif chosen == "json" and run is None:
        print_json({"runs": found.runs} | pending)
    elif chosen == "json":
        tables = ("attempts", "starts", "checkpoints", "findings")
        parts = {name: getattr(found, name) for name in tables}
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
    if found.pending and chosen == "table":
        from ckptflow.cli.output.parts import print_pending

        print("Saves of several hosts:")
        print_pending(found.pending, found.commands)
    failing = LEVELS[LEVELS.index(fail_on) :] if fail_on and fail_on != "never" else ()
    levels = [*map(level_of, found.runs), *("error" for each in found.pending if each.is_overdue)]
    return exit_status(errors) or int(any(level in failing for level in levels))


def report(
    *runs: Annotated[str, Parameter(help="Runs, trees or patterns; else all.")],
    out: Annotated[
        str, Parameter(help="The file to write; else ./ckptflow-report.html.")
    ] = "ckptflow-report.html",
    common: Common = Common(),
) -> int:
    """Write the runs' histories as one HTML page that works offline, and print its path.

    Example: ckptflow report --out report.html
    """
    from ckptflow.commands.report import report

    path = report(common.settings(), out, runs)
    if common.json:
        print_json({"path": path})
    else:
        print_path(path)
    return 0


def diff(
    old: Annotated[str, Parameter(help="RUN@STEP, RUN@NAME or RUN@latest.")],
    new: Annotated[str, Parameter(help="Another save, of any run.")],
    /,
    *,
    everything: Annotated[bool, Parameter(name="--all", help="Not only the first 20.")] = False,
    common: Common = Common(),
) -> int:
    """List what differs between two saves, the largest change of norm first. Nothing is fetched.

    Example: ckptflow diff exp1@4000 exp1@latest
    """
    from ckptflow.cli.output.difference import as_json, print_difference
    from ckptflow.commands import diff as command

    found = command.diff(common.settings(), old, new)
    if common.json:
        print_json(as_json(found))
    else:
        print_difference(found, everything)
    return 0


def query(
    sql: Annotated[str | None, Parameter(help="DuckDB SQL.", allow_leading_hyphen=True)] = None,
    /,
    *,
    format: Annotated[
        Literal["table", "csv", "json"] | None,
        Parameter(help="A table unless given; json is a list of row objects."),
    ] = None,
    common: Common = Common(),
) -> int:
    """Run SQL over the catalog. Without SQL, list the tables, their columns and some questions.

    Example: ckptflow query "SELECT run, latest_step, goodput FROM runs"
    """
    from ckptflow.cli.output.query import print_answer, print_contents
    from ckptflow.commands.query import Cells, query

    chosen = common.format(format)
    if sql is not None and not sql.strip():
        listing = common.settings().commands.hint("query")
        raise UsageError(f"The SQL is empty. {listing} lists the tables and some questions.")
    if sql and sql.startswith("-") and "\n" not in sql:  # SQL is more than one comment
        raise UsageError(f"Unknown option: {sql}. See --help.")
    cells: dict[str, Cells] = {"json": "values", "csv": "exact", "table": "rounded"}
    answer = query(settings := common.settings(), sql, cells[chosen])
    if sql is None and chosen == "table":
        print_contents(answer, settings.commands)
    else:
        print_answer(answer, chosen)
    return 0


def rename(
    old: Run,
    new: Annotated[str, Parameter(help="A name that no run has.")],
    /,
    *,
    common: Common = Common(),
) -> int:
    """Give a run another name. No data is copied, and its folder stays as it is.

    Example: ckptflow rename exp1 llama-baseline
    """
    from ckptflow.commands import rename as command

    is_new = command.rename_run(common.workspace(), old, new)
    new = new.strip("/")
    said = f"Renamed {old} to {new}." if is_new else f"{old} is already renamed to {new}."
    said += " Put the new name into job scripts and configs that have the old."
    common.answer({"run": new, "formerly": old, "renamed": is_new}, said)
    return 0
