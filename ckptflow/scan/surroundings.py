"""Where each run of a tree ends: the folder that its configs lie in, and the runs beside it."""

import posixpath
import re
from collections.abc import Sequence
from dataclasses import replace

from ckptflow.formats.common import hints
from ckptflow.formats.common.names import without_digits
from ckptflow.scan.result import Above, RunScan

_SHARED_LEVELS = 2  # above a run's home, as a project's folder is above `lightning_logs/version_0`
_MAX_SHARING = 50  # each run gets a copy of the files that it shares


def with_surroundings(runs: Sequence[RunScan], top: str) -> list[RunScan]:
    roots = {run.root for run in runs if run.origin == run.root and run.checkpoints}
    homes = {root: _home_of(root, top, roots) for root in roots}
    within: dict[str, list[str]] = {home: [] for home in homes.values()}
    for root in sorted(roots):
        for folder in _with_parents(root, top):
            if folder in within:
                within[folder].append(root)
    above = _folders_above(runs, homes, top)

    def placed(run: RunScan) -> RunScan:
        home = homes[run.root]
        others = (root for root in within[home] if root != run.root)
        # Another run's own configs are its to keep, unless the two share them.
        neighbours = (root if homes[root] == home else homes[root] for root in others)
        inside = (each for each in neighbours if not f"{run.root}/".startswith(f"{each}/"))
        return replace(
            run,
            home="" if home == run.root else home,
            neighbours=tuple(inside),
            above=tuple(above.get(run.root, ())),
        )

    return [placed(run) if run.origin in roots else run for run in runs]


def _folders_above(
    runs: Sequence[RunScan], homes: dict[str, str], top: str
) -> dict[str, list[Above]]:
    """A lone run shares their files, as do starts and folds. Of unlike runs, one counts them."""
    below: dict[str, list[str]] = {}
    for root in sorted(homes):
        for folder in _with_parents(homes[root], top)[:-1]:
            below.setdefault(folder, []).append(root)
    taken = {*homes.values(), *(run.origin for run in runs)}
    inside = {folder for folder in below if not taken.isdisjoint(_with_parents(folder, top))}
    found: dict[str, list[Above]] = {}
    for folder in sorted(below.keys() - inside, reverse=True):
        paths = (each[len(folder) + 1 :] for each in taken if each.startswith(f"{folder}/"))
        ways = frozenset(path.partition("/")[0] for path in paths)
        roots = below[folder]
        shapes = {without_digits(hints.without_ids(homes[root])) for root in roots}
        is_near = homes[roots[0]].count("/") - folder.count("/") <= _SHARED_LEVELS
        is_shared = is_near and len(shapes) == 1 and len(roots) <= _MAX_SHARING
        for root in roots if is_shared else roots[:1]:
            found.setdefault(root, []).append(Above(folder, ways, is_shared))
    return found


def _with_parents(location: str, top: str) -> list[str]:
    ends = [slash.start() for slash in re.finditer("/", f"{location}/")]
    return [location[:end] for end in ends if end >= len(top.rstrip("/"))]


def _home_of(root: str, top: str, roots: set[str]) -> str:
    """`weights/` and `checkpoints/` hold a run's saves, and its settings lie one level up."""
    while root != top and hints.is_save_holder(posixpath.basename(root)):
        if (parent := posixpath.dirname(root)) in roots:
            break
        root = parent
    return root
