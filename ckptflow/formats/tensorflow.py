"""TensorFlow: bundles, the old single-file form, SavedModel folders and the state file's list."""

import posixpath
import re
from collections.abc import Container, Iterable, Iterator, Sequence
from functools import partial
from itertools import repeat
from typing import BinaryIO

from ckptflow.formats.base import Evidence, Format, Layout, PointerRule, TimedSave, Verdict
from ckptflow.formats.common.damage import (
    MAX_STATE_BYTES,
    DamageError,
    holes,
    missing,
    missing_numbers,
    require_size,
)
from ckptflow.formats.common.decoding import as_count, base_name
from ckptflow.formats.common.draft import RunDraft
from ckptflow.formats.common.folders import Folder
from ckptflow.formats.common.names import Name, group_by, parse_name, words_of
from ckptflow.formats.common.reader import Reader, read_at
from ckptflow.formats.containers import tf_index
from ckptflow.formats.containers.tf_state import STATE_FILE, State, parse_state, render_state
from ckptflow.model.checkpoints import FINAL_MODEL, Checkpoint, Pointer, Problem
from ckptflow.text import decode_text

NAME = "tensorflow"
_PART = r"(?s)(.*?)(?:\.index|\.meta|(\.data)?-(\d{5})-of-(\d{5}))"
_STEP_VARIABLES = ("global_step", "step", "train_step", "optimizer/iter", "optimizer/_iterations")
_MODEL_WORDS = frozenset({"model", "models", "checkpoint", "checkpoints", "ckpt", "pretrained"})
_MAX_SNIFFS = 20


def claim(draft: RunDraft) -> None:
    parts: dict[str, list[str]] = {}
    for name in draft.unclaimed_files:
        maybe_part = name.endswith((".index", ".meta")) or "-of-" in name
        if maybe_part and (part := re.fullmatch(_PART, name)):
            parts.setdefault(part[1], []).append(name)
    has_shards = any(".data-" in name for names in parts.values() for name in names)
    state = _take_state(draft, beside_data=has_shards)
    entries = _entries_of(state) if state else {}
    latest = _save_name(state.latest) if state and state.latest else None

    for name in _single_files(draft, parts, entries, latest):
        parts.setdefault(name, []).append(name)
    first_bundle = len(draft.checkpoints)
    for prefix, names in sorted(parts.items()):
        name = prefix or FINAL_MODEL
        known = name in entries or name == latest
        if known or _is_checkpoint(draft, prefix, names, trusted=has_shards or state is not None):
            position, recorded_at = entries.pop(name, (None, None))
            save = _bundle(name, prefix, names, draft.folder.listed)
            save = save._replace(position=position, recorded_at=recorded_at)
            draft.add(save, {n: "config" if n.endswith(".meta") else "weights" for n in names})

    has_data = len(draft.checkpoints) > first_bundle
    for save in draft.checkpoints[:first_bundle]:
        entries.pop(save.name, None)
    if latest:
        draft.pointers.append(Pointer(STATE_FILE, latest))
        if not draft.checkpoints:
            entries.setdefault(latest, (None, None))
    elif state and has_data:
        draft.refuse_state_file(
            STATE_FILE, "line 1: no model_checkpoint_path names the latest save"
        )
    draft.checkpoints += _listed_saves(entries)


def claim_lone_state(draft: RunDraft, name: str) -> None:
    """A state file under another name than TensorFlow reads is a history without data."""
    if state := _read_state(draft, name):
        entries = _entries_of(state)
        if state.latest:
            draft.pointers.append(Pointer(name, _save_name(state.latest)))
            entries.setdefault(_save_name(state.latest), (None, None))
        draft.checkpoints += _listed_saves(entries)


def _take_state(draft: RunDraft, *, beside_data: bool) -> State | None:
    if STATE_FILE not in draft.unclaimed_files or draft.folder.listed:
        return None
    if not beside_data and draft.named_file != STATE_FILE:
        # Scripts and other libraries' binary files go by this name too.
        head = decode_text(draft.folder.peek(STATE_FILE, 256), "replace")
        if head.startswith(("#!", "�")) or "\x00" in head:
            return None
    return _read_state(draft, STATE_FILE)


def _read_state(draft: RunDraft, name: str) -> State | None:
    draft.take_state_file(name)
    try:
        state = parse_state(draft.folder.read(name, MAX_STATE_BYTES))
    except DamageError as error:
        draft.refuse_state_file(name, error.cause)
        return None
    if fault := state.timestamp_fault():
        draft.refuse_state_file(name, f"{fault}, so all timestamps are ignored")
        return state._replace(timestamps=[])
    return state


def _entries_of(state: State) -> dict[str, tuple[int | None, float | None]]:
    """Each name's last position and time."""
    times: Iterable[float | None] = state.timestamps or repeat(None)
    return dict(zip(map(_save_name, state.paths), enumerate(times), strict=False))


