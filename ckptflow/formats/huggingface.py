"""Hugging Face: Trainer checkpoints, Accelerate's save_state folders and saved models."""

import math
import posixpath
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

from ckptflow.formats import deepspeed, generic
from ckptflow.formats.base import Evidence, Format, Layout, Verdict
from ckptflow.formats.common import numbered
from ckptflow.formats.common.damage import missing
from ckptflow.formats.common.decoding import as_count, as_dict, as_name, as_number, escape_non_utf8
from ckptflow.formats.common.draft import RunDraft
from ckptflow.formats.common.folders import Folder
from ckptflow.formats.common.names import final_name
from ckptflow.formats.common.reader import Reader
from ckptflow.formats.common.roles import role_of, without_training_state
from ckptflow.formats.containers.any_file import pickled_fields
from ckptflow.formats.containers.pickles import fields_of
from ckptflow.model.checkpoints import FINAL_MODEL, Checkpoint, FileEntry, Mode, Problem, Role
from ckptflow.text import some

NAME = "huggingface"
STATE = "trainer_state.json"
_ARGUMENTS = "training_args.bin"
_TRAINER_FOLDER = r"checkpoint-\d+"
_TRAINER_SERIES = "checkpoint-{step}"
_WEIGHTS = (
    r"(?:(?:(?:diffusion_)?pytorch_model|adapter_model|pytorch_lora_weights)(?:_fsdp|_\d+)?"
    r"(?:\.\w+)?(?:-\d+-of-\d+)?\.(?:safetensors|bin)|model(?:\.\w+)?(?:-\d+-of-\d+)?\.safetensors"
    r"|tf_model(?:-\d+-of-\d+)?\.h5|flax_model(?:-\d+-of-\d+)?\.msgpack)(?:\.index\.json)?"
)
_TRAINER_RNG = ("rng_state.pth", "rng_state_0.pth", "rng_state_1.pth")
_ACCELERATE_RNG = ("random_states_0.pkl", "random_states_1.pkl")
_NOT_METRICS = ("step", "epoch", "total_flos", "num_input_tokens_seen")


def recognise(folder: Folder) -> Evidence:
    files = folder.files
    if STATE in files and ("scheduler.pt" in files or "optimizer.pt" in files):
        return Evidence.TRAINING_STATE
    if any(name in files for name in (*_TRAINER_RNG, *_ACCELERATE_RNG)):
        has_more = STATE in files or _ARGUMENTS in files or "optimizer.bin" in files
        if has_more or folder.subfolders or _weights_in(files):
            return Evidence.TRAINING_STATE
    if STATE in files or _ARGUMENTS in files or "model_index.json" in files or _weights_in(files):
        return Evidence.WEIGHTS
    if is_trainers_name(final_name(folder.name)):
        # What a Trainer has written by the time that it gets to the weights.
        has_begun = any(role_of(name) == "config" for name in files)
        has_other_weights = any(generic.role_of(name) == "weights" for name in files)
        has_parts = "pytorch_model_fsdp_0" in folder.subfolders or (folder.listed and has_begun)
        if (has_begun and not has_other_weights) or has_parts:
            return Evidence.WEIGHTS
    return Evidence.NONE


def _weights_in(names: Collection[str]) -> list[str]:
    return [n for n in names if ("model" in n or "lora" in n) and re.fullmatch(_WEIGHTS, n)]


def is_trainers_name(name: str) -> bool:
    return bool(re.fullmatch(_TRAINER_FOLDER, name))


def is_scripted(paths: Iterable[str]) -> bool:
    """Whether none of these files is one that the Trainer or Accelerate adds to a model."""
    marks = (STATE, _ARGUMENTS, *_TRAINER_RNG, *_ACCELERATE_RNG)
    return not any(path.rpartition("/")[2] in marks for path in paths)


def check_layout(layout: Layout) -> Verdict:
    paths = set(layout.paths)
    optimizers = [path for path in paths if role_of(path) == "optimizer"]
    tags = deepspeed.tags_in(layout.paths)
    if layout.listed:
        return Verdict(resumable=True if optimizers else None)

    has_random_states = any(path.startswith("random_states_") for path in paths)
    has_trainers_files = STATE in paths or _ARGUMENTS in paths
    is_accelerate = not has_trainers_files and ("optimizer.bin" in paths or has_random_states)
    is_trainer = not is_accelerate and (
        STATE in paths or layout.series == _TRAINER_SERIES or any(n in paths for n in _TRAINER_RNG)
    )
    # DeepSpeed's ZeRO-3 leaves the model in pieces unless it is told to gather it.
    is_partitioned = any(not tag.model_ranks for tag in tags) or (bool(tags) and not is_trainer)
    problems = list(_model_problems(paths, needs_weights=not is_partitioned))
    if is_trainer and STATE not in paths:
        problems.append(missing([STATE], "the Trainer writes it last, so the save did not finish"))
    if is_trainer and tags and deepspeed.POINTER not in paths:
        problems.append(missing([deepspeed.POINTER], "DeepSpeed needs it to find its tag folder"))
    if is_trainer and not tags and deepspeed.POINTER in paths:
        problems.append(missing(["global_step*/"], f"`{deepspeed.POINTER}` is there without it"))
    if is_accelerate and not has_random_states:
        problems.append(missing([_ACCELERATE_RNG[0]], "Accelerate writes it last"))

    resumable: bool | None
    if tags:
        resumable = None  # for DeepSpeed to say
    elif is_trainer:
        resumable = bool(optimizers) and "scheduler.pt" in paths
    else:
        # A script's own loop may keep its optimizer in a file of any name.
        has_unknown_state = any(path.endswith((".pt", ".pth", ".distcp")) for path in paths)
        resumable = True if optimizers else None if has_unknown_state else False
    written_last = _ACCELERATE_RNG[0] if is_accelerate else STATE if is_trainer else None
    return Verdict(problems, resumable, written_last=written_last)


