"""What the names in a folder checkpoint prove, by its own format and those nested in it."""

from functools import lru_cache

from ckptflow.formats.base import Layout, Verdict
from ckptflow.formats.common import numbered
from ckptflow.formats.table import FORMATS, nested_in
from ckptflow.model.checkpoints import Problem, Role

_DATA_ROLES: tuple[Role, ...] = ("weights", "optimizer")


@lru_cache(maxsize=64)
def check_layout(format_name: str, layout: Layout) -> Verdict:
    if not layout.paths:
        return Verdict(
            [Problem("missing_file", "the folder is empty: the save did not get to write a file")]
        )
    own = FORMATS[format_name]
    entries = [own, *nested_in(own)]
    verdicts = [entry.check_layout(layout) for entry in entries if entry.check_layout]
    sizes = [numbered.count_ranks(layout.paths), *(verdict.world_size for verdict in verdicts)]
    world_size = max(filter(None, sizes), default=None)
    problems = [problem for verdict in verdicts for problem in verdict.problems]
    problems += numbered.shard_problems(layout.paths)
    problems += numbered.rank_problems(layout.paths, world_size or 0)
    if own.nests and not any(own.role_of(p) in _DATA_ROLES for p in layout.paths):
        problems.append(Problem("missing_file", "the folder holds no weights"))
    last = verdicts[0].written_last if own.check_layout else None
    return Verdict(
        problems,
        next((verdict.resumable for verdict in verdicts if verdict.resumable is not None), None),
        world_size,
        last if last in layout.paths else None,
    )
