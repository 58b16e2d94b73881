"""Orbax: a folder per step with a folder per item, committed by a rename or by a marker."""

import math
import re
from collections import Counter
from typing import Any

from ckptflow.formats.base import Evidence, Format, Layout, Verdict
from ckptflow.formats.common.damage import missing
from ckptflow.formats.common.decoding import as_count, as_dict, as_number, escape_non_utf8
from ckptflow.formats.common.draft import RunDraft
from ckptflow.formats.common.folders import Folder
from ckptflow.formats.common.reader import Reader, read_json
from ckptflow.formats.containers import ocdbt
from ckptflow.formats.containers.msgpack import check_msgpack
from ckptflow.formats.containers.state_keys import OPTIMIZER_KEY
from ckptflow.model.checkpoints import Checkpoint, Problem
from ckptflow.text import some

NAME = "orbax"
_STEP_METADATA = "_CHECKPOINT_METADATA"
_TREE_METADATA = "_METADATA"
_MARKER = "commit_success.txt"
_STAGING = ".orbax-checkpoint-tmp"
_METRICS = "metrics/metrics"
_ROOT_METADATA = "_ROOT_METADATA"


def _is_item(folder: Folder) -> bool:
    return not {_TREE_METADATA, ocdbt.MANIFEST, "_sharding"}.isdisjoint(folder.files)


def recognise(folder: Folder) -> Evidence:
    if _STAGING in folder.name:
        return Evidence.CERTAIN
    if _STEP_METADATA in folder.files or _is_item(folder):
        return Evidence.TRAINING_STATE
    # Older releases wrote no metadata for the step, only for its items.
    items = [item for item in folder.subfolders.values() if _is_item(item)]
    is_step = folder.name[-1:].isdecimal() and not any(
        _STEP_METADATA in item.files or item.name[-1].isdecimal() for item in items
    )
    return Evidence.TRAINING_STATE if items and is_step else Evidence.NONE


def check_layout(layout: Layout) -> Verdict:
    if layout.listed:
        return Verdict()
    paths = set(layout.paths)
    problems = []
    if staged := sorted(_before(_STAGING, paths)):
        problems.append(Problem("truncated", f"item {some(staged)} was not committed"))
    if all(path.endswith((_STEP_METADATA, _MARKER)) for path in paths):
        problems.append(missing(["every item"], "the step holds no data"))
    # Releases that describe their arrays also describe the step and each tree.
    described = _before("array_metadatas/", paths)
    needed = {item + _TREE_METADATA for item in described}
    needed |= {_STEP_METADATA} if described else set()
    needed |= {item + ocdbt.MANIFEST for item in _before("ocdbt.process_", paths)}
    if absent := sorted(needed - paths):
        problems.append(missing(absent, "Orbax writes it with the arrays that are there"))
    return Verdict(problems)


def _before(part: str, paths: set[str]) -> set[str]:
    return {path.partition(part)[0] for path in paths if part in path}


def claim(draft: RunDraft) -> None:
    folder = draft.unclaimed_folders.get("metadata")
    if folder and _ROOT_METADATA in folder.files and not folder.listed:
        del draft.unclaimed_folders["metadata"]
        if entry := folder.entry(_ROOT_METADATA, "state", f"metadata/{_ROOT_METADATA}"):
            draft.state_files.append(entry)


