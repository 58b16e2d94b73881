"""Which files of a save from several hosts each of them needs, whoever wrote them."""

import re

from ckptflow.formats import dcp
from ckptflow.formats.common.reader import Reader
from ckptflow.model.saves import Save
from ckptflow.sources.base import FileSource

_OF_ONE_RANK = re.compile(
    r"__\d+(_\d+\.distcp|\.metadata)$|(?<!lora_)rank[-_=]?\d|(rng_state|random_states)_\d"
)
# DeepSpeed's first data-parallel rank writes the model for the others too.
_OF_ALL_REPLICAS = re.compile(r"(^|/)(?!.*zero_pp_rank)[^/]*model_states\.pt$")


def needed_by_all(source: FileSource, root: str, save: Save) -> set[str]:
    if save.rank is not None:
        return set()
    reader = Reader(source, root, save, (), deep=False)
    inner = {p for p in reader.files if _OF_ALL_REPLICAS.search(p) or not _OF_ONE_RANK.search(p)}
    inner |= dcp.replicated_files(reader)
    return {file.path for path, file in reader.files.items() if path in inner}
