"""Flax before Orbax: one MessagePack file per save, called `checkpoint_N`."""

import re
from typing import BinaryIO

from ckptflow.formats.base import Format
from ckptflow.formats.common.damage import corrupt
from ckptflow.formats.common.draft import RunDraft
from ckptflow.formats.common.loose_files import likely_checkpoints, without_text
from ckptflow.formats.common.names import parse_name
from ckptflow.formats.common.reader import Reader
from ckptflow.formats.containers.any_file import check_file
from ckptflow.formats.containers.msgpack import check_msgpack, is_msgpack_map
from ckptflow.model.checkpoints import Checkpoint

NAME = "flax"


def claim(draft: RunDraft) -> None:
    names = [name for name in draft.unclaimed_files if re.fullmatch(r"checkpoint_\d+", name)]
    for name in without_text(draft, names) + likely_checkpoints(draft, (".msgpack",)):
        draft.add(parse_name(name, "step").as_save(name, NAME), {name: "weights"})


def inspect(reader: Reader, save: Checkpoint) -> Checkpoint:
    def check(file: BinaryIO, size: int) -> set[bytes]:
        head = file.read(4096)
        if not any(head):
            raise corrupt("it begins with nothing but zeros: its content was never written")
        return check_msgpack(file, size) if is_msgpack_map(head) else set()

    keys = reader.read(save.name, check)
    if not keys:
        check_file(reader, save.name)  # other libraries use the same name
        return save
    return save._replace(resumable=not keys.isdisjoint((b"opt_state", b"optimizer")) or None)


FORMAT = Format(NAME, inspect, claim=claim)
