"""Links that are aliases of checkpoints: their targets are noted, and nothing is read twice."""

import posixpath
import re
from collections.abc import Container, Iterable, Sequence
from dataclasses import replace

from ckptflow.formats.common.names import is_save_name
from ckptflow.model.checkpoints import FINAL_MODEL, Checkpoint, RunProblem
from ckptflow.scan.result import RunScan
from ckptflow.sources.base import FileSource, kind_at

_ALIAS = r"(?i).*\.(?:ckpt|pt|pth|tar|keras|h5|safetensors)"


def with_links(run: RunScan, links: Sequence[str]) -> RunScan:
    """`links` are paths within the run."""
    if not links:
        return run
    owners = _owners(run)
    targets, problems = {}, list(run.problems)
    for link in sorted(links):
        location = posixpath.join(run.root, link)
        if kind_at(run.source, location, follow=True):
            if owner := _owner_of(_as_linked(run.source.resolve(location), run), run, owners):
                targets[link] = owner
        elif _is_alias_name(posixpath.basename(link)) and kind_at(run.source, location) == "link":
            cause = "the link leads to nothing, or back to itself; remove it or point it at a save"
            problems.append(RunProblem(link, "dangling_pointer", f"{link}: {cause}"))
    return replace(run, links=targets, problems=tuple(problems))


def with_outside_links(
    runs: Sequence[RunScan], source: FileSource, locations: Iterable[str]
) -> list[RunScan]:
    """Note the checkpoints that links in other folders, such as `production`, lead into."""
    by_root = {run.root: run for run in runs if run.origin == run.root}
    targets: dict[str, list[str]] = {}
    for location in locations:
        target = source.resolve(location)
        root = nearest_of(target, by_root)
        if root and root != posixpath.dirname(location):
            targets.setdefault(root, []).append(target)

    def noted(run: RunScan) -> RunScan:
        owners = _owners(run)
        names = (_owner_of(target, run, owners) for target in targets[run.origin])
        return replace(run, linked_from_outside=frozenset(filter(None, names)))

    return [noted(run) if run.origin in targets else run for run in runs]


def without_borrowers(runs: Sequence[RunScan]) -> list[RunScan]:
    """A folder whose saves are all links to those of the other runs is no run of its own."""
    if len(runs) < 2:
        return list(runs)
    by_root = {run.root: run for run in runs if run.origin == run.root}

    def is_borrowed(run: RunScan, save: Checkpoint) -> bool:
        paths = [file.path for file in save.files if file.role == "weights"] or [save.name]
        target = run.source.resolve(run.locate(paths[0]))
        lender = by_root.get(nearest_of(target, by_root))
        if lender is None or lender is run:
            return False
        return any(lender.locate(f.path) == target for s in lender.checkpoints for f in s.files)

    return [
        run
        for run in runs
        if not (run.checkpoints and all(is_borrowed(run, s) for s in run.checkpoints))
    ]


def nearest_of(path: str, known: Container[str]) -> str:
    """The path or the first folder above it that is known; empty if none is."""
    while path and path not in known:
        path = path.rpartition("/")[0]
    return path


def _as_linked(target: str, run: RunScan) -> str:
    """A place in a save on another disk, by the name that the run has for it."""
    for link, to in run.followed.items():
        if f"{target}/".startswith(f"{to}/"):
            return run.locate(link) + target.removeprefix(to)
    return target


def _owners(run: RunScan) -> dict[str, str]:
    owners = {save.name: save.name for save in run.checkpoints if save.name != FINAL_MODEL}
    return owners | {f.path: s.name for s in run.checkpoints if not s.is_folder for f in s.files}


def _owner_of(target: str, run: RunScan, owners: dict[str, str]) -> str | None:
    root = posixpath.join(run.root, "")
    return owners.get(nearest_of(target[len(root) :], owners)) if target.startswith(root) else None


def _is_alias_name(name: str) -> bool:
    return is_save_name(name) or bool(re.fullmatch(_ALIAS, name))
