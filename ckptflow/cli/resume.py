"""`ckptflow resume`."""

from typing import Annotated

from cyclopts import Parameter

from ckptflow.cli.options import (
    COMMON,
    TRANSFER,
    Common,
    Fresh,
    Name,
    NodeOption,
    Rank,
    Transfer,
    node_of,
)


def resume(
    folder: Annotated[
        str, Parameter(help="The folder or s3:// prefix that the trainer saves into.")
    ],
    /,
    *,
    name: Name = None,
    node: NodeOption = None,
    fresh: Fresh = False,
    rank: Rank = None,
    transfer: Transfer = TRANSFER,
    common: Common = COMMON,
) -> int:
    """Print the path to resume from, restoring it first if the archive has a newer one.

    Prints nothing for a run that never saved. Exit 3 rather than a silent start from scratch.

    Example: C=$(ckptflow resume "$OUT" --name exp1) || exit
    """
    from ckptflow.cli.output.restored import print_restored
    from ckptflow.commands import resume as command
    from ckptflow.log import log
    from ckptflow.runs.privacy import objection_to_saving
    from ckptflow.sources.uris import absolute

    workspace, folder = common.workspace(transfer), folder or "."
    restored = command.resume(workspace, folder, name, rank, fresh=fresh, node=node_of(node))
    if objection := objection_to_saving(workspace, restored.run, absolute(folder)):
        log.warning(objection)
    return print_restored(restored, common.json)
