"""`ckptflow rename`."""

from typing import Annotated

from cyclopts import Parameter

from ckptflow.cli.options import COMMON, Common, Run


def rename(
    old: Run,
    new: Annotated[str, Parameter(help="A name that no run has.")],
    /,
    *,
    common: Common = COMMON,
) -> int:
    """Give a run another name. No data is copied, and its folder stays as it is.

    Example: ckptflow rename exp1 llama-baseline
    """
    from ckptflow.cli.output.terminal import print_json
    from ckptflow.commands import rename as command
    from ckptflow.text import printable

    is_new = command.rename_run(common.workspace(), old, new)
    new = new.strip("/")
    if common.json:
        print_json({"run": new, "formerly": old, "renamed": is_new})
    else:
        said = f"Renamed {old} to {new}." if is_new else f"{old} is already renamed to {new}."
        print(printable(f"{said} Put the new name into job scripts and configs that have the old."))
    return 0
