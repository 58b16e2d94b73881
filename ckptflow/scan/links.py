"""Links are aliases of checkpoints: their targets are noted, and nothing is read through them."""

import os
import re
from collections.abc import Iterable, Sequence

from ckptflow.formats.common.names import is_save_name
from ckptflow.model.saves import FINAL_MODEL, RunProblem, RunScan

_ALIAS = r"(?i).*\.(?:ckpt|pt|pth|tar|keras|h5|safetensors)"


def resolve_links(run: RunScan, links: Sequence[str]) -> None:
    """`links` are paths within the run."""
    owners = _owners(run) if links else {}
    for link in sorted(links):
        location = os.path.join(run.root, link)
        if os.path.exists(location):
            if owner := _owner_of(os.path.realpath(location), run, owners):
                run.links[link] = owner
        elif _is_alias_name(os.path.basename(link)) and os.path.islink(location):
            cause = "the link leads to nothing, or back to itself; remove it or point it at a save"
            run.problems.append(RunProblem(link, "dangling_pointer", f"{link}: {cause}"))


def resolve_outside_links(runs: Sequence[RunScan], locations: Iterable[str]) -> None:
    """Note the checkpoints that links in other folders, such as `production`, lead into."""
    by_root = {str(run.root): run for run in runs if run.origin == run.root}
    owners: dict[str, dict[str, str]] = {}
    for location in locations:
        root = target = os.path.realpath(location)
        while root and root not in by_root:
            root = root.rpartition("/")[0]
        if root and root != os.path.dirname(location):
            run = by_root[root]
            if root not in owners:
                owners[root] = _owners(run)
            if owner := _owner_of(target, run, owners[root]):
                run.linked_from_outside.add(owner)


def _owners(run: RunScan) -> dict[str, str]:
    owners = {save.name: save.name for save in run.saves if save.name != FINAL_MODEL}
    return owners | {f.path: s.name for s in run.saves if not s.is_folder for f in s.files}


def _owner_of(target: str, run: RunScan, owners: dict[str, str]) -> str | None:
    root = os.path.join(run.root, "")
    path = target.removeprefix(root) if target.startswith(root) else ""
    while path and path not in owners:
        path = path.rpartition("/")[0]
    return owners.get(path)


def _is_alias_name(name: str) -> bool:
    return is_save_name(name) or bool(re.fullmatch(_ALIAS, name))