def _save_name(path: str) -> str:
    """Paths are resolved by their last part, since runs get moved."""
    if "/" in path or "\\" in path:
        path = "" if path[-1] in "/\\" else base_name(path)
    if "?????" in path:  # the old form lists its shards as a glob
        path = path.partition("-?????-of-")[0]
    return FINAL_MODEL if path in ("", "..") else path


def _listed_saves(entries: dict[str, tuple[int | None, float | None]]) -> Iterator[Checkpoint]:
    """A long list repeats one pattern, so a name is parsed only where the pattern changes."""
    head, tail, end = "", "", None
    shared: tuple[object, ...] | None = None
    series = kind = ""
    for name, (position, time) in entries.items():
        if shared and name.startswith(head) and name.endswith(tail):
            digits = name[len(head) : end]
            if digits.isdecimal() and len(digits) < 19:
                fields = (name, NAME, series, int(digits), kind, time, position, *shared)
                yield tuple.__new__(Checkpoint, fields)
                continue
        parsed = _parse(name)
        save = parsed.as_save(name, NAME)._replace(listed=True, position=position, recorded_at=time)
        yield save
        shared = None
        span = parsed.step_span
        if span and parsed.step_kind != "epoch" and name[slice(*span)] == str(parsed.step):
            head, tail = name[: span[0]], name[span[1] :]
            end = -len(tail) or None
            series, kind = save.series, save.step_kind
            shared = save[Checkpoint._fields.index("rank") :]


def _parse(name: str) -> Name:
    if re.fullmatch(r"(?:cp|weights)[-_.]\d+(?:-[\d.]+)?(?:\.ckpt)?", name):
        return parse_name(name, "epoch")  # the templates in Keras' documentation
    # A manager's `ckpt-N` counts saves unless it was told the step; the Saver appends steps.
    is_step = re.search(r"-\d+(?:\.cptk)?$", name) and not name.startswith("ckpt-")
    return parse_name(name, "step" if is_step else "unknown")


def _single_files(
    draft: RunDraft, parts: dict[str, list[str]], entries: Container[str], latest: str | None
) -> Iterator[str]:
    """Checkpoints of the old form, whose weights are in a file named by the bare prefix."""
    sniffs = _MAX_SNIFFS if words_of(draft.folder.name) & _MODEL_WORDS else 0
    for name in sorted(draft.unclaimed_files):
        if name in parts:
            if parts[name] == [f"{name}.meta"]:
                yield name
        elif name in entries or name == latest:
            yield name
        elif name == draft.named_file or (sniffs > 0 and ("." not in name or ".ckpt-" in name)):
            sniffs -= 1
            if not re.fullmatch(_PART, name) and _ends_like_table(draft.folder, name):
                yield name


def _ends_like_table(folder: Folder, name: str) -> bool:
    return folder.peek(name, -8) == tf_index.TABLE_MAGIC


def _is_checkpoint(draft: RunDraft, prefix: str, names: list[str], *, trusted: bool) -> bool:
    """Search indexes, Unity's assets and TFRecord shards have the same endings."""
    if names == [prefix] or any(name.startswith(f"{prefix}.data-") for name in names):
        return True
    has_meta, has_index = f"{prefix}.meta" in names, f"{prefix}.index" in names
    if ".ckpt" in prefix or prefix.startswith("ckpt") or (has_meta and has_index):
        return True
    if has_index or has_meta:
        weights = f"{prefix}.index" if has_index else prefix
        numbered = (trusted or prefix in names) and bool(re.search(r"-\d+$", prefix))
        sniffable = weights in names and "." not in prefix
        return numbered or (sniffable and _ends_like_table(draft.folder, weights))
    return False


def _bundle(name: str, prefix: str, names: list[str], listed: bool) -> Checkpoint:
    save = _parse(name).as_save(name, NAME)
    index = f"{prefix}.index"
    problems = _name_problems(prefix, names, listed)
    return save._replace(problems=tuple(problems), written_last=index if index in names else None)


def _name_problems(prefix: str, names: list[str], listed: bool) -> Iterator[Problem]:
    if prefix in names:
        return
    shard_sets: dict[tuple[str, int], list[int]] = {}
    for name in names:
        if (part := re.fullmatch(_PART, name)) and part[3]:
            shard_sets.setdefault((part[2] or "", int(part[4])), []).append(int(part[3]))
    is_old_form = bool(shard_sets) and not any(infix for infix, _ in shard_sets)
    if not listed and not is_old_form and f"{prefix}.index" not in names:
        yield missing([f"{prefix}.index"], "TensorFlow writes it after the data")
    if shard_sets:
        # Saving again with another number of shards leaves the old ones: one whole set will do.
        absent, (infix, count) = min(
            ((holes(shards, key[1]), key) for key, shards in sorted(shard_sets.items())),
            key=lambda candidate: len(candidate[0]),
        )
        if absent:
            yield _missing_shards(prefix + infix, absent, count)
    elif not listed:
        yield missing([f"{prefix}.data-*"], "no data shard is there")


def _missing_shards(stem: str, absent: list[int], count: int) -> Problem:
    names = [f"{stem}-{shard:05d}-of-{count:05d}" for shard in absent]
    return missing_numbers("shard", absent, count, names)


