"""The net: files that may be training state and are in no save become one checkpoint of a run."""

import posixpath
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ckptflow.formats.common import hints
from ckptflow.formats.common.names import group_by, without_digits
from ckptflow.formats.common.start_names import is_named_like_a_start
from ckptflow.model.checkpoints import UNKNOWN_FILES, Checkpoint, RunProblem
from ckptflow.scan.links import nearest_of
from ckptflow.scan.result import RunScan, ScanOptions
from ckptflow.scan.run_files import MAX_FILE_BYTES, MAX_TOTAL_BYTES
from ckptflow.scan.surroundings import with_surroundings
from ckptflow.scan.unknown import ODD_KEY, Stray, strays_in
from ckptflow.sources.base import FileSource
from ckptflow.sources.uris import lies_in

_TOGETHER_NS = 10**9  # text that is written this close to the rest is a part of the same state


def with_unknown_files(
    runs: Sequence[RunScan],
    source: FileSource,
    top: str,
    name: str,
    options: ScanOptions,
    links: Sequence[str],
) -> list[RunScan]:
    """`runs` are all that were found in the folder `top`, which has this `name`."""
    by_root = {run.root: run for run in runs if run.origin == run.root}
    known = {root: run for root, run in by_root.items() if run.checkpoints}
    owned = {location for run in runs for location in (*run.owned, run.origin) if location != top}
    owned -= by_root.keys()
    homes = {run.home or root for root, run in known.items()}
    shared = {above.location for run in known.values() for above in run.above if above.is_shared}
    found: dict[str, list[Stray]] = {}
    for stray in strays_in(source, top, options, owned):
        root = nearest_of(stray.location, known)
        if root and stray.why == ODD_KEY:
            path = stray.location[len(root) + 1 :]
            problem = RunProblem(path, "unrecognised", f"{path} is {ODD_KEY}")
            by_root[root] = replace(by_root[root], problems=(*by_root[root].problems, problem))
        elif stray.file:
            found.setdefault(root, []).append(stray)

    def is_a_run_file(stray: Stray) -> bool:
        folder = posixpath.dirname(stray.location)
        return folder in shared or bool(nearest_of(folder, homes))

    rest = found.pop("", [])
    if any(each.is_likely for each in rest) or not runs:
        rest = rest if _is_heavy(rest) else [each for each in rest if not is_a_run_file(each)]
        found |= dict(_by_run(top, rest, [*known]))
    for root, strays in found.items():
        if strays and (root not in known or _is_heavy(strays)):
            own = f"{name}{root[len(top) :]}"
            run = by_root.get(root) or RunScan(name=own, source=source, root=root, origin=root)
            by_root[root] = _holding(run, strays, links)
    runs = [*by_root.values(), *(run for run in runs if run.origin != run.root)]
    return with_surroundings(runs, top) if found.keys() - known.keys() else runs


def _is_heavy(strays: Sequence[Stray]) -> bool:
    """Too much for the run files, which take the small ones around known saves."""
    sizes = [each.file.size or 0 for each in strays if each.file and each.is_likely]
    return max(sizes, default=0) > MAX_FILE_BYTES or sum(sizes) > MAX_TOTAL_BYTES // 2


def _by_run(
    folder: str, strays: Sequence[Stray], known: Sequence[str]
) -> Iterator[tuple[str, list[Stray]]]:
    """The lowest folder that holds them all, unless its sub-folders look like separate runs."""
    cut = len(folder) + 1
    below = group_by(strays, lambda each: posixpath.dirname(each.location[cut:]).split("/")[0])
    likely = {name: own for name, own in below.items() if any(each.is_likely for each in own)}
    shapes = [
        {without_digits(each.location[cut + len(name) :]) for each in own}
        for name, own in likely.items()
    ]
    is_a_tree = len(set().union(*shapes)) < sum(map(len, shapes))
    is_a_tree |= any(map(hints.says_experiment, likely))
    is_a_tree |= any(lies_in(root, folder) for root in known)
    # A numbered folder may be one state, whose place the next one takes.
    is_the_only = len(below) == len(likely) == 1 and not any(map(_may_be_one_state, likely))
    if "" not in likely and (is_a_tree or is_the_only):
        for name, own in likely.items():
            yield from _by_run(f"{folder}/{name}", own, known)
    elif strays:
        yield folder, [*strays]


def _may_be_one_state(name: str) -> bool:
    return bool(re.search(r"\d", name)) and not is_named_like_a_start(name)


def _holding(run: RunScan, strays: Sequence[Stray], links: Sequence[str]) -> RunScan:
    files = [file._replace(path=run.path_to(at)) for at, file, _ in sorted(strays) if file]
    if times := [file.mtime_ns for file in files if file.role == "state"]:
        first, last = min(times) - _TOGETHER_NS, max(times) + _TOGETHER_NS
        files = [file for file in files if first <= file.mtime_ns <= last or not file.size]
    own = {at: run.path_to(run.source.resolve(at)) for at in links if lies_in(at, run.root)}
    led = {run.path_to(at): to for at, to in own.items() if any(lies_in(f.path, to) for f in files)}
    # It is never the latest, since nobody could be told to resume from it.
    save = Checkpoint(UNKNOWN_FILES, "unknown", UNKNOWN_FILES, checkable=False, resumable=False)
    saves = save._replace(files=tuple(files)), *run.checkpoints
    return replace(run, checkpoints=saves, links={**led, **run.links})
