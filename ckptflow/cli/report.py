"""`ckptflow report`."""

from typing import Annotated

from cyclopts import Parameter

from ckptflow.cli.options import COMMON, Common


def report(
    run: Annotated[str | None, Parameter(help="Only this run.")] = None,
    /,
    *,
    out: Annotated[
        str, Parameter(help="The file to write; else ./ckptflow-report.html.")
    ] = "ckptflow-report.html",
    common: Common = COMMON,
) -> int:
    """Write the runs' histories as one HTML page that works offline, and print its path.

    Example: ckptflow report --out report.html
    """
    from ckptflow.cli.output.terminal import print_json, print_path
    from ckptflow.commands.report import report

    path = report(common.settings(), out, run).path
    if common.json:
        print_json({"path": path})
    else:
        print_path(path)
    return 0
