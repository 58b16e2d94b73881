"""DeepSpeed: a tag folder of per-rank files, alone or inside another trainer's checkpoint."""

import posixpath
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from ckptflow.formats.base import Evidence, Format, Layout, PointerRule, Verdict
from ckptflow.formats.common import numbered
from ckptflow.formats.common.damage import holes, missing, missing_numbers
from ckptflow.formats.common.decoding import as_count
from ckptflow.formats.common.draft import MAX_POINTER_BYTES, RunDraft, parse_pointer
from ckptflow.formats.common.folders import Folder
from ckptflow.formats.common.names import is_save_name
from ckptflow.formats.common.reader import Reader
from ckptflow.formats.containers.any_file import pickled_fields
from ckptflow.formats.containers.pickles import fields_of
from ckptflow.model.checkpoints import FINAL_MODEL, Checkpoint, FileEntry, Pointer, Problem
from ckptflow.text import some

NAME = "deepspeed"
POINTER = "latest"
_STATES = "model_states.pt"
_SUFFIXES = (_STATES, "optim_states.pt")
_ZERO = r"((?:bf16_|fp16_)?zero_pp_rank_)(\d{1,6})_mp_rank_(\d{1,4})(_?(?:optim|model)_states\.pt)"
_MODEL = r"mp_rank_(\d{1,4})_model_states\.pt"
_LAYER = r"(layer_\d+-model_)(\d{1,4})-model_states\.pt"
_EXPERT = r"(layer_\d+_expert_)(\d{1,5})(_mp_rank_\d+_model_states\.pt)"


class Tag:
    """The files of one tag folder, by rank."""

    def __init__(self, folder: str) -> None:
        self.folder = folder  # with its slash, or empty
        self.zero: dict[tuple[str, str], set[tuple[int, int]]] = {}  # -> (data, model) ranks
        self.model_ranks: set[int] = set()
        self.layers: dict[str, set[int]] = {}
        self.experts: dict[tuple[str, str], set[int]] = {}
        self.engine_states: list[str] = []

    def add(self, name: str) -> None:
        if zero := re.fullmatch(_ZERO, name):
            self.zero.setdefault((zero[1], zero[4]), set()).add((int(zero[2]), int(zero[3])))
            if "model" in zero[4]:
                self.engine_states.append(self.folder + name)
        elif model := re.fullmatch(_MODEL, name):
            self.model_ranks.add(int(model[1]))
            self.engine_states.append(self.folder + name)
        elif layer := re.fullmatch(_LAYER, name):
            self.layers.setdefault(layer[1], set()).add(int(layer[2]))
        elif expert := re.fullmatch(_EXPERT, name):
            self.experts.setdefault((expert[1], expert[3]), set()).add(int(expert[2]))

    @property
    def has_optimizer(self) -> bool:
        return any("optim" in tail for _, tail in self.zero)

    @property
    def data_parallel(self) -> int:
        return max((data for ranks in self.zero.values() for data, _ in ranks), default=-1) + 1

    @property
    def model_parallel(self) -> int:
        in_zero = (model for ranks in self.zero.values() for _, model in ranks)
        return max((0, *self.model_ranks, *in_zero)) + 1

    def holes(self, data_parallel: int, model_parallel: int) -> Iterator[Problem]:
        model_parallel = min(model_parallel, 10_000)
        for (head, tail), ranks in self.zero.items():
            for model in range(model_parallel):
                if absent := holes((d for d, m in ranks if m == model), data_parallel):
                    names = [f"{self.folder}{head}{d}_mp_rank_{model:02d}{tail}" for d in absent]
                    yield missing_numbers("rank", absent, data_parallel, names)
                    break
        if self.model_ranks and (absent := holes(self.model_ranks, model_parallel)):
            names = [f"{self.folder}mp_rank_{rank:02d}_model_states.pt" for rank in absent]
            yield missing_numbers("model-parallel rank", absent, model_parallel, names)
        # Layers without parameters write no file, but each that does writes one for every slice.
        slices = max((max(ranks) + 1 for ranks in self.layers.values()), default=0)
        if names := [
            f"{self.folder}{head}{rank:02d}-model_states.pt"
            for head, ranks in self.layers.items()
            for rank in holes(ranks, slices)
        ]:
            yield missing(names, f"other layers have {slices} slices")
        if names := [
            f"{self.folder}{head}{expert}{tail}"
            for (head, tail), experts in self.experts.items()
            for expert in holes(experts, max(experts) + 1)
        ]:
            yield missing(names, "experts are numbered from 0 without a hole")

    def last_experts_missing(self, counts: Sequence[int | None]) -> list[str]:
        """`counts` has one number for each MoE layer, or one for all."""
        layers = sorted({head for head, _ in self.experts}, key=lambda h: int(h.split("_")[1]))
        if len(counts) != len(layers):
            counts = [counts[0]] * len(layers) if len(set(counts)) == 1 else []
        count_of = dict(zip(layers, counts, strict=False))
        return [
            f"{self.folder}{head}{expert}{tail}"
            for (head, tail), experts in self.experts.items()
            for expert in range(max(experts) + 1, min(count_of.get(head) or 0, 100_000))
        ]


def tags_in(paths: Iterable[str]) -> list[Tag]:
    tags: dict[str, Tag] = {}
    for path in paths:
        if path.endswith(_SUFFIXES):
            cut = path.rfind("/") + 1
            tags.setdefault(path[:cut], Tag(path[:cut])).add(path[cut:])
    return [tag for tag in tags.values() if tag.zero or tag.model_ranks or tag.layers]


