"""`ckptflow ack`."""

from typing import Annotated

from cyclopts import Parameter

from ckptflow.cli.options import COMMON, Common, Runs


def ack(
    run: Runs,
    /,
    *,
    kind: Annotated[
        list[str] | None,
        Parameter(negative="", metavar="KIND", help="Only findings of this kind. May be repeated."),
    ] = None,
    common: Common = COMMON,
) -> int:
    """Close the findings that you have dealt with. A new occurrence opens again.

    It changes no save: a bad one stays bad, and a damaged one stays damaged.

    Example: ckptflow ack exp1 --kind timestamp_gap
    """
    from collections import Counter

    from ckptflow.cli.output.summary import exit_status
    from ckptflow.cli.output.terminal import print_json
    from ckptflow.commands import ack as command
    from ckptflow.commands.rows import finding_rows
    from ckptflow.text import count, printable, some

    runs, errors = command.ack(common.workspace(), run, kind or ())
    if common.json:
        closed = [row for each in runs for row in finding_rows(each.run, each.closed)]
        left_open = [
            finding_rows(each.run, [finding])[0] | {"reason": reason}
            for each in runs
            for finding, reason in each.left_open
        ]
        print_json({"closed": closed, "left_open": left_open, "errors": list(map(str, errors))})
        return exit_status(errors)
    for each in runs:
        if kinds := Counter(finding.kind for finding in each.closed):
            which = some(f"{number:,} {name}" for name, number in kinds.items())
            print(printable(f"{each.run}: closed {count(len(each.closed), 'finding')} ({which})."))
        if "bad_values" in kinds:
            print("  The bad saves stay bad: none of them is resumed from.")
        for finding, reason in each.left_open:
            print(printable(f"{each.run}: {finding.kind} stays open, since {reason}"))
    if not (errors or any(each.closed or each.left_open for each in runs)):
        print(printable(f"{run} has no open finding{' of that kind' if kind else ''}."))
    return exit_status(errors)
