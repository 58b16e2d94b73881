"""`ckptflow query`."""

from typing import Annotated, Literal

from cyclopts import Parameter

from ckptflow.cli.options import COMMON, Common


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
    from ckptflow.cli.output.query import print_answer, print_contents
    from ckptflow.commands.query import Cells, query
    from ckptflow.errors import UsageError

    if common.json and format not in (None, "json"):
        raise UsageError(f"--json and --format {format} contradict each other. Give one.")
    if sql is not None and not sql.strip():
        listing = common.settings().commands.hint("query")
        raise UsageError(f"The SQL is empty. {listing} lists the tables and some questions.")
    if sql and sql.startswith("-") and "\n" not in sql:  # SQL is more than one comment
        raise UsageError(f"Unknown option: {sql}. See --help.")
    chosen = "json" if common.json else format or "table"
    cells: dict[str, Cells] = {"json": "values", "csv": "exact", "table": "rounded"}
    answer = query(settings := common.settings(), sql, cells[chosen])
    if sql is None and chosen == "table":
        print_contents(answer, settings.commands)
    else:
        print_answer(answer, chosen)
    return 0
