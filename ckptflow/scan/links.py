"""Links are aliases of checkpoints: their targets are noted, and nothing is read through them."""

import os
import re
from collections.abc import Sequence

from ckptflow.formats.names import is_save_name
from ckptflow.records import FINAL_MODEL, RunProblem, RunScan

_ALIAS = r"(?i).*\.(?:ckpt|pt|pth|tar|keras|h5|safetensors)"


def resolve_links(run: RunScan, links: Sequence[str]) -> None:
    """`links` are paths within the run."""
    if not links:
        return
    root = os.path.join(run.root, "")
    owners = {save.name: save.name for save in run.saves if save.name != FINAL_MODEL}
    owners.update({f.path: s.name for s in run.saves if not s.is_folder for f in s.files})
    for link in sorted(links):
        location = root + link
        if os.path.exists(location):
            target = os.path.realpath(location)
            path = target.removeprefix(root) if target.startswith(root) else ""
            while path and path not in owners:
                path = path.rpartition("/")[0]
            if path:
                run.links[link] = owners[path]
        elif _is_alias_name(os.path.basename(link)) and os.path.islink(location):
            cause = "the link leads to nothing, or back to itself; remove it or point it at a save"
            run.problems.append(RunProblem(link, "dangling_pointer", f"{link}: {cause}"))


def _is_alias_name(name: str) -> bool:
    return is_save_name(name) or bool(re.fullmatch(_ALIAS, name))
