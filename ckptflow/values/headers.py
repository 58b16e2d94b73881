"""Finds out what kind of file each of a save's files is, and where its tensors lie."""

import math
import posixpath
import re
import threading
from collections.abc import Callable
from typing import BinaryIO, NamedTuple, TypeVar

from ckptflow.formats.common.damage import corrupt
from ckptflow.formats.common.decoding import as_count, as_dict
from ckptflow.formats.containers import safetensors, tf_index
from ckptflow.formats.containers.pickles import MAX_INDEX_OPCODES, Call, Outline, fields_of
from ckptflow.formats.containers.torch_file import LEGACY_MAGIC
from ckptflow.formats.containers.zips import ZIP_MAGIC
from ckptflow.model.saves import FileEntry, Save
from ckptflow.sources.base import FileSource
from ckptflow.values.layout import WIDTHS, Layout, Member, Span, Tensor, UnreadError, as_sizes
from ckptflow.values.ranges import open_range
from ckptflow.values.torch_layout import legacy_layout, zip_layout

T = TypeVar("T")
_SAFETENSORS_TYPES = {
    "F64": "float64",
    "F32": "float32",
    "BF16": "bfloat16",
    "F16": "float16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
}
_TENSORFLOW_TYPES = {
    2: "float64",
    1: "float32",
    14: "bfloat16",
    19: "float16",
    24: "float8_e5m2",
    25: "float8_e4m3fn",
    26: "float8_e4m3fnuz",
    28: "float8_e5m2fnuz",
}
_BUNDLE_DATA = r"(.*)\.data-(\d{5})-of-(\d{5})"
_DESCRIPTIONS = (".json", ".index", ".meta", ".pb")  # they belong to the weights, but hold none


class _Piece(NamedTuple):
    """One of the zips that make up a data file of a distributed checkpoint."""

    offset: int
    length: int
    name: str
    shape: tuple[int, ...] | None


class Headers:
    """May be used from several threads."""

    def __init__(self, source: FileSource, root: str, save: Save) -> None:
        self._source, self._root = source, root
        self._files = {file.path: file for file in save.files}
        self._indexing = threading.Lock()
        self._pieces: dict[str, dict[str, list[_Piece]]] = {}
        self._bundles: dict[str, tf_index.Index] = {}

    def layout(self, entry: FileEntry) -> Layout:
        path, size = entry.path, entry.size or 0
        holds_tensors = entry.role in ("weights", "optimizer")
        if not size or entry.role == "other" or path.endswith(_DESCRIPTIONS):
            return Layout()
        if path.endswith(".distcp"):
            return self._dcp_layout(entry)
        if bundle := re.fullmatch(_BUNDLE_DATA, path):
            return self._bundle_layout(size, f"{bundle[1]}.index", int(bundle[2]), int(bundle[3]))
        with self._open(path, 0, size) as file:
            head = file.read(20)
            file.seek(0)
            if head.startswith(ZIP_MAGIC):
                layout = zip_layout(file, size)
                # Random states and schedulers hold nothing to judge, but their CRCs count.
                return layout if holds_tensors else Layout([], layout.members, layout.is_damaged)
            if not holds_tensors:
                return Layout()
            if path.endswith(".safetensors"):
                return _safetensors_layout(file, size)
            if LEGACY_MAGIC in head:
                return legacy_layout(file, size)
        raise UnreadError("the values of this kind of file are not read")

    def boundaries(self, entry: FileEntry) -> list[int]:
        """Where the file's tensors start and end. None are known of a file that cannot be read."""
        try:
            layout = self.layout(entry._replace(role="weights"))
        except Exception:  # whatever a file holds, it must be archived
            return []
        members = [*layout.members, *layout.unjudged, *(each.member for each in layout.tensors)]
        return [edge for member in members for edge in (member.start, member.end)]

    def _open(self, path: str, start: int, size: int) -> BinaryIO:
        return open_range(self._source, posixpath.join(self._root, path), start, size)

    def _index(self, known: dict[str, T], path: str, read: Callable[[BinaryIO, int], T]) -> T:
        with self._indexing:
            if path not in known:
                if path not in self._files:
                    raise UnreadError(f"{path} is missing")
                size = self._files[path].size or 0
                with self._open(path, 0, size) as file:
                    known[path] = read(file, size)
            return known[path]

    def _dcp_layout(self, entry: FileEntry) -> Layout:
        folder, name = posixpath.split(entry.path)
        metadata = posixpath.join(folder, ".metadata")
        if metadata not in self._files:  # without collectives, each rank writes its own
            metadata = posixpath.join(folder, name.rpartition("_")[0] + ".metadata")
        layout, reached = Layout(), 0
        pieces = self._index(self._pieces, metadata, _read_pieces).get(name, [])
        for piece in sorted(pieces, key=lambda piece: piece.offset):
            if piece.offset < reached or piece.offset + piece.length > (entry.size or 0):
                raise UnreadError("its pieces overlap, or lie outside it")
            reached = piece.offset + piece.length
            with self._open(entry.path, piece.offset, piece.length) as file:
                # Zeros are a lost write. Anything else is safetensors, or compressed.
                if (head := file.read(4)) != ZIP_MAGIC and any(head):
                    raise UnreadError("its pieces are not zips")
                part = zip_layout(file, piece.length, piece.offset, piece.name)
            layout.tensors += (t._replace(shape=piece.shape or t.shape) for t in part.tensors)
            layout.members += part.members
            layout.is_damaged |= part.is_damaged
        return layout

    def _bundle_layout(self, size: int, path: str, shard: int, shard_count: int) -> Layout:
        index = self._index(self._bundles, path, tf_index.read_index)
        layout = Layout()
        # Files of another count are left over from an earlier save under this prefix.
        for tensor in index.tensors if shard_count == index.shard_count else ():
            dtype = _TENSORFLOW_TYPES.get(tensor.dtype)
            if dtype and tensor.shard == shard and tensor.size:
                if tensor.offset + tensor.size > size or tensor.size % WIDTHS[dtype]:
                    raise corrupt("a tensor lies outside it")
                # The key of a slice is its tensor's name between NULs, then its extent.
                name = tensor.name.lstrip("\0").partition("\0")[0]
                name = name.replace("/.ATTRIBUTES/VARIABLE_VALUE", "")
                shape = as_sizes(tf_index.dimensions(tensor.shape))
                layout.tensors.append(_dense(name, shape, dtype, tensor.offset, tensor.size))
        return layout


