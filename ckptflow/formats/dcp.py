"""PyTorch's distributed checkpoint, as torchtitan, FSDP, Megatron and NeMo write it."""

import re
from collections.abc import Iterable, Iterator
from functools import partial
from math import prod
from typing import BinaryIO, NamedTuple

from ckptflow.formats.base import Evidence, Format, Layout, Verdict
from ckptflow.formats.common.damage import (
    MAX_PICKLE_BYTES,
    LimitError,
    corrupt,
    holes,
    missing,
    missing_numbers,
    require_size,
)
from ckptflow.formats.common.decoding import as_count
from ckptflow.formats.common.folders import Folder
from ckptflow.formats.common.names import is_save_name
from ckptflow.formats.common.reader import Reader, read_at
from ckptflow.formats.containers.pickles import MAX_INDEX_OPCODES, Call, Outline, fields_of
from ckptflow.formats.containers.safetensors import is_safetensors, read_header
from ckptflow.formats.containers.slices import open_slice
from ckptflow.formats.containers.state_keys import OPTIMIZER_KEY, is_parameter_name
from ckptflow.formats.containers.zips import ZIP_MAGIC, open_zip
from ckptflow.model.checkpoints import Checkpoint, Problem

NAME = "dcp"
METADATA = ".metadata"
_DATA = r"(.*/)?__(\d{1,6})_\d+\.distcp"


def is_dcp_folder(folder: Folder) -> bool:
    if any(name.endswith(".distcp") for name in folder.files):
        return True
    return METADATA in folder.files and b"torch.distributed" in folder.peek(METADATA, 64)


def recognise(folder: Folder) -> Evidence:
    if is_dcp_folder(folder):
        return Evidence.TRAINING_STATE
    has_parts = is_save_name(folder.name) and any(map(is_dcp_folder, folder.subfolders.values()))
    return Evidence.WEIGHTS if has_parts else Evidence.NONE


def _ranks_by_folder(paths: Iterable[str]) -> dict[str, set[int]]:
    ranks: dict[str, set[int]] = {}
    for path in paths:
        if path.endswith(".distcp") and (data := re.fullmatch(_DATA, path)):
            ranks.setdefault(data[1] or "", set()).add(int(data[2]))
    return ranks


def check_layout(layout: Layout) -> Verdict:
    problems: list[Problem] = []
    folders = _ranks_by_folder(layout.paths)
    paths = set(layout.paths)
    for folder, ranks in folders.items():
        count = max(ranks) + 1
        if layout.listed:
            # On disk the metadata decides: a rank with nothing to store may write no file.
            if absent := holes(ranks, count):
                names = [f"{folder}__{rank}_0.distcp" for rank in absent]
                problems.append(missing_numbers("rank", absent, count, names))
        elif folder + METADATA not in paths:
            own = [f"{folder}__{rank}{METADATA}" for rank in range(count)]
            lacking = [name for name in own if name not in paths]
            if lacking:
                names = lacking if len(lacking) < count else [folder + METADATA]
                problems.append(missing(names, "it is written last, so the save did not finish"))
    return Verdict(
        problems,
        world_size=max((max(ranks) + 1 for ranks in folders.values()), default=None),
        written_last=METADATA if "" in folders else None,
    )


class Piece(NamedTuple):
    """One of the items that make up a data file."""

    offset: int
    length: int
    key: str
    shape: tuple[int, ...]  # of the whole tensor that it is a part of


class _Metadata(NamedTuple):
    keys: list[str]
    pieces: dict[str, list[Piece]]  # by file
    tensors: dict[str, tuple[int, dict[tuple[int, ...], int]]]  # elements in all, and by chunk


def read_metadata(file: BinaryIO, size: int) -> _Metadata:
    if size > MAX_PICKLE_BYTES:
        raise LimitError("the pickle", MAX_PICKLE_BYTES)
    metadata = fields_of(Outline(file, size, MAX_INDEX_OPCODES).value)
    if not isinstance(metadata.get("storage_data"), dict):
        raise corrupt("not the metadata of a distributed checkpoint")
    items = fields_of(metadata.get("state_dict_metadata"))
    items = {key: fields_of(item) for key, item in items.items() if isinstance(key, str)}
    shapes = {key: _shape(item.get("size")) for key, item in items.items()}
    pieces: dict[str, list[Piece]] = {}
    for index, item in ((fields_of(k), fields_of(v)) for k, v in metadata["storage_data"].items()):
        name, key = item.get("relative_path"), index.get("fqn")
        offset, length = as_count(item.get("offset")), as_count(item.get("length"))
        if not isinstance(name, str) or offset is None or length is None:
            raise corrupt("an entry of the metadata has no file or extent")
        key = key if isinstance(key, str) else ""
        pieces.setdefault(name, []).append(Piece(offset, length, key, shapes.get(key, ())))
    tensors = {
        key: (prod(shapes[key]), dict(map(_chunk, item["chunks"])))
        for key, item in items.items()
        if isinstance(item.get("chunks"), list)
    }
    return _Metadata(list(items), pieces, tensors)


