"""What the keys of a saved dictionary tell: step, epoch, metrics, and whether it can resume."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from ckptflow.formats.common import hints
from ckptflow.formats.common.decoding import as_count, escape_non_utf8
from ckptflow.formats.common.reader import Reader, read_json
from ckptflow.formats.containers.pickles import Call, fields_of
from ckptflow.formats.containers.torch_file import Content
from ckptflow.model.checkpoints import FINAL_MODEL, Checkpoint, Mode

OPTIMIZER_KEY = r"(?i)optim|(?<![a-z])opt(?:_state|[_.]?[gd])?(?![a-z_])|exp_avg|param_groups"
_STEP_KEYS = (
    *("global_step", "global_steps", "step", "steps", "iteration", "iter_num", "iter"),
    *("num_updates", "train_step"),
)
_METRIC_KEY = r"(?i)(?:^|[_/])(?:loss|acc\d?|accuracy|metric|score|fitness|prec1|m?iou|map|ppl)$"
_WEIGHTS_KEYS = ("model", "state_dict", "model_state_dict", "module", "net", "ema", "params")


class Facts(NamedTuple):
    step: int | None = None
    epoch: int | None = None
    resumable: bool | None = None
    metrics: tuple[tuple[str, float], ...] = ()
    best: str | None = None
    modes: tuple[tuple[str, Mode], ...] = ()

    def applied_to(self, save: Checkpoint) -> Checkpoint:
        """What a file holds outranks what its name says."""
        if self.epoch is not None:
            save = save._replace(epoch=float(self.epoch))
            # Scripts differ on whether epochs count from 0, so a number in the name stays.
            if save.step is None:
                save = save._replace(step=self.epoch, step_kind="epoch")
            elif save.step_kind == "unknown" and abs(save.step - self.epoch) <= 1:
                save = save._replace(step_kind="epoch")
        if self.step is not None and save.name != FINAL_MODEL:
            save = save._replace(step=self.step, step_kind="step")
        # The name's figure is a rounded copy of the one inside.
        named = [item for item in save.metrics if item[0] != "score" or not self.metrics]
        return save._replace(
            resumable=self.resumable if save.resumable is None else save.resumable,
            metrics=tuple(dict([*named, *self.metrics]).items()),
            best=self.best,
            modes=self.modes,
        )


def is_parameter_name(key: str) -> bool:
    endings = "weight|bias|running_mean|running_var|num_batches_tracked|_extra_state|freqs_cis"
    return bool(re.search(rf"(?:{endings}|lora_[ab])(?:/shard_.*)?$|^model[./]", key))


def read_facts(content: Content) -> Facts:
    if isinstance(content.value, Call):
        return Facts()  # a whole object: it may carry its optimizer anywhere
    state = fields_of(content.value)
    counters = {**fields_of(state.get("meta")), **state}  # MMEngine keeps them under `meta`
    steps = (as_count(content.number(counters.get(key))) for key in _STEP_KEYS)
    metrics = [
        (escape_non_utf8(key), number)
        for key, value in state.items()
        if isinstance(key, str)
        and re.search(_METRIC_KEY, key)
        and (number := content.number(value)) is not None
        # A record that has not been set yet starts at infinity.
        and not (key.startswith(("best", "min", "max")) and abs(number) == float("inf"))
    ]
    return Facts(
        step=next((step for step in steps if step is not None), None),
        epoch=as_count(content.number(counters.get("epoch"))),
        resumable=_is_resumable(state),
        metrics=tuple(metrics),
    )


def facts_of_folder(reader: Reader, save: Checkpoint, models: Sequence[Facts | None]) -> Facts:
    """Which of several files speaks for a folder is the script's secret, so its name leads."""
    known = [facts for facts in models if facts]
    if len(models) == 1 and known:
        found = known[0]
        if found.resumable is False and _may_hold_more_state(reader):
            found = found._replace(resumable=None)
    else:
        found = Facts(resumable=any(facts.resumable for facts in known) or None)
        if not found.resumable and _is_an_export(reader):
            found = Facts(resumable=False)
    if save.step is not None or found.step is not None:
        return found
    described = (reader.read(path, read_json) for path in reader.files if _is_description(path))
    known += [read_facts(Content(each)) for each in described]
    return found._replace(
        step=next((facts.step for facts in known if facts.step is not None), None),
        epoch=next((facts.epoch for facts in known if facts.epoch is not None), None),
    )


def _is_an_export(reader: Reader) -> bool:
    """As `save_pretrained` leaves one: only tensors, and all of them beside a model's config."""
    return not _may_hold_more_state(reader) and all(
        path.endswith(".safetensors")
        and f"{path[: path.rfind('/') + 1]}config.json" in reader.files
        for path, file in reader.files.items()
        if file.role not in ("config", "tokenizer", "other")
    )


def _may_hold_more_state(reader: Reader) -> bool:
    names = (path for path, file in reader.files.items() if file.role == "other")
    return any(hints.is_container(name) and not hints.says_side_file(name) for name in names)


def _is_description(path: str) -> bool:
    return bool(re.fullmatch(r"(?:meta(?:data)?|(?:\w+_)?state|progress)\.json", path))


def _is_resumable(state: dict[Any, Any]) -> bool | None:
    if "param_groups" in state:
        return False  # an optimizer without its model
    keys = [key for key in state if isinstance(key, str)]
    optimizers = [state[key] for key in keys if re.search(OPTIMIZER_KEY, key)]
    if any(map(_has_content, optimizers)) or any(map(_holds_optimizer, state.values())):
        return True
    if any(value is None for value in optimizers) or _is_state_dict(state):
        return False  # Ultralytics strips a finished run by setting its optimizer to None
    return False if keys and all(key in _WEIGHTS_KEYS for key in keys) else None


def _has_content(value: object) -> bool:
    return (
        value is ... or isinstance(value, Call) or (isinstance(value, dict | list) and bool(value))
    )


def _holds_optimizer(value: object) -> bool:
    inner = value if isinstance(value, list | tuple) else [value, *fields_of(value).values()]
    return any("param_groups" in fields_of(item) for item in inner[:100])


def _is_state_dict(state: dict[Any, Any]) -> bool:
    """Whether every value is a tensor, and some are named like a module's parameters."""
    return all(
        value is ... or (isinstance(value, Call) and "_rebuild" in value.function)
        for value in state.values()
    ) and any(isinstance(key, str) and is_parameter_name(key) for key in state)
