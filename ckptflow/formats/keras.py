"""Keras: whole models as .keras or .h5, and weights as .weights.h5, sharded or not."""

import re
from typing import BinaryIO

from ckptflow.formats.base import Format
from ckptflow.formats.common.damage import MAX_JSON_BYTES, DamageError, missing
from ckptflow.formats.common.decoding import as_count, as_dict, parse_json
from ckptflow.formats.common.draft import RunDraft
from ckptflow.formats.common.loose_files import likely_checkpoints
from ckptflow.formats.common.names import parse_name
from ckptflow.formats.common.reader import Reader
from ckptflow.formats.containers.hdf5 import HDF5_MAGIC, check_hdf5
from ckptflow.formats.containers.zips import ZIP_MAGIC, open_zip, read_member
from ckptflow.model.saves import Role, Save

NAME = "keras"
_BACKUP_WEIGHTS = "latest.weights.h5"
_BACKUP_STATE = "training_metadata.json"
_SHARD_MAP = ".weights.json"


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
        if (
            name.endswith(_SHARD_MAP)
            and len(roles) == 1
            and b"weight_map" not in draft.folder.peek(name, 4096)
        ):
            continue
        resumable = None if name.endswith(".keras") else _BACKUP_STATE in roles
        draft.add(_describe(name)._replace(resumable=resumable), roles)
    for name in likely_checkpoints(draft, (".h5", ".hdf5")):
        draft.add(_describe(name), {name: "weights"})


def _describe(name: str) -> Save:
    return parse_name(name, "epoch").as_save(name, NAME)


def inspect(reader: Reader, save: Save) -> Save:
    if _BACKUP_STATE in reader.files:
        epoch = as_count((reader.json_object(_BACKUP_STATE) or {}).get("epoch"))
        if epoch is not None:
            save = save._replace(step=epoch, step_kind="epoch", epoch=float(epoch))
    if save.name.endswith((".weights.h5", _SHARD_MAP)):
        return save

    def check(file: BinaryIO, size: int) -> Save:
        head = file.read(65536)
        if head.startswith(ZIP_MAGIC):
            return _inspect_zip(reader, save, file)
        if not head.startswith(HDF5_MAGIC):
            kind = "truncated" if size < len(HDF5_MAGIC) else "corrupt"
            raise DamageError(kind, f"neither a zip nor HDF5: it starts with {head[:8]!r}")
        check_hdf5(file, size)
        # The root group's names lie in the first bytes, in plain text.
        return save._replace(resumable=b"optimizer_weights" in head or None)

    return reader.read(save.name, check) or save


def _inspect_zip(reader: Reader, save: Save, file: BinaryIO) -> Save:
    with open_zip(file, deep=reader.deep) as archive:
        names = archive.namelist()
        absent = [name for name in ("config.json", "metadata.json") if name not in names]
        if not any(name.startswith("model.weights.") for name in names):
            absent.append("model.weights.h5")
        if absent:
            reader.report(missing(absent, f"not among the members of {save.name}"))
            return save
        config, metadata = (
            as_dict(parse_json(read_member(archive, name, MAX_JSON_BYTES)))
            for name in ("config.json", "metadata.json")
        )
    # A model with a `compile` of its own keeps its optimizers where they cannot be seen.
    has_optimizer = bool(as_dict(config.get("compile_config")).get("optimizer"))
    return save._replace(
        resumable=has_optimizer or None, recorded_at=_time(metadata.get("date_saved"))
    )


def _time(date_saved: object) -> float | None:
    """Keras writes the local time without a zone, so it is read in this machine's."""
    from datetime import datetime

    try:
        return datetime.strptime(str(date_saved), "%Y-%m-%d@%H:%M:%S").timestamp()
    except (ValueError, OverflowError):
        return None


FORMAT = Format(NAME, inspect, claim=claim)