def _shape(value: object) -> tuple[int, ...]:
    numbers = value.arguments[0] if isinstance(value, Call) and value.arguments else value
    return (
        tuple(as_count(n) or 0 for n in numbers[:64]) if isinstance(numbers, tuple | list) else ()
    )


def _chunk(value: object) -> tuple[tuple[int, ...], int]:
    fields = fields_of(value)
    return _shape(fields.get("offsets")), prod(_shape(fields.get("sizes")))


def _uncovered(of_each_rank: Iterable[_Metadata]) -> Iterator[Problem]:
    """Without collectives no file names the ranks, but each states the tensors' whole sizes."""
    tensors: dict[str, tuple[int, dict[tuple[int, ...], int]]] = {}
    for metadata in of_each_rank:
        for key, (size, chunks) in metadata.tensors.items():
            tensors.setdefault(key, (size, {}))[1].update(chunks)
    for key, (size, chunks) in tensors.items():
        if (found := sum(chunks.values())) < size:
            cause = f"those that are there hold {found:,} of the {size:,} values of {key}"
            yield missing(["the files of some ranks"], cause)
            return


def replicated_files(reader: Reader) -> set[str]:
    """Those with an item that not every rank wrote a piece of. The others load it from there."""
    files = set()
    for folder, ranks in _ranks_by_folder(reader.files).items():
        metadata = reader.read(folder + METADATA, read_metadata)
        files_of: dict[str, set[str]] = {}
        for name, pieces in metadata.pieces.items() if metadata else ():
            for piece in pieces:
                files_of.setdefault(piece.key, set()).add(name)
        for names in files_of.values():
            if _ranks_by_folder(names).get("") != ranks:
                files |= {folder + name for name in names}
    return files


def _check_data(file: BinaryIO, size: int, *, pieces: list[Piece], deep: bool) -> None:
    extents = {(piece.offset, piece.length) for piece in pieces}
    is_zips, last = file.read(4) == ZIP_MAGIC, max(extents)[0]
    # As safetensors, all tensors are one piece at the end, to whose start each of them points.
    has_tail = last + 10 <= size and is_safetensors(read_at(file, last, 10, size))
    require_size(size, max(map(sum, extents)), METADATA, exact=is_zips and not has_tail)
    if has_tail:
        read_header(open_slice(file, last, size - last), size - last)
    for offset, length in sorted(extents) if deep and is_zips else ():
        if read_at(file, offset, min(4, length), size) == ZIP_MAGIC:
            with open_zip(open_slice(file, offset, length), deep=True):
                pass


def inspect(reader: Reader, save: Checkpoint) -> Checkpoint:
    folders = _ranks_by_folder(reader.files)
    keys: list[str] = []
    world_size = save.world_size or 0
    without_collectives: dict[str, list[_Metadata]] = {}
    for path in reader.files:
        found = path.endswith(METADATA) and re.fullmatch(r"(.*/)?(?:__\d+)?\.metadata", path)
        if not found:
            continue
        folder = found[1] or ""
        # Other tools use this name too.
        is_ours = (
            folder in folders
            or save.format == NAME
            or reader.read(path, lambda file, _: b"torch.distributed" in file.read(64))
        )
        metadata = reader.read(path, read_metadata) if is_ours else None
        if metadata is None:
            continue
        if folder + METADATA not in reader.files:
            without_collectives.setdefault(folder, []).append(metadata)
        keys += [folder + key for key in metadata.keys]
        named = [folder + name for name in metadata.pieces]
        count = max((max(r) + 1 for r in _ranks_by_folder(named).values()), default=0)
        world_size = max(world_size, count)
        if absent := sorted(name for name in named if name not in reader.files):
            reader.report(_missing_data(absent, count, path))
        for name, pieces in metadata.pieces.items():
            reader.read(folder + name, partial(_check_data, pieces=pieces, deep=reader.deep))
    for of_each_rank in without_collectives.values():
        reader.report(*_uncovered(of_each_rank))
    # Only the metadata can tell whether a data file is whole.
    reader.opened.update(path for path in reader.files if path.endswith(".distcp"))

    if keys and save.resumable is None:
        if any(re.search(OPTIMIZER_KEY, key) for key in keys):
            save = save._replace(resumable=True)
        elif all(map(is_parameter_name, keys)):
            has_own_optimizer = any(file.role == "optimizer" for file in reader.files.values())
            save = save._replace(resumable=has_own_optimizer)
    return save._replace(world_size=world_size or None)


def _missing_data(names: list[str], count: int, metadata: str) -> Problem:
    ranks = sorted(set().union(*_ranks_by_folder(names).values()))
    if ranks:
        return missing_numbers("rank", ranks, count, names)
    return missing(names, f"named by {metadata}")


FORMAT = Format(
    NAME,
    inspect,
    recognise,
    check_layout,
    nests=True,
    folder_pattern=r"step-\d+",
    folder_number="step",
    one_index=True,
)
