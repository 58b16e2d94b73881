"""Megatron-LM: `iter_N` folders of per-rank files or of a distributed checkpoint, and a tracker."""

import io
import posixpath
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice, product
from typing import BinaryIO

from ckptflow.formats.base import Evidence, Format, Layout, PointerRule, TimedSave, Verdict
from ckptflow.formats.common.damage import MAX_RANKS, MIB, DamageError, missing
from ckptflow.formats.common.decoding import as_count
from ckptflow.formats.common.draft import RunDraft
from ckptflow.formats.common.folders import Folder
from ckptflow.formats.common.reader import Reader
from ckptflow.formats.containers.any_file import check_file
from ckptflow.formats.containers.pickles import fields_of
from ckptflow.formats.containers.state_keys import Facts, read_facts
from ckptflow.formats.containers.torch_file import Content, read_zipped
from ckptflow.formats.containers.zips import open_zip
from ckptflow.model.checkpoints import Checkpoint, Pointer, PointerFile, Problem, StateFile

NAME = "megatron"
_TRACKER = "latest_checkpointed_iteration.txt"
_TRAIN_STATE = "latest_train_state.pt"
_RANK_FILE = (
    r"mp_rank_(\d{2,3}(?:_\d{3}){0,2})/((?:model_optim_rng|model_rng|distrib_optim|optim)\.pt)"
)
_RELEASE = "release"
_COMMON = "common.pt"
_COMMON_KEY = b"common_state/shard"  # in the metadata, where that file is among the others
_FOLDER = r"iter_\d{7}"


def recognise(folder: Folder) -> Evidence:
    is_ours = folder.name == _RELEASE or folder.name.startswith("iter_")
    has_ranks = any(
        name.startswith("mp_rank_")
        and not {"model_optim_rng.pt", "model_rng.pt"}.isdisjoint(rank.files)
        for name, rank in folder.subfolders.items()
    )
    has_index, has_description = (name in folder.files for name in (".metadata", "metadata.json"))
    if _COMMON in folder.files:
        is_distributed = is_ours or has_index or has_description
    elif has_description:  # any script may keep a file of that name
        is_named = has_index and re.fullmatch(_FOLDER, folder.name) is not None
        is_distributed = is_named or b"sharded_backend" in folder.peek("metadata.json", 4096)
    else:
        is_distributed = is_ours and has_index and _COMMON_KEY in folder.peek(".metadata", MIB)
    if has_ranks or is_distributed:
        return Evidence.CERTAIN if is_ours else Evidence.TRAINING_STATE
    return Evidence.NONE


def _rank_files(paths: Iterable[str]) -> dict[str, set[tuple[int, ...]]]:
    """For each file name, the tensor, pipeline and expert ranks that have it."""
    files: dict[str, set[tuple[int, ...]]] = {}
    for path in paths:
        if found := re.fullmatch(_RANK_FILE, path):
            files.setdefault(found[2], set()).add(tuple(map(int, found[1].split("_"))))
    return files


