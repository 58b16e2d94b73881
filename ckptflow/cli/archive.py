"""`ckptflow archive`."""

from typing import Annotated

from cyclopts import Parameter

from ckptflow.cli.options import (
    COMMON,
    FILES,
    STORAGE,
    TRANSFER,
    Common,
    Duration,
    Files,
    Name,
    NodeOption,
    Sources,
    Storage,
    Transfer,
    node_of,
)


def archive(
    *sources: Sources,
    name: Name = None,
    node: NodeOption = None,
    wait: Annotated[Duration, Parameter(help="Wait this long for a save being written.")] = None,
    storage: Storage = STORAGE,
    transfer: Transfer = TRANSFER,
    files: Files = FILES,
    common: Common = COMMON,
) -> int:
    """Check files and upload, for a job's exit hook. Exit 3 unless the newest save is stored.

    Example: trap 'ckptflow archive "$OUT" --name exp1 --wait 2m' EXIT
    """
    from ckptflow.cli.output.summary import conclude
    from ckptflow.commands import archive as command

    workspace = common.workspace(transfer, **vars(storage), **files.flags())
    if this := node_of(node):
        from ckptflow.cli.output.parts import print_archived_part
        from ckptflow.commands import nodes

        part = nodes.archive(workspace, nodes.one_folder(sources), name, this, wait or 0)
        return print_archived_part(part, this, common.json, workspace.settings.commands)
    result = command.archive(workspace, sources, name, wait or 0, with_rows=common.json)
    return conclude(result, as_json=common.json, fail_on="never")