def _dense(name: str, shape: tuple[int, ...], dtype: str, start: int, size: int) -> Tensor:
    return Tensor(name, shape, Span(start, start + size, dtype), Member(start, start + size))


def _safetensors_layout(file: BinaryIO, size: int) -> Layout:
    header, base = safetensors.read_header(file, size)
    layout = Layout()
    for name, entry in header.items():
        dtype, (start, end) = entry.get("dtype"), entry["data_offsets"]
        if isinstance(dtype, str) and dtype in _SAFETENSORS_TYPES and start < end:
            dtype, shape = _SAFETENSORS_TYPES[dtype], as_sizes(entry.get("shape"))
            if math.prod(shape) * WIDTHS[dtype] != end - start:
                raise corrupt(f"the shape of tensor {name[:80]} does not fit its bytes")
            layout.tensors.append(_dense(name, shape, dtype, base + start, end - start))
        else:
            layout.unjudged.append(Member(base + start, base + end))
    return layout


def _read_pieces(file: BinaryIO, size: int) -> dict[str, list[_Piece]]:
    metadata = fields_of(Outline(file, size, MAX_INDEX_OPCODES).value)
    wholes = as_dict(metadata.get("state_dict_metadata"))
    pieces: dict[str, list[_Piece]] = {}
    for key, value in as_dict(metadata.get("storage_data")).items():
        item, name = fields_of(value), fields_of(key).get("fqn")
        path = item.get("relative_path")
        offset, length = as_count(item.get("offset")), as_count(item.get("length"))
        if not isinstance(path, str) or offset is None or length is None:
            raise corrupt("an entry of its metadata has no file or extent")
        name = name if isinstance(name, str) else ""
        match fields_of(wholes.get(name)).get("size"):
            case Call(arguments=(sizes,)):
                shape: tuple[int, ...] | None = as_sizes(sizes)
            case _:
                shape = None
        pieces.setdefault(path, []).append(_Piece(offset, length, name, shape))
    return pieces
