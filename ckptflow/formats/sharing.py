"""Saves of which each host writes a share: how one shows, and which files every host needs."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence

from ckptflow.formats import dcp, megatron, nemo, torch_save
from ckptflow.formats.common.names import without_digits
from ckptflow.formats.common.reader import Reader
from ckptflow.model.checkpoints import FINAL_MODEL, Checkpoint, Problem
from ckptflow.sources.base import FileSource

_OF_ONE_RANK = re.compile(
    r"__\d+(_\d+\.distcp|\.metadata)$|(?<!lora_)rank[-_=]?\d|(rng_state|random_states)_\d"
)
_RANK = re.compile(r"(?:/__|(?<!lora_)rank[-_=]?|rng_state_|random_states_)(\d{1,6})")
_HINT = "If each host has a disk of its own, this looks like one host's share, which needs --node"
# DeepSpeed's first data-parallel rank writes the model for the others too.
_OF_ALL_REPLICAS = re.compile(r"(^|/)(?!.*zero_pp_rank)[^/]*model_states\.pt$")
# Their formats say how many there should be.
_COUNTED = re.compile(r"\.distcp$|\.metadata$|rng_state_\d|zero_pp_rank")


def needed_by_all(source: FileSource, root: str, save: Checkpoint) -> set[str]:
    if save.rank is not None:
        return set()
    reader = Reader(source, root, save, (), deep=False)
    inner = {p for p in reader.files if _OF_ALL_REPLICAS.search(p) or not _OF_ONE_RANK.search(p)}
    inner |= dcp.replicated_files(reader)
    if save.format in (megatron.NAME, nemo.NAME):
        # Replicas each write a different piece of what they all load.
        inner |= {path for path in reader.files if path.endswith(".distcp")}
    # What rank 0 alone writes, it writes for all.
    kinds = kinds_of(reader.files)
    inner |= {p for p in reader.files if kinds[without_digits(p)] == 1 and _ranks_in([p]) == {0}}
    return {file.path for path, file in reader.files.items() if path in inner}


def kinds_of(paths: Iterable[str]) -> Counter[str]:
    """How many files there are of each name, numbers aside."""
    return Counter(map(without_digits, paths))


def uncounted(paths: Iterable[str]) -> Counter[str]:
    """The kinds of per-rank files of which nothing in a save tells how many there should be."""
    return kinds_of(path for path in paths if is_private(path) and not _COUNTED.search(path))


def _ranks_in(paths: Iterable[str]) -> set[int]:
    return {int(found[1]) for path in paths if (found := _RANK.search(path))}


def is_named_like_an_export(save: Checkpoint) -> bool:
    return save.name == FINAL_MODEL or "best" in save.name


def is_private(path: str) -> bool:
    """Named after a process of the whole job, so that no other host has a file of that name."""
    return _OF_ONE_RANK.search(path.replace("mp_rank", "")) is not None


def as_one_hosts_share(save: Checkpoint, siblings: Sequence[Checkpoint]) -> Checkpoint:
    """The save with what may be said of it if it is only what one host of several wrote."""
    if save.rank is not None:
        return _without_other_ranks(save, siblings) if save.format == torch_save.NAME else save
    if not save.is_folder:
        return save
    inner = {file.path.removeprefix(save.name): file.role for file in save.files}
    ranks = _ranks_in(inner)
    lacks = [index for index, (kind, _) in enumerate(save.problems) if kind == "missing_file"]
    if not lacks:
        weights = [path for path, role in inner.items() if role == "weights"]
        if save.format == torch_save.NAME and weights and all(map(_RANK.search, weights)):
            save = _without_rank_0(save, ranks)
        # A lone rank 0 cannot show that no other ranks wrote, unless an index says so.
        has_own_index = any(file.path.endswith("__0.metadata") for file in save.files)
        is_alone = ranks == {0} and (has_own_index or save.format == torch_save.NAME)
        return save._replace(resumable=None) if is_alone and save.resumable else save
    names_ranks = any("rank" in save.problems[index].message for index in lacks)
    if not (ranks and (0 not in ranks or names_ranks) and max(ranks) - min(ranks) < len(ranks)):
        return save
    problems = list(save.problems)
    problems[lacks[-1]] = Problem("missing_file", f"{problems[lacks[-1]].message}. {_HINT}")
    return save._replace(problems=tuple(problems))


def lacking_other_hosts(
    save: Checkpoint, siblings: Sequence[Checkpoint], hosts: int, ranks: int
) -> Checkpoint:
    """For a job of that size. Files of `torch.save` do not tell how many ranks there should be."""
    alike = [s for s in siblings if (s.family, s.step) == (save.family, save.step)]
    counts = uncounted(
        f.path for s in (alike if save.rank is not None else [save]) for f in s.files
    )
    most = max(counts.values(), default=0)
    if save.problems or most < 2 or not ranks // hosts <= most < ranks:
        return save
    cause = f"it has {most} ranks, but the job has {ranks} on {hosts} hosts. {_HINT}"
    return save._replace(problems=(Problem("missing_file", cause),))


def _without_other_ranks(save: Checkpoint, siblings: Sequence[Checkpoint]) -> Checkpoint:
    others = (each.rank for each in siblings if each.family == save.family)
    if not save.rank:
        return save._replace(resumable=None) if save.resumable and not any(others) else save
    seen = {save.rank}
    for rank in others:
        seen.add(rank or 0)
        if 0 in seen:
            return save
    return _without_rank_0(save, seen)


def _without_rank_0(save: Checkpoint, ranks: Collection[int]) -> Checkpoint:
    if 0 in ranks or (1 in ranks and 2 in ranks):  # some scripts count from 1
        return save
    if all(rank > 2 and rank.bit_count() == 1 for rank in ranks):  # as likely a matrix's rank
        return save._replace(resumable=None) if save.resumable else save
    problem = Problem("missing_file", f"missing rank 0 beside rank {min(ranks)}. {_HINT}")
    return save._replace(problems=(*save.problems, problem))
