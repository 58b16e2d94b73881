"""Finds a save whose files are sound but whose model was written without its tensors.

FSDP, ZeRO-3 and PEFT do that when the state dict was not gathered, or was filtered twice.
"""

import re
from typing import TYPE_CHECKING, Any, BinaryIO

from ckptflow.formats.common.damage import DamageError
from ckptflow.formats.common.reader import Reader
from ckptflow.formats.containers.pickles import Call, fields_of
from ckptflow.formats.containers.state_keys import OPTIMIZER_KEY, is_parameter_name
from ckptflow.formats.containers.torch_file import Content, read_zipped
from ckptflow.formats.containers.zips import ZIP_MAGIC, open_zip
from ckptflow.model.checkpoints import Problem
from ckptflow.text import some

if TYPE_CHECKING:
    from zipfile import ZipFile

_MODEL_KEYS = ("model", "state_dict", "model_state_dict", "module")


def empty_model(reader: Reader) -> list[Problem]:
    """A problem if no file of the weights holds a value. When in doubt, there is none."""
    files = reader.files
    if any(re.search(r"zero_pp_rank.*optim_states", path) for path in files):
        return []  # ZeRO keeps the weights with the optimizer
    paths = [p for p, file in files.items() if file.role == "weights" and not p.endswith(".json")]
    if (
        paths
        and reader.filled.isdisjoint(paths)
        and all(reader.read(path, _is_empty) for path in paths)
    ):
        return [
            Problem("truncated", f"{some(paths)}: the model has no tensors, or only empty ones")
        ]
    return []


def _is_empty(file: BinaryIO, size: int) -> bool:
    head = file.read(9)
    if not head.startswith(ZIP_MAGIC):  # a safetensors header with nothing behind it?
        return head[8:] == b"{" and size == 8 + int.from_bytes(head[:8], "little")
    try:
        with open_zip(file, deep=False) as archive:
            return is_empty_zip(archive, read_zipped(archive))
    except DamageError:
        return False  # other checks say so


def is_empty_zip(archive: "ZipFile", content: Content | None) -> bool:
    if content is None or not isinstance(state := content.value, dict):
        return False
    if models := [state[key] for key in _MODEL_KEYS if isinstance(state.get(key), dict)]:
        return all(map(_has_only_empty_tensors, models)) and not _has_other_weights(state)
    has_data = any("/data/" in m.filename and m.file_size for m in archive.infolist())
    return not has_data and _has_only_empty_tensors(state)


def _has_only_empty_tensors(state: dict[Any, Any]) -> bool:
    return all(map(_is_empty_tensor, state.values()))


def _is_empty_tensor(value: object) -> bool:
    match value:
        case Call(function=function, arguments=(_, _, tuple(shape), *_)):
            return "._rebuild_tensor" in function and 0 in shape
    return False


def _has_other_weights(state: dict[Any, Any]) -> bool:
    """A script may clear the state dict, and keep the part that it trains under another key."""
    return any(
        isinstance(name, str)
        and not _is_empty_tensor(value)
        and (is_parameter_name(name) or (isinstance(value, Call) and "._rebuild" in value.function))
        for key, part in state.items()
        if not (isinstance(key, str) and re.search(f"{OPTIMIZER_KEY}|rng|random", key))
        for name, value in fields_of(part).items()
    )