def recognise(folder: Folder) -> Evidence:
    """A SavedModel, unless it was exported into a folder that holds a run too."""
    is_alone = (
        "saved_model.pb" in folder.files
        and not any(name.endswith((".index", ".h5", ".keras", ".ckpt")) for name in folder.files)
        and all(name.startswith(("variables", "assets", ".")) for name in folder.subfolders)
    )
    return Evidence.TRAINING_STATE if is_alone else Evidence.NONE


def check_layout(layout: Layout) -> Verdict:
    problems = []
    if "saved_model.pb" not in layout.paths and not layout.listed:
        problems.append(missing(["saved_model.pb"], "a SavedModel writes it last"))
    if variables := [path for path in layout.paths if path.startswith("variables/variables.")]:
        problems += _name_problems("variables/variables", variables, layout.listed)
    return Verdict(problems, written_last="saved_model.pb")


def inspect(reader: Reader, save: Checkpoint) -> Checkpoint:
    for path in reader.files:
        if path.endswith(".index"):
            if index := reader.read(path, tf_index.read_index):
                save = _inspect_bundle(reader, save, path.removesuffix(".index"), index)
        elif not save.is_folder and ".data-" not in path and not path.endswith(".meta"):
            reader.read(path, partial(tf_index.check_table, deep=reader.deep))
    return save


def _inspect_bundle(
    reader: Reader, save: Checkpoint, prefix: str, index: tf_index.Index
) -> Checkpoint:
    by_shard = group_by(index.tensors, lambda tensor: tensor.shard)
    counters: dict[str, int | None] = {}
    absent = []
    for shard in range(index.shard_count):
        path = f"{prefix}.data-{shard:05d}-of-{index.shard_count:05d}"
        if path not in reader.files:
            absent.append(shard)
        check = partial(_check_shard, tensors=by_shard.get(shard, []), deep=reader.deep)
        counters.update(reader.read(path, check) or {})
    if absent and not save.problems:
        reader.report(_missing_shards(f"{prefix}.data", absent, index.shard_count))
    # What is left over from a save with another number of shards is not read on restoring.
    reader.opened.update(path for path in reader.files if path.startswith(f"{prefix}.data-"))

    optimizer = r"(?i)optimizer|/(?:adam|momentum|rmsprop|adagrad|adadelta|ftrl)|beta1_power"
    if any(re.search(optimizer, tensor.name) for tensor in index.tensors):
        save = save._replace(resumable=True)
    # A variable that was created and never advanced says nothing.
    step = next((counters[name] for name in _STEP_VARIABLES if counters.get(name)), None)
    if step is not None and save.step_kind != "step" and save.name != FINAL_MODEL:
        save = save._replace(step=step, step_kind="step")
    return save


def _check_shard(
    file: BinaryIO, size: int, *, tensors: list[tf_index.Tensor], deep: bool
) -> dict[str, int | None]:
    """Returns the step counters that the shard holds."""
    require_size(size, max((t.offset + t.size for t in tensors), default=0), "the index")
    counters = {}
    for tensor in sorted(tensors, key=lambda tensor: tensor.offset):
        name = tensor.name.removesuffix("/.ATTRIBUTES/VARIABLE_VALUE")
        is_counter = (
            name in _STEP_VARIABLES and tensor.dtype in tf_index.INTEGER_TYPES and tensor.size <= 8
        )
        if deep or is_counter:
            tf_index.check_tensor(file, size, tensor)
        if is_counter:
            value = read_at(file, tensor.offset, tensor.size, size)
            counters[name] = as_count(int.from_bytes(value, "little", signed=True))
    return counters


def _is_staging_folder(folder: Folder) -> bool:
    """Where shards are written before they are moved out under the checkpoint's prefix."""
    if not re.search(r"_temp(?:_[0-9a-f]{32})?$", folder.name):
        return False
    return all(name.startswith("part-") for name in folder.files) and not folder.subfolders


def _render_pointer(save: Checkpoint, beside: Sequence[TimedSave]) -> bytes:
    # A manager deletes what its list holds, so nothing joins the list but the save pointed at.
    kept = [(s, time) for s, time in beside if s.position is not None or s.name == save.name]
    kept.sort(key=lambda timed: (timed[0].position is None, timed[0].position))
    entries = [(posixpath.basename(other.name), time) for other, time in kept]
    return render_state(posixpath.basename(save.name), entries)


def _is_portable(data: bytes) -> bool:
    """A state file with absolute paths would send the trainer to the folder that is gone."""
    if not data.isascii() or b"\0" in data:
        return False
    try:
        state = parse_state(data)
    except DamageError:
        return False
    return not any(char in name for name in (state.latest, *state.paths) for char in "/\\")


FORMAT = Format(
    NAME,
    inspect,
    recognise,
    check_layout,
    claim,
    is_scratch_folder=_is_staging_folder,
    pointer=PointerRule(STATE_FILE, _render_pointer, _is_portable),
    index_suffixes=(".index",),
    one_index=True,
)