def _model_problems(paths: set[str], *, needs_weights: bool) -> Iterator[Problem]:
    no_model = (".json", "model_states.pt")
    weights = [path for path in paths if role_of(path) == "weights" and not path.endswith(no_model)]
    if needs_weights and not weights:
        index = min((path for path in paths if path.endswith(".index.json")), default=None)
        name = "adapter_model" if "adapter_config.json" in paths else "model"
        lacking = f"the shards of {index}" if index else f"{name}.safetensors"
        yield missing([lacking], "no weights are there")
    shards = (name for name in _weights_in(weights) if re.search(r"model-\d+-of-\d+\.\w+$", name))
    indexes = {re.sub(r"-\d+-of-\d+", "", name) + ".index.json" for name in shards}
    if absent := sorted(indexes - paths):
        yield missing(absent, "the shards cannot be loaded without their index")
    if any(p.startswith("adapter_model.") for p in weights) and "adapter_config.json" not in paths:
        yield missing(["adapter_config.json"], "the adapter cannot be loaded without it")


def claim(draft: RunDraft) -> None:
    """The final model at a run's root, without the logs and the checkpoints around it."""
    files = draft.unclaimed_files
    weights = _weights_in(files)
    is_pipeline = "model_index.json" in files
    has_lost_weights = (
        _ARGUMENTS in files
        and not files.isdisjoint(("config.json", "adapter_config.json"))
        and not any(role_of(name) == "weights" for name in files)
        and deepspeed.POINTER not in draft.folder.files
        and not draft.folder.listed
    )
    if not (weights or is_pipeline or has_lost_weights):
        return
    if any(save.name == FINAL_MODEL for save in draft.checkpoints):
        return
    roles: dict[str, Role] = dict.fromkeys(weights, "weights")
    roles.update({n: role for n in files if (role := role_of(n)) in ("config", "tokenizer")})
    if {"README.md", "adapter_config.json"} <= files:
        roles["README.md"] = "other"  # PEFT writes the model card along with the adapter

    parts = []
    for name, child in list(draft.unclaimed_folders.items()):
        is_module = "modules.json" in files and re.fullmatch(r"\d+_[A-Z]\w+", name)
        is_component = is_pipeline and any(n.endswith("config.json") for n in child.files)
        if (is_module or is_component) and not child.subfolders:
            del draft.unclaimed_folders[name]
            parts += [child.entry(n, role_of(n), f"{name}/{n}") for n in child.files]
    entries = tuple(part for part in parts if part)
    paths = {*roles, *(entry.path for entry in entries)}
    problems = list(numbered.shard_problems(sorted(paths)))
    if not draft.folder.listed:
        problems += _model_problems(paths, needs_weights=True)
    save = Checkpoint(FINAL_MODEL, NAME, FINAL_MODEL, files=entries, problems=tuple(problems))
    draft.add(save._replace(resumable=False), roles)


def inspect(reader: Reader, save: Checkpoint) -> Checkpoint:
    if save.is_folder and numbered.rank_sets(reader.files):
        arguments = pickled_fields(reader, _ARGUMENTS) or {}
        processes = as_count(fields_of(arguments.get("distributed_state")).get("num_processes"))
        if processes and processes > (save.world_size or 0):
            save = save._replace(world_size=processes)
    elif "rng_state.pth" in reader.files:
        save = save._replace(world_size=save.world_size or 1)

    state = reader.json_object(STATE)
    if state is None:
        return save
    step = as_count(state.get("global_step"))
    if step is None:
        reader.report(Problem("corrupt", f"{STATE}: it has no valid global_step"))
        return save
    history = state.get("log_history")
    entries = [as_dict(entry) for entry in history] if isinstance(history, list) else []
    since = _previous_save(step, as_count(state.get("save_steps")), reader.previous_step)
    reader.notes += _nonfinite_notes(entries, since, step)
    epoch = as_number(state.get("epoch"))
    metrics = _metrics_at(entries, step)
    return save._replace(
        step=step,
        step_kind="step",
        epoch=epoch if epoch is not None and math.isfinite(epoch) else None,
        metrics=tuple(metrics.items()),
        modes=tuple(each for each in _modes(reader, state, entries) if each[0] in metrics),
        best=as_name(state.get("best_model_checkpoint")),
        final_step=_final_step(state, step),
    )


