"""Commands that read the catalog: status, report and query."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from cyclopts import Parameter

from ckptflow.cli.options import COMMON, Common

if TYPE_CHECKING:
    from ckptflow.catalog.reader import Catalog


def _catalog(common: Common) -> "Catalog":
    from ckptflow.catalog.reader import open_catalog

    return open_catalog(common.settings().catalog_location)


def status(
    run: Annotated[str | None, Parameter(help="List this run's checkpoints and findings.")] = None,
    /,
    *,
    everything: Annotated[
        bool, Parameter(name="--all", help="With RUN, on a terminal: not only the newest 20.")
    ] = False,
    common: Common = COMMON,
) -> int:
    """Show a line per run, those that need attention first, or one run in full.

    Example: ckptflow status exp1/checkpoints
    """
    from ckptflow.cli.output.status import print_run, print_runs

    if run is None:
        print_runs(_catalog(common), common.json)
    else:
        print_run(_catalog(common), run.rstrip("/"), common.json, everything)
    return 0


def report(
    run: Annotated[str | None, Parameter(help="Only this run.")] = None,
    /,
    *,
    out: Annotated[Path, Parameter(help="The file to write; else ./ckptflow-report.html.")] = Path(
        "ckptflow-report.html"
    ),
    common: Common = COMMON,
) -> int:
    """Write the runs' histories as one HTML page that works offline, and print its path.

    Example: ckptflow report --out report.html
    """
    from ckptflow.cli.output.terminal import print_json, print_path
    from ckptflow.report.page import write_report

    path = write_report(_catalog(common), out, run and run.rstrip("/"))
    if common.json:
        print_json({"path": path})
    else:
        print_path(path)
    return 0


def query(
    sql: Annotated[str | None, Parameter(help="DuckDB SQL.", allow_leading_hyphen=True)] = None,
    /,
    *,
    format: Annotated[
        Literal["table", "csv", "json"] | None,
        Parameter(help="A table unless given; json is a list of row objects."),
    ] = None,
    common: Common = COMMON,
) -> int:
    """Run SQL over the catalog. Without SQL, list the tables, their columns and some questions.

    Example: ckptflow query "SELECT run, latest_step, goodput FROM runs"
    """
    from ckptflow.cli.output.query import print_contents, print_result
    from ckptflow.errors import UsageError

    if common.json and format not in (None, "json"):
        raise UsageError(f"--json and --format {format} contradict each other. Give one.")
    chosen = "json" if common.json else format or "table"
    if sql is None:
        print_contents(_catalog(common), chosen)
    elif not sql.strip():
        raise UsageError("The SQL is empty. `ckptflow query` lists the tables and some questions.")
    elif sql.startswith("-") and "\n" not in sql:  # SQL may start with a comment, but not end there
        raise UsageError(f"Unknown option: {sql}. See --help.")
    else:
        print_result(_catalog(common), sql, chosen)
    return 0
