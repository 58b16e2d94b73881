"""Saves of which each host writes a share: how one shows, and which files every host needs."""

import re
from collections.abc import Sequence

from ckptflow.formats import dcp, torch_save
from ckptflow.formats.common.reader import Reader
from ckptflow.model.saves import Problem, Save
from ckptflow.sources.base import FileSource

_OF_ONE_RANK = re.compile(
    r"__\d+(_\d+\.distcp|\.metadata)$|(?<!lora_)rank[-_=]?\d|(rng_state|random_states)_\d"
)
_RANK = re.compile(r"(?:/__|(?<!lora_)rank[-_=]?|rng_state_|random_states_)(\d{1,6})")
_HINT = "If each host has a disk of its own, this looks like one host's share, which needs --node"
# DeepSpeed's first data-parallel rank writes the model for the others too.
_OF_ALL_REPLICAS = re.compile(r"(^|/)(?!.*zero_pp_rank)[^/]*model_states\.pt$")


def needed_by_all(source: FileSource, root: str, save: Save) -> set[str]:
    if save.rank is not None:
        return set()
    reader = Reader(source, root, save, (), deep=False)
    inner = {p for p in reader.files if _OF_ALL_REPLICAS.search(p) or not _OF_ONE_RANK.search(p)}
    inner |= dcp.replicated_files(reader)
    return {file.path for path, file in reader.files.items() if path in inner}


def is_private(path: str) -> bool:
    """Named after a process of the whole job, so that no other host has a file of that name."""
    return _OF_ONE_RANK.search(path.replace("mp_rank", "")) is not None


def as_one_hosts_share(save: Save, siblings: Sequence[Save]) -> Save:
    """The save with what may be said of it if it is only what one host of several wrote."""
    if save.rank is not None:
        return _without_other_ranks(save, siblings) if save.format == torch_save.NAME else save
    if not save.is_folder:
        return save
    inner = (file.path.removeprefix(save.name) for file in save.files)
    ranks = {int(found[1]) for path in inner if (found := _RANK.search(path))}
    lacks = [index for index, (kind, _) in enumerate(save.problems) if kind == "missing_file"]
    if not lacks:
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


def _without_other_ranks(save: Save, siblings: Sequence[Save]) -> Save:
    others = (each.rank for each in siblings if each.family == save.family)
    if not save.rank:
        return save._replace(resumable=None) if save.resumable and not any(others) else save
    seen = {save.rank}
    for rank in others:
        seen.add(rank or 0)
        if 0 in seen or {1, 2} <= seen:  # some scripts count from 1
            return save
    problem = Problem("missing_file", f"missing rank 0 beside rank {save.rank}. {_HINT}")
    return save._replace(problems=(*save.problems, problem))