def is_tag_folder(folder: Folder) -> bool:
    return bool(tags_in(folder.files))


def recognise(folder: Folder) -> Evidence:
    if is_tag_folder(folder):
        return Evidence.CERTAIN
    tags = sum(map(is_tag_folder, folder.subfolders.values())) if is_save_name(folder.name) else 0
    return Evidence.WEIGHTS if tags == 1 else Evidence.NONE


def check_layout(layout: Layout) -> Verdict:
    tags = tags_in(layout.paths)
    problems: list[Problem] = []
    world_size = None
    for tag in tags:
        processes = numbered.count_ranks(layout.paths) or 0
        data_parallel = max(tag.data_parallel, processes // tag.model_parallel)
        problems += tag.holes(data_parallel, tag.model_parallel)
        if not tag.engine_states and not layout.listed:
            problems.append(missing([f"{tag.folder}*_model_states.pt"], "no model state is there"))
        world_size = data_parallel * tag.model_parallel or None
    return Verdict(problems, any(tag.has_optimizer for tag in tags) or None, world_size)


def claim(draft: RunDraft) -> None:
    if POINTER not in draft.unclaimed_files:
        return
    is_ours = any(save.format == NAME for save in draft.checkpoints)
    if is_ours or draft.folder.peek(POINTER, 11) == b"global_step":
        if target := draft.take_pointer_file(POINTER):
            draft.pointers.append(Pointer(POINTER, target))
        if "latest_universal" in draft.unclaimed_files:
            draft.take_state_file("latest_universal")


def inspect(reader: Reader, save: Checkpoint) -> Checkpoint:
    tags = tags_in(reader.files)
    if any(tag.folder for tag in tags) or save.format == "huggingface":
        _check_inner_pointer(reader)
    for tag in (tag for tag in tags if tag.engine_states):
        if (engine := pickled_fields(reader, tag.engine_states[0])) is not None:
            save = _inspect_tag(reader, save, tag, engine)
    return save


def _check_inner_pointer(reader: Reader) -> None:
    target = reader.read(POINTER, lambda file, _: parse_pointer(file.read(MAX_POINTER_BYTES)))
    if target and not any(path.startswith(f"{target}/") for path in reader.files):
        reader.report(missing([f"{target}/"], f"the file `{POINTER}` names this folder"))


def _inspect_tag(reader: Reader, save: Checkpoint, tag: Tag, engine: dict[str, Any]) -> Checkpoint:
    """The names cannot show that the last ranks are missing; the engine's own count does."""
    zero = fields_of(fields_of(engine.get("ds_config")).get("zero_optimization"))
    data_parallel = as_count(engine.get("dp_world_size")) or tag.data_parallel
    model_parallel = max(as_count(engine.get("mp_world_size")) or 1, tag.model_parallel)
    # Under MiCS only the first group of ranks writes.
    group = min(as_count(zero.get("mics_shard_size")) or data_parallel, data_parallel)
    writers = max(group, tag.data_parallel)
    reader.report(*tag.holes(min(writers, data_parallel), model_parallel))
    experts = engine.get("num_experts")
    counts = list(map(as_count, experts)) if isinstance(experts, list) else []
    if names := tag.last_experts_missing(counts):
        reader.report(missing(names, "the model's state counts more experts"))
    if tag.data_parallel > data_parallel:
        surplus = some(range(data_parallel, tag.data_parallel))
        cause = f"saved by {data_parallel} ranks, but files of rank {surplus} are there too"
        reader.report(Problem("corrupt", f"{cause}; another job has saved under the same tag"))
    if (stage := as_count(zero.get("stage"))) and not tag.has_optimizer:
        names = [f"{tag.folder}*zero_pp_rank_*_optim_states.pt"]
        reader.report(missing(names, f"ZeRO stage {stage} writes one for each rank"))

    resumable = (
        tag.has_optimizer
        or engine.get("optimizer") is not None
        or any(file.role == "optimizer" for file in reader.files.values())
    )
    if "trainer_state.json" in reader.files and engine.get("lr_scheduler", ...) is None:
        resumable &= "scheduler.pt" in reader.files
    step = as_count(engine.get("global_steps"))
    if save.format == NAME and step and save.name != FINAL_MODEL:
        # A loop that steps the optimizer itself leaves the engine's counter at 0.
        save = save._replace(step=step, step_kind="step")
    return save._replace(resumable=resumable, world_size=data_parallel * model_parallel or None)


def model_states(save: Checkpoint) -> list[str]:
    return [f.path for f in save.files if f.role == "weights" and f.path.endswith(_STATES)]


def is_stage_3(save: Checkpoint) -> bool:
    return any("zero_pp_rank" in path for path in model_states(save))


def _weights_only(save: Checkpoint) -> tuple[FileEntry, ...] | None:
    """ZeRO-3 keeps the parameters in its optimizer files."""
    return save.files if is_stage_3(save) else None


FORMAT = Format(
    NAME,
    inspect,
    recognise,
    check_layout,
    claim,
    nests=True,
    folder_pattern=r"global_step\d+",
    inner_folders=("global_step",),
    pointer=PointerRule(
        POINTER, lambda save, _: posixpath.basename(save.name).encode(errors="surrogateescape")
    ),
    weights_only=_weights_only,
)
