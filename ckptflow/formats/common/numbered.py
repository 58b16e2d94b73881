"""Sets of files that are numbered by shard or by rank, in any folder checkpoint."""

import re
from collections.abc import Iterable, Iterator

from ckptflow.formats.common.damage import holes, missing, missing_numbers
from ckptflow.formats.common.decoding import as_dict
from ckptflow.formats.common.reader import Reader
from ckptflow.model.checkpoints import Problem

_SHARD = r"(.*[-_])(\d{1,6})-of-(\d{1,6})((?:\.\w+)?\.(?:safetensors|bin|h5|msgpack|pt|pth))"
_RANK = (
    r"((?:.*/)?(?:rng_state_|random_states_|[^/]*rank[-_]?))(\d{1,6})"
    r"((?:[-_][^/]*)?\.(?:pth?|pkl|bin|safetensors|npz|ckpt))"
)
_WRITTEN_BY_ALL = ("rng_state_", "random_states_", "optimizer", "pytorch_model_fsdp")


def shard_problems(paths: Iterable[str]) -> Iterator[Problem]:
    sets: dict[tuple[str, str, str], list[str]] = {}
    for path in paths:
        if "-of-" in path and (shard := re.fullmatch(_SHARD, path)):
            # Each pipeline stage puts its own number before the shards that it holds.
            head = re.sub(r"(?<![^/])shard-\d+-(?=[^/]+$)", "shard-*-", shard[1])
            sets.setdefault((head, shard[3], shard[4]), []).append(shard[2])
    for (head, total, tail), digits in sets.items():
        numbers, width = [int(number) for number in digits], min(map(len, digits))
        if absent := holes(numbers, int(total), first=0 if 0 in numbers else 1):
            names = [f"{head}{number:0{width}d}-of-{total}{tail}" for number in absent]
            yield missing_numbers("shard", absent, int(total), names)


def rank_sets(paths: Iterable[str]) -> dict[tuple[str, str], list[int]]:
    """The ranks present, by what stands before and after the number."""
    sets: dict[tuple[str, str], list[int]] = {}
    for path in paths:
        # Parallel layouts leave gaps of their own, which their formats know.
        if not re.search("lora|[mpt]p_rank[^/]*$", path) and (ranked := re.fullmatch(_RANK, path)):
            sets.setdefault((ranked[1], ranked[3]), []).append(int(ranked[2]))
    return sets


def _is_written_by_all(head: str) -> bool:
    """Other files that are numbered by rank may come from only a group of the processes."""
    name = head.rpartition("/")[2]
    return "world_size_" in name or name.startswith(_WRITTEN_BY_ALL)


def count_ranks(paths: Iterable[str]) -> int | None:
    """The least world size that the names prove."""
    counts = []
    for (head, _), ranks in rank_sets(paths).items():
        if _is_written_by_all(head):
            counts.append(max(ranks) + 1)
        if stated := re.search(r"world_size_(\d{1,6})_", head):
            counts.append(int(stated[1]))
        elif head.endswith("rng_state_"):
            counts.append(2)  # a single process writes rng_state.pth
    return max(counts, default=None)


def rank_problems(paths: Iterable[str], world_size: int) -> Iterator[Problem]:
    for (head, tail), ranks in rank_sets(paths).items():
        # Scripts often call Accelerate's save_state on the main process alone.
        if ranks == [0] and head.endswith("random_states_"):
            continue
        count = world_size if _is_written_by_all(head) else max(ranks) + 1
        if absent := holes(ranks, count):
            names = [f"{head}{rank}{tail}" for rank in absent]
            yield missing_numbers("rank", absent, count, names)


def check_shard_index(reader: Reader, path: str) -> None:
    """Every file that a `weight_map` names must be there."""
    index = reader.json_object(path)
    if index is None:
        return
    folder = path[: path.rfind("/") + 1]
    shards = (v if isinstance(v, list) else [v] for v in as_dict(index.get("weight_map")).values())
    named = {name for names in shards for name in names if isinstance(name, str)}
    absent = sorted(folder + name for name in named if folder + name not in reader.files)
    if not named:
        reader.report(Problem("corrupt", f"{path}: its weight_map names no shard"))
    elif absent and not reader.is_reported(absent[0]):
        reader.report(missing(absent, f"named by {path}"))
