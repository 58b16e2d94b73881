"""`ckptflow latest`."""

from typing import Annotated

from cyclopts import Parameter

from ckptflow.cli.options import COMMON, Common, Rank


def latest(
    source: Annotated[str, Parameter(help="A run folder, or s3://bucket/prefix.")],
    /,
    *,
    rank: Rank = None,
    deep: Annotated[bool, Parameter(help="Changes nothing: a save is always read first.")] = False,
    common: Common = COMMON,
) -> int:
    """Print the path to resume from. Exit 1 if nothing was saved, 3 if no save can be resumed.

    Example: C=$(ckptflow latest /scratch/runs/exp1) || exit
    """
    from ckptflow.cli.output.terminal import complain, print_json, print_path
    from ckptflow.commands import latest as command

    path = command.latest(source or ".", common.settings(), rank)
    if common.json:
        print_json({"path": path})
    elif path:
        print_path(path)
    if path is None:
        complain(f"Nothing was ever saved in {source}.", "info")
    return int(path is None)