def look_again(reader: Reader, save: Checkpoint) -> Checkpoint:
    """Earlier releases took any stop for the end of training."""
    is_last = save.step is not None and save.step == save.final_step
    state = reader.json_object(STATE) if is_last else None
    return save._replace(final_step=_final_step(state, save.step or 0)) if state else save


def _final_step(state: dict[str, Any], step: int) -> int | None:
    """A preemption sets the Trainer's stop flag too. Only spent patience says that it is done."""
    callback = as_dict(as_dict(state.get("stateful_callbacks")).get("EarlyStoppingCallback"))
    patience = as_count(as_dict(callback.get("args")).get("early_stopping_patience"))
    waited = as_count(as_dict(callback.get("attributes")).get("early_stopping_patience_counter"))
    has_stopped_early = patience and (waited or 0) >= patience
    return step if has_stopped_early else as_count(state.get("max_steps")) or None


def _modes(
    reader: Reader, state: dict[str, Any], entries: list[dict[str, Any]]
) -> list[tuple[str, Mode]]:
    """From the Trainer's arguments. Without them, the one metric that has its best value tells."""
    if (best := as_number(state.get("best_metric"))) is None:
        return []
    match pickled_fields(reader, _ARGUMENTS):
        case {"metric_for_best_model": str(name), "greater_is_better": bool(is_high)}:
            return [(f"eval_{name.removeprefix('eval_')}", "max" if is_high else "min")]
    logged: dict[str, set[float]] = {}
    for entry in (each for each in entries if each.get("step")):  # step 0 is never the best
        for name, value in _numbers_in(entry):
            if name.startswith("eval_") and math.isfinite(value):
                logged.setdefault(name, set()).add(value)
    match [(name, values) for name, values in logged.items() if best in values]:
        case [(name, values)] if len(values) > 1 and best in (min(values), max(values)):
            return [(name, "min" if best == min(values) else "max")]
    return []


def _numbers_in(entry: dict[str, Any]) -> Iterator[tuple[str, float]]:
    for key, value in entry.items():
        if isinstance(value, str) and value.lower() in ("nan", "inf", "-inf", "infinity"):
            value = float(value)
        if key not in _NOT_METRICS and (number := as_number(value)) is not None:
            yield escape_non_utf8(key), number


def _metrics_at(entries: list[dict[str, Any]], step: int) -> dict[str, float]:
    """What was measured at this step, and the last training loss before it."""
    metrics: dict[str, float] = {}
    for entry in entries:
        logged_at = as_count(entry.get("step"))
        if logged_at == step:
            metrics.update(_numbers_in(entry))
        elif logged_at is not None and logged_at < step and "loss" in entry:
            metrics.update(_numbers_in({"loss": entry["loss"]}))
    return metrics


def _previous_save(step: int, save_steps: int | None, on_disk: Callable[[], int | None]) -> int:
    """The state does not list the saves, and `save_steps` is set even when saving by epoch."""
    by_stride = (step - 1) // save_steps * save_steps if save_steps and step else 0
    if save_steps and step % save_steps == 0:
        return by_stride
    return on_disk() or by_stride


def _nonfinite_notes(entries: list[dict[str, Any]], since: int, step: int) -> Iterator[Problem]:
    found = [
        f"{key} is {value} at step {logged_at}"
        for entry in entries
        if since < (logged_at := as_count(entry.get("step")) or 0) <= step
        for key, value in _numbers_in(entry)
        if not math.isfinite(value)
    ]
    if found:
        yield Problem("nonfinite_metric", f"{STATE}: {some(found)}")


_MOST_STATE = 16  # bytes for each byte of the model. With Adam and 16-bit weights it is 6.


def _weights_only(save: Checkpoint) -> tuple[FileEntry, ...] | None:
    """DeepSpeed's tag folder is not needed where the Trainer has written the model out as well."""
    in_tag = deepspeed.model_states(save)
    if not 0 < len(in_tag) < sum(file.role == "weights" for file in save.files):
        return None
    pointer = posixpath.join(save.name, deepspeed.POINTER).removeprefix("./")
    tag = f"{posixpath.dirname(in_tag[0])}/"
    rest = without_training_state(f for f in save.files if not f.path.startswith((tag, pointer)))
    # Under ZeRO-3, a model that was not gathered is written out with empty tensors.
    written = sum(f.size or 0 for f in rest if f.role == "weights")
    sharded = sum(f.size or 0 for f in save.files if f.role == "optimizer")
    return None if deepspeed.is_stage_3(save) and written * _MOST_STATE < sharded else rest


FORMAT = Format(
    NAME,
    inspect,
    recognise,
    check_layout,
    claim,
    saves_per_rank=False,
    folder_pattern=_TRAINER_FOLDER,
    any_prefix=False,
    metrics_log=STATE,
    look_again=look_again,
    weights_only=_weights_only,
)
