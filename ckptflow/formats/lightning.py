"""Lightning: a .ckpt file, or a .ckpt folder under the DeepSpeed and FSDP strategies."""

import re
from functools import partial
from typing import Any

from ckptflow.formats import dcp, deepspeed
from ckptflow.formats.base import Evidence, Format, Layout, Verdict
from ckptflow.formats.common.damage import missing
from ckptflow.formats.common.decoding import as_name, base_name, escape_non_utf8
from ckptflow.formats.common.draft import RunDraft
from ckptflow.formats.common.folders import Folder
from ckptflow.formats.common.loose_files import without_text
from ckptflow.formats.common.names import parse_name
from ckptflow.formats.common.reader import Reader
from ckptflow.formats.containers.any_file import check_file
from ckptflow.formats.containers.pickles import fields_of
from ckptflow.formats.containers.state_keys import Facts, read_facts
from ckptflow.formats.containers.torch_file import Content
from ckptflow.model.checkpoints import Checkpoint, Mode

NAME = "lightning"
_SHARDED_STATE = "meta.pt"


def claim(draft: RunDraft) -> None:
    names = [name for name in draft.unclaimed_files if name.endswith(".ckpt") and name[0] != "."]
    for name in without_text(draft, names):
        draft.add(parse_name(name).as_save(name, NAME), {name: "weights"})


def recognise(folder: Folder) -> Evidence:
    if folder.name.endswith(".ckpt") and (
        _SHARDED_STATE in folder.files or dcp.recognise(folder) or deepspeed.recognise(folder)
    ):
        return Evidence.CERTAIN
    return Evidence.NONE


def check_layout(layout: Layout) -> Verdict:
    if layout.listed:
        return Verdict()
    is_deepspeed = any("/" in path for path in layout.paths) and deepspeed.tags_in(layout.paths)
    last = deepspeed.POINTER if is_deepspeed else _SHARDED_STATE
    if last not in layout.paths:
        return Verdict([missing([last], "it is written last, so the save did not finish")])
    if len(layout.paths) == 1:
        return Verdict([missing(["*.distcp"], "no weights are there")])
    return Verdict(written_last=last)


def inspect(reader: Reader, save: Checkpoint) -> Checkpoint:
    read = partial(_read_facts, name=base_name(save.name))
    if not save.is_folder:
        facts = check_file(reader, save.name, read)
        return facts.applied_to(save) if facts else save
    states = [path for tag in deepspeed.tags_in(reader.files) for path in tag.engine_states]
    states += [path for path in reader.files if path.endswith((_SHARDED_STATE, "common.pt"))]
    facts = check_file(reader, states[0], read) if states else None
    # The optimizer lies in the shards, whose own format has judged it.
    return facts._replace(resumable=None).applied_to(save) if facts else save


def _read_facts(content: Content, *, name: str) -> Facts:
    facts = read_facts(content)
    state = fields_of(content.value)
    if "pytorch-lightning_version" not in state:
        return facts
    metrics = dict(facts.metrics)
    modes: dict[str, Mode] = {}
    best = None
    for key, value in fields_of(state.get("callbacks")).items():
        callback = fields_of(value)
        # The key of a callback's state spells out the arguments that tell it from others.
        if said := re.search(r"'monitor': '([^']+)', 'mode': '(min|max)'", str(key)):
            modes[escape_non_utf8(said[1])] = "min" if said[2] == "min" else "max"
        if isinstance(monitor := callback.get("monitor"), str):
            if (score := content.number(_own_score(callback, name, facts))) is not None:
                metrics[escape_non_utf8(monitor)] = score
            best = best or as_name(callback.get("best_model_path"))
    resumable = bool(state.get("optimizer_states"))
    return facts._replace(
        resumable=resumable,
        metrics=tuple(metrics.items()),
        best=best,
        modes=tuple((name, modes[name]) for name in metrics if name in modes),
    )


def _own_score(callback: dict[Any, Any], name: str, facts: Facts) -> object:
    """`current_score` is that of the last save to enter the top k, which may be an earlier one."""
    kept = {
        base_name(path): score
        for path, score in fields_of(callback.get("best_k_models")).items()
        if isinstance(path, str)
    }
    is_of_this_step = name in kept or any(
        other.step == (facts.epoch if other.step_kind == "epoch" else facts.step)
        for other in map(parse_name, kept)
        if other.step_kind != "unknown"
    )
    if is_of_this_step or "best_k_models" not in callback:
        return callback.get("current_score")
    return None


FORMAT = Format(NAME, inspect, recognise, check_layout, claim, folder_pattern=r".+\.ckpt")
