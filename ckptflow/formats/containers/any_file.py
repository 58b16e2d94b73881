"""Checks any one file by what it starts with, since extensions are used freely."""

import re
from collections.abc import Callable
from typing import Any, BinaryIO, TypeVar

from ckptflow.formats.common import hints
from ckptflow.formats.common.content import HEAD_BYTES, is_pickle, is_text
from ckptflow.formats.common.damage import DamageError, LimitError, corrupt, truncated
from ckptflow.formats.common.reader import Reader, read_json
from ckptflow.formats.containers import hdf5, msgpack, safetensors, tars, tf_index, wire
from ckptflow.formats.containers.empty_model import is_empty_zip
from ckptflow.formats.containers.pickles import fields_of
from ckptflow.formats.containers.state_keys import OPTIMIZER_KEY
from ckptflow.formats.containers.torch_file import LEGACY_MAGIC, Content, read_unzipped, read_zipped
from ckptflow.formats.containers.zips import ZIP_MAGIC, open_zip
from ckptflow.model.checkpoints import Problem

T = TypeVar("T")
_KNOWN_CONTENT = (".pt", ".pth", ".ckpt", ".tar", ".bin", ".h5", ".hdf5", ".keras", ".nemo")
_COMPRESSED = (b"\x1f\x8b", b"\x28\xb5\x2f\xfd", b"\xfd7zXZ", b"BZh", b"\x04\x22\x4d\x18")


def check_file(
    reader: Reader, path: str, extract: Callable[[Content], T] | None = None, *, strict: bool = True
) -> T | None:
    """Check a file, and return what `extract` makes of it if it holds a pickle.

    Unless `strict`, its suffix says nothing of its content.
    """

    def check(file: BinaryIO, size: int) -> T | None:
        head = file.read(HEAD_BYTES)
        file.seek(0)
        if head.startswith(ZIP_MAGIC):
            with open_zip(file, deep=reader.deep) as archive:
                try:
                    content = read_zipped(archive) if extract else None
                except LimitError as error:
                    # The directory has shown the file to be whole; only its facts are lost.
                    reader.notes.append(Problem(error.kind, f"{path}: {error.cause}"))
                    return None
                if content and not is_empty_zip(archive, content):
                    reader.filled.add(path)  # which spares `empty_model` a second parse
                if not content:  # its members' names are all it tells
                    named = (name for name in archive.namelist() if re.search(OPTIMIZER_KEY, name))
                    content = Content(dict.fromkeys(named, ...))
                return extract(content) if extract else None
        if (is_text(head) or head.isdigit()) and _may_be_text(reader, path):
            return None
        if path.endswith(".safetensors"):
            content = Content(dict.fromkeys(safetensors.read_header(file, size)[0], ...))
            if not content.value and _is_the_only_data(reader, path):
                raise corrupt("it holds no tensor")
        elif is_pickle(head):
            content = _read_pickles(reader, path, file, size, head)
        else:
            content = None
            if not _check_other(reader, path, file, size, head):
                _note_unknown(reader, path, head, strict=strict)
        return extract(content) if extract and content else None

    return reader.read(path, check)


def pickled_fields(reader: Reader, path: str) -> dict[Any, Any] | None:
    """Check a file, and return the items or attributes of what is pickled in it."""
    return check_file(reader, path, lambda content: fields_of(content.value))


def _is_the_only_data(reader: Reader, path: str) -> bool:
    """ZeRO-3 leaves an empty export beside the files that do hold the weights."""
    return all(other == path for other, file in reader.files.items() if file.role == "weights")


def _may_be_text(reader: Reader, path: str) -> bool:
    """Such as `vocab.pt` in Portuguese, of which only the suffix speaks of a model."""
    name = path.rpartition("/")[2]
    if reader.files[path].role != "weights" or not name.endswith(_KNOWN_CONTENT):
        return False
    is_named = hints.says_model(name.partition(".")[0]) or re.search(r"\d", name)
    return not (is_named or _is_the_only_data(reader, path))


def _note_unknown(reader: Reader, path: str, head: bytes, *, strict: bool) -> None:
    """Libraries share suffixes, so a file is damaged only if it is no kind of model at all."""
    cause = f"not a checkpoint of a known kind: it starts with {head[:8]!r}"
    is_promised = path.endswith(_KNOWN_CONTENT) and strict and not head.startswith(_COMPRESSED)
    if is_promised or path.endswith((".zip", ".npz", ".msgpack")):
        if len(head) < len(hdf5.HDF5_MAGIC):
            raise truncated(f"has only {len(head)} bytes")
        if reader.has_known_files or is_text(head) or not any(head):
            raise corrupt(cause)
        reader.foreign.add(path)
    elif hints.is_container(path) and not any(head):
        raise corrupt(cause)
    if reader.files[path].role in ("weights", "optimizer") or not strict:
        reader.unchecked.add(path)


def _read_pickles(
    reader: Reader, path: str, file: BinaryIO, size: int, head: bytes
) -> Content | None:
    content, storages = None, None
    try:
        content, storages = read_unzipped(file, size)
    except LimitError as error:
        reader.notes.append(Problem(error.kind, f"{path}: {error.cause}"))
    except DamageError as error:
        # joblib puts raw arrays between the opcodes, so only the end can tell.
        if path.endswith(_KNOWN_CONTENT) or (error.kind == "truncated" and ".joblib" not in path):
            raise
    if storages is None:
        file.seek(size - 1)
        if not path.endswith(_KNOWN_CONTENT) and LEGACY_MAGIC not in head and file.read(1) != b".":
            raise truncated("the pickle breaks off")
        reader.unchecked.add(path)
    return content


def _check_other(reader: Reader, path: str, file: BinaryIO, size: int, head: bytes) -> bool:
    if path.endswith(".json"):
        read_json(file, size)
    elif path.endswith((".meta", ".pb")):
        wire.check_protobuf(file, size)
    elif head.startswith(hdf5.HDF5_MAGIC):
        hdf5.check_hdf5(file, size)
    elif tars.is_tar(head):
        tars.tar_entries(file, size)
    elif path.endswith(".msgpack") and msgpack.is_msgpack_map(head):
        msgpack.check_msgpack(file, size)
    elif tf_index.has_table_footer(file, size):
        tf_index.check_table(file, size, deep=reader.deep)
    else:
        return False
    return True
