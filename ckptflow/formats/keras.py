"""Keras: whole models as .keras or .h5, and weights as .weights.h5, sharded or not."""

import re
from functools import partial
from typing import IO, BinaryIO

from ckptflow.formats.base import Format
from ckptflow.formats.common.damage import MAX_JSON_BYTES, DamageError, missing
from ckptflow.formats.common.decoding import as_count, as_dict, parse_json
from ckptflow.formats.common.draft import RunDraft
from ckptflow.formats.common.loose_files import likely_checkpoints
from ckptflow.formats.common.names import parse_name
from ckptflow.formats.common.reader import Reader
from ckptflow.formats.containers.any_file import check_file
from ckptflow.formats.containers.hdf5 import HDF5_MAGIC, check_hdf5, datasets, has_optimizer_group
from ckptflow.formats.containers.libraries import LibraryError
from ckptflow.formats.containers.zips import ZIP_MAGIC, open_member, open_zip, read_member
from ckptflow.model.checkpoints import Checkpoint, Role

NAME = "keras"
_BACKUP_WEIGHTS = "latest.weights.h5"
_BACKUP_STATE = "training_metadata.json"
_SHARD_MAP = ".weights.json"
_WEIGHTS_MEMBER = "model.weights.h5"
_KERAS_WEIGHT = r"(?:^|/)vars/\d+$|^model_weights/|/kernel(?::0)?$"


def claim(draft: RunDraft) -> None:
    groups: dict[str, dict[str, Role]] = {}
    for name in sorted(draft.unclaimed_files):
        if name.endswith((".keras", ".weights.h5", _SHARD_MAP)) and not name.startswith("."):
            shard = re.fullmatch(r"(.*)_\d{5}\.weights\.h5", name)
            is_shard = shard and shard[1] + _SHARD_MAP in draft.unclaimed_files
            owner = shard[1] + _SHARD_MAP if shard and is_shard else name
            groups.setdefault(owner, {})[name] = "weights"
    if _BACKUP_WEIGHTS in groups and _BACKUP_STATE in draft.unclaimed_files:
        groups[_BACKUP_WEIGHTS][_BACKUP_STATE] = "state"
    for name, roles in groups.items():
        is_lone_map = name.endswith(_SHARD_MAP) and len(roles) == 1
        if not is_lone_map or b"weight_map" in draft.folder.peek(name, 4096):
            draft.add(_describe(name)._replace(resumable=_BACKUP_STATE in roles or None), roles)
    for name in likely_checkpoints(draft, (".h5", ".hdf5")):
        draft.add(_describe(name), {name: "weights"})


def is_weights_file(name: str) -> bool:
    """Of `save_weights`, which writes no model, but may write the optimizer."""
    return name.endswith((".weights.h5", _SHARD_MAP))


def _describe(name: str) -> Checkpoint:
    return parse_name(name, "epoch").as_save(name, NAME)


def inspect(reader: Reader, save: Checkpoint) -> Checkpoint:
    if _BACKUP_STATE in reader.files:
        epoch = as_count((reader.json_object(_BACKUP_STATE) or {}).get("epoch"))
        if epoch is not None:
            save = save._replace(step=epoch, step_kind="epoch", epoch=float(epoch))
    if is_weights_file(save.name):
        return save._replace(resumable=save.resumable or _any_shard_has_optimizer(reader))

    def check(file: BinaryIO, size: int) -> Checkpoint:
        head = file.read(len(HDF5_MAGIC))
        if head.startswith(ZIP_MAGIC):
            return _inspect_zip(reader, save, file)
        if not head.startswith(HDF5_MAGIC):
            check_file(reader, save.name)  # other libraries use the same suffix
            return save
        check_hdf5(file, size)
        return save._replace(resumable=save.resumable or _has_optimizer(file, size))

    return reader.read(save.name, check) or save


def look_again(reader: Reader, save: Checkpoint) -> Checkpoint:
    """Earlier releases took every `.weights.h5` for weights only."""
    if save.resumable is False and is_weights_file(save.name):
        return save._replace(resumable=bool(_any_shard_has_optimizer(reader, quickly=True)))
    return save


def _any_shard_has_optimizer(reader: Reader, *, quickly: bool = False) -> bool | None:
    check, found = partial(_has_optimizer, quickly=quickly, unclear=False), set()
    # The optimizer is written last.
    for path in sorted((path for path in reader.files if path.endswith(".h5")), reverse=True):
        check_file(reader, path)
        found.add(reader.read(path, check))
        if True in found:
            return True
    return None if None in found else False


def _has_optimizer(
    file: IO[bytes], size: int, *, quickly: bool = False, unclear: bool | None = None
) -> bool | None:
    """`unclear` is the answer if the content does not tell, as when Keras did not write it."""
    try:
        if has_optimizer_group(file, size):
            return True
        found = [] if quickly else datasets(file, size)
    except DamageError:
        return unclear
    except LibraryError:
        return None
    if any(dataset.is_of_optimizer for dataset in found):
        return True
    return False if any(re.search(_KERAS_WEIGHT, dataset.name) for dataset in found) else unclear


def _inspect_zip(reader: Reader, save: Checkpoint, file: BinaryIO) -> Checkpoint:
    with open_zip(file, deep=reader.deep) as archive:
        names = archive.namelist()
        absent = [name for name in ("config.json", "metadata.json") if name not in names]
        if not any(name.startswith("model.weights.") for name in names):
            absent.append(_WEIGHTS_MEMBER)
        if absent:
            reader.report(missing(absent, f"not among the members of {save.name}"))
            return save
        config, _ = (
            as_dict(parse_json(read_member(archive, name, MAX_JSON_BYTES)))
            for name in ("config.json", "metadata.json")
        )
        resumable = save.resumable  # its optimizer may lie beside it
        if not resumable and _WEIGHTS_MEMBER in names:
            entry = archive.getinfo(_WEIGHTS_MEMBER)
            weights, is_slow = open_member(archive, entry), bool(entry.compress_type)
            resumable = _has_optimizer(weights, entry.file_size, quickly=is_slow)
    if resumable is None and as_dict(config.get("compile_config")).get("optimizer"):
        resumable = True
    return save._replace(resumable=resumable)


FORMAT = Format(NAME, inspect, claim=claim, look_again=look_again)