def _grid_problems(paths: Iterable[str], arguments: Mapping[str, int]) -> Iterator[Problem]:
    files = _rank_files(paths)
    ranks = {rank for present in files.values() for rank in present}
    tensor, pipeline, experts = (
        arguments.get(f"{axis}_model_parallel_size", 1) for axis in ("tensor", "pipeline", "expert")
    )
    axes = max(map(len, ranks), default=0)
    least = [tensor, *(size for size in (pipeline, experts) if size > 1)]
    has_expert_axis = experts > 1 and len(least) == axes
    least = least if has_expert_axis else [tensor, pipeline]
    sizes = [
        max([*least[axis : axis + 1], *(rank[axis] + 1 for rank in ranks if len(rank) > axis)])
        for axis in range(axes)
    ]
    expected = list(islice(product(*(range(min(size, 1000)) for size in sizes)), MAX_RANKS))
    if has_expert_axis:
        # Experts are spread over the same processes as the tensors, so not every pair occurs.
        split = arguments.get("expert_tensor_parallel_size", tensor)
        writers = range(min(max(tensor, split * experts), MAX_RANKS))
        pairs = {(rank % tensor, rank // split % experts) for rank in writers}
        expected = [rank for rank in expected if (rank[0], rank[-1]) in pairs]
    if files and "model_rng.pt" not in files:
        files.setdefault("model_optim_rng.pt", set())
    for name, present in files.items():
        if absent := [
            "_".join([f"mp_rank_{rank[0]:02d}", *(f"{part:03d}" for part in rank[1:])]) + f"/{name}"
            for rank in expected
            if rank not in present
        ]:
            yield missing(absent, f"the model is split over {' x '.join(map(str, sizes))} ranks")


def check_layout(layout: Layout) -> Verdict:
    if _rank_files(layout.paths):
        # On disk, only the arguments inside tell which ranks there should be.
        return Verdict(list(_grid_problems(layout.paths, {})) if layout.listed else [])
    return check_distributed(layout, "")


def check_distributed(layout: Layout, folder: str) -> Verdict:
    if layout.listed:
        return Verdict()
    needed = [f"{folder}metadata.json"]
    if not any(path == f"{folder}.metadata" or path.endswith(".distcp") for path in layout.paths):
        needed.insert(0, folder + _COMMON)
    problems = []
    if absent := [name for name in needed if name not in layout.paths]:
        problems.append(missing(absent, "a distributed checkpoint cannot be loaded without it"))
    if not any(path.endswith((".distcp", ".metadata", ".zarray")) for path in layout.paths):
        problems.append(missing([f"{folder}*.distcp"], "no weights are there"))
    return Verdict(problems, written_last=needed[-1])


def check_common_state(reader: Reader, folder: str) -> None:
    """It lies in common.pt or, since megatron-core 0.19, among the distributed files."""

    def is_named(file: BinaryIO, size: int) -> bool:
        data = b""
        while more := file.read(MIB):
            if _COMMON_KEY in (data := data[-32:] + more):
                return True
        return False

    if folder + _COMMON in reader.files:
        return
    # Releases that write the file also say how it is stored.
    backends = reader.json_object(f"{folder}metadata.json") or {}
    if "sharded_backend" in backends and "common_backend" not in backends:
        return
    if reader.read(f"{folder}.metadata", is_named) is False:
        cause = "a distributed checkpoint cannot be loaded without it"
        reader.report(missing([folder + _COMMON], cause))


def claim(draft: RunDraft) -> None:
    pointer = None
    if (text := draft.take_pointer_file(_TRACKER)) is not None:
        if text == _RELEASE:
            pointer = Pointer(_TRACKER, _RELEASE)
        elif re.fullmatch(r"[0-9]{1,18}", text):
            pointer = Pointer(_TRACKER, _folder_of(draft, int(text)))
        else:
            draft.refuse_state_file(_TRACKER, "its text is not a number or `release`")
    if _TRAIN_STATE in draft.unclaimed_files:
        draft.take_state_file(_TRAIN_STATE)
        if not draft.folder.listed and (step := _read_train_state(draft)) is not None:
            pointer = Pointer(_TRAIN_STATE, _folder_of(draft, step))  # it outranks the tracker
    if pointer:
        draft.pointers.append(pointer)


def _folder_of(draft: RunDraft, step: int) -> str:
    """verl keeps the same tracker for folders called `global_step_N`."""
    names = [f"iter_{step:07d}", f"global_step_{step}", f"global_step{step}"]
    return next((name for name in names if name in draft.folder.subfolders), names[0])


def _read_train_state(draft: RunDraft) -> int | None:
    try:
        with open_zip(io.BytesIO(draft.folder.read(_TRAIN_STATE, MIB)), deep=False) as archive:
            content = read_zipped(archive)
            return read_facts(content).step if content else None
    except DamageError as error:
        draft.refuse_state_file(_TRAIN_STATE, error.cause)
    except OSError as error:
        draft.refuse_state_file(_TRAIN_STATE, f"a zip member is damaged ({error})")
    return None


def _read_state(content: Content) -> tuple[Facts, dict[str, int]]:
    arguments = fields_of(fields_of(content.value).get("args"))
    counts = {
        key: int(value) for key, value in arguments.items() if value is True or as_count(value)
    }
    return read_facts(content), counts


def inspect(reader: Reader, save: Checkpoint) -> Checkpoint:
    states = [path for path in reader.files if path.endswith(("_rng.pt", "common.pt"))]
    found = check_file(reader, states[0], _read_state) if states else None
    if files := _rank_files(reader.files):
        reader.report(*_grid_problems(reader.files, found[1] if found else {}))
    else:
        check_common_state(reader, "")
    if found is None:
        return save
    facts, arguments = found
    if files:
        has_shards = "distrib_optim.pt" in files or "optim.pt" in files
        if facts.resumable and arguments.get("use_distributed_optimizer") and not has_shards:
            reader.report(missing(["mp_rank_*/distrib_optim.pt"], "the optimizer is distributed"))
        # Megatron always calls it `optimizer`, so its absence is certain.
        facts = facts._replace(resumable=bool(facts.resumable) or has_shards)
    return facts.applied_to(save)._replace(
        world_size=arguments.get("world_size", save.world_size),
        final_step=arguments.get("train_iters"),
    )


def _render_tracker(save: Checkpoint, _: Sequence[TimedSave]) -> bytes:
    return (_RELEASE if posixpath.basename(save.name) == _RELEASE else str(save.step)).encode()


def _train_state(save: Checkpoint, archived: Mapping[str, StateFile]) -> list[PointerFile]:
    """Megatron prefers this file to its tracker, and it describes one save only."""
    if _TRAIN_STATE in archived:
        return [PointerFile(_TRAIN_STATE, *archived[_TRAIN_STATE])]
    return [PointerFile(_TRAIN_STATE, None, copy_of=f"{save.name}/train_state.pt")]


FORMAT = Format(
    NAME,
    inspect,
    recognise,
    check_layout,
    claim,
    folder_pattern=_FOLDER,
    folder_number="step",
    pointer=PointerRule(_TRACKER, _render_tracker, companions=_train_state),
)
