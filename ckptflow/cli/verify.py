"""`ckptflow verify`."""

from collections.abc import Sequence
from typing import Annotated

from cyclopts import Parameter, Token

from ckptflow.cli.options import COMMON, TRANSFER, Common, FailOn, Transfer


def _share(_: type, tokens: Sequence[Token]) -> float:
    from ckptflow.text import parse_share

    return parse_share(tokens[0].value)


def verify(
    *runs: Annotated[str, Parameter(help="Runs, trees or patterns; else all.")],
    deep: Annotated[bool, Parameter(help="Read every byte.")] = False,
    sample: Annotated[
        float | None,
        Parameter(
            converter=_share,
            n_tokens=1,
            metavar="SHARE",
            help="Also read a share such as 1%, going on from where the last sample ended.",
        ),
    ] = None,
    fail_on: FailOn = None,
    transfer: Transfer = TRANSFER,
    common: Common = COMMON,
) -> int:
    """Check the archive against its manifests. The next pass repairs what is still on disk.

    Example: ckptflow verify exp1 --deep
    """
    from ckptflow.cli.output.summary import exit_status, print_findings, print_where_to_look
    from ckptflow.cli.output.terminal import print_json, styled
    from ckptflow.commands import verify as command
    from ckptflow.commands.rows import finding_rows
    from ckptflow.text import count, human_size

    workspace = common.workspace(transfer, fail_on=fail_on)
    result = command.verify(workspace, runs, deep=deep, sample=sample)
    if common.json:
        print_json(
            {
                "runs": [each.summary() for each in result.runs],
                "findings": [row for r in result.runs for row in finding_rows(r.run, r.findings)],
                "errors": list(map(str, result.errors)),
            }
        )
    for each in [] if common.json else result.runs:
        amount = f"{count(each.versions, 'version')}, {count(each.objects, 'object')}"
        amount += f", {human_size(each.size)}"
        amount += "" if each.sampled is None else f", {human_size(each.sampled)} sampled"
        print(f"{styled(each.run, 'title')}: {amount}: {each.verdict}")
        print_findings(each.findings, limit=None)
        print_where_to_look(workspace.settings.commands, each.run, each.findings)
    findings = [finding for _, finding in result.findings]
    return exit_status(result.errors, findings, workspace.settings.fail_on or "error")