def inspect(reader: Reader, save: Checkpoint) -> Checkpoint:
    step = reader.json_object(_STEP_METADATA) or {}
    committed = as_count(step.get("commit_timestamp_nsecs"))
    if step.get("commit_timestamp_nsecs", 0) is None and _MARKER not in reader.files:
        reader.report(missing([_MARKER], f"{_STEP_METADATA} has no commit time either"))
    items = as_dict(step.get("item_handlers"))
    for item, handler in items.items():
        _check_item(reader, item, handler)

    names, stores_every_chunk = list(items), []
    for path, file in reader.files.items():
        folder, name = path[: path.rfind("/") + 1], path.rpartition("/")[2]
        if name == _TREE_METADATA:
            tree = reader.json_object(path) or {}
            leaves = as_dict(tree.get("tree_metadata"))
            names += leaves
            stores_every_chunk += [folder] * bool(tree.get("store_array_data_equal_to_fill_value"))
            values = (as_dict(as_dict(leaf).get("value_metadata")) for leaf in leaves.values())
            has_arrays = any("array" in str(value.get("value_type")).lower() for value in values)
            if tree.get("use_ocdbt") and has_arrays and folder + ocdbt.MANIFEST not in reader.files:
                reader.report(missing([folder + ocdbt.MANIFEST], f"{path} describes its arrays"))
        elif name == ocdbt.MANIFEST:
            ocdbt.check_database(reader, folder)
        elif name in ("_sharding", ".zarray") or folder.endswith("array_metadatas/"):
            _check_json(reader, path)
        elif name == "checkpoint" and file.size:
            reader.read(path, check_msgpack)
        elif folder == "d/" or folder.endswith("/d/"):
            reader.read(path, ocdbt.check_data_file)
    # Plain Zarr records neither its chunks nor their sizes.
    reader.unchecked.update(path for path in reader.files if path.endswith("/.zarray"))
    for item in stores_every_chunk:
        _check_chunks(reader, item)

    recorded = as_dict(step.get("metrics")) | as_dict(reader.read(_METRICS, read_json))
    numbers = ((escape_non_utf8(key), as_number(value)) for key, value in recorded.items())
    return save._replace(
        recorded_at=committed / 1e9 if committed else None,
        metrics=tuple((key, value) for key, value in numbers if value is not None) or save.metrics,
        resumable=any(re.search(OPTIMIZER_KEY, name) for name in names) or None,
    )


def stated_chunk_shape(array: dict[str, Any]) -> object:
    """By the metadata of Zarr 2 or 3."""
    grid = as_dict(as_dict(array.get("chunk_grid")).get("configuration"))
    return array.get("chunks", grid.get("chunk_shape"))


def _check_chunks(reader: Reader, item: str) -> None:
    """Of arrays that lie in folders. Zarr would read a missing chunk as zeros."""
    paths = [path.removeprefix(item) for path in reader.files if path.startswith(item)]
    chunks = Counter(p.partition("/")[0] for p in paths if re.fullmatch(r"[^/]+/[c\d][\d./]*", p))
    for path in (each for each in paths if each.endswith(("/.zarray", "/zarr.json"))):
        array, name = reader.json_object(item + path) or {}, path.partition("/")[0]
        match array.get("shape"), stated_chunk_shape(array):
            case list(shape), list(chunk) if all(map(as_count, [*shape, *chunk])):
                due = math.prod(-(-size // part) for size, part in zip(shape, chunk, strict=False))
                if chunks[name] < due:
                    lacking = f"{due - chunks[name]:,} of the {due:,} chunks of {item}{name}"
                    reader.report(missing([lacking], "Orbax has stored them all"))


def _check_item(reader: Reader, item: str, handler: Any) -> None:
    paths = [p for p in reader.files if p.startswith(f"{item}/") and not p.endswith(_MARKER)]
    if not paths:
        reader.report(missing([f"{item}/"], f"{_STEP_METADATA} lists this item"))
    elif str(handler).endswith("JsonCheckpointHandler"):
        for path in paths:
            _check_json(reader, path)


def _check_json(reader: Reader, path: str) -> None:
    """Some names are too plain for discovery to have reported an empty file."""
    if reader.files[path].size == 0 and reader.files[path].role == "other":
        reader.report(Problem("truncated", f"{path}: empty (0 bytes)"))
    reader.read(path, read_json)


FORMAT = Format(
    NAME,
    inspect,
    recognise,
    check_layout,
    claim,
    folder_number="step",
    needed_state_suffixes=(_ROOT_METADATA,),
    one_index=True,
)
