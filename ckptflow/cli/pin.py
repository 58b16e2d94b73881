"""`ckptflow pin` and `ckptflow unpin`."""

from dataclasses import replace
from typing import Annotated

from cyclopts import Parameter

from ckptflow.cli.options import COMMON, WHICH, Common, Run, Which

Checkpoint = Annotated[str | None, Parameter(help="Short for --checkpoint.", show=False)]


def pin(
    run: Run, name: Checkpoint = None, /, *, which: Which = WHICH, common: Common = COMMON
) -> int:
    """Exempt a version from prune and expire.

    Example: ckptflow pin exp1 --step 5000
    """
    return _set_pin(run, name, which, common, pinned=True)


def unpin(
    run: Run, name: Checkpoint = None, /, *, which: Which = WHICH, common: Common = COMMON
) -> int:
    """Take a pin off.

    Example: ckptflow unpin exp1 --checkpoint checkpoint-5000
    """
    return _set_pin(run, name, which, common, pinned=False)


def _set_pin(run: str, name: str | None, which: Which, common: Common, *, pinned: bool) -> int:
    from ckptflow.cli.output.terminal import print_json
    from ckptflow.commands.pin import set_pin
    from ckptflow.history.selection import Selection
    from ckptflow.text import printable

    selection = Selection(**vars(replace(which, checkpoint=name) if name else which))
    rows = set_pin(common.workspace(), run, selection, pinned)
    if common.json:
        versions = [{"name": row.name, "version": row.id} for row in rows]
        print_json({"run": run, "pinned": pinned, "versions": versions})
    for row in [] if common.json else rows:
        print(printable(f"{'Pinned' if pinned else 'Unpinned'} {row.name} (version {row.id})."))
    return 0
