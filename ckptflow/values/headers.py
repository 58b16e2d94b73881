"""Finds out what kind of file each of a save's files is, and where its tensors lie."""

import math
import posixpath
import re
import threading
from collections.abc import Callable
from functools import partial
from struct import unpack
from typing import BinaryIO, TypeVar

from ckptflow.formats import dcp
from ckptflow.formats.common.content import HEAD_BYTES, is_pickle
from ckptflow.formats.common.damage import DamageError, corrupt
from ckptflow.formats.containers import safetensors, tars, tf_index
from ckptflow.formats.containers.hdf5 import HDF5_MAGIC
from ckptflow.formats.containers.msgpack import is_msgpack_map
from ckptflow.formats.containers.zips import ZIP_MAGIC
from ckptflow.model.checkpoints import Checkpoint, FileEntry
from ckptflow.values import zarr_layout
from ckptflow.values.flax_layout import flax_layout
from ckptflow.values.hdf5_layout import add_hdf5
from ckptflow.values.inflating import GZIP_MAGIC, InflateError
from ckptflow.values.layout import (
    WIDTHS,
    Counted,
    Layout,
    Member,
    Span,
    Tensor,
    UnreadError,
    as_sizes,
)
from ckptflow.values.members import gzip_members, tar_members, zip_members
from ckptflow.values.npy_layout import NPY_MAGIC, add_npy
from ckptflow.values.ranges import Ranges, Region, SourceError
from ckptflow.values.torch_layout import add_pickle, zip_layout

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
    "F8_E8M0": "float8_e8m0fnu",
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
_NAMELESS = "\0"
_BUNDLE_DATA = r"(.*)\.data-(\d{5})-of-(\d{5})"
# They belong to the weights, but hold none.
_DESCRIPTIONS = (".json", ".index", ".meta", ".pb", "_METADATA", "_sharding")


class Headers:
    """May be used from several threads."""

    def __init__(self, source: Ranges, root: str, save: Checkpoint) -> None:
        self._source, self._root, self._save = source, root, save
        self._files = {file.path: file for file in save.files}
        self._indexing = threading.Lock()
        self._pieces: dict[str, dict[str, list[dcp.Piece]]] = {}
        self._bundles: dict[str, tf_index.Index] = {}
        # Zarr spreads an array over files, so all arrays together count as one more.
        has_arrays = any(map(zarr_layout.describes_arrays, self._files))
        self.arrays = FileEntry(save.name, "weights", 0) if has_arrays else None

    def layout(self, entry: FileEntry) -> Layout:
        path, size = entry.path, entry.size or 0
        if entry is self.arrays:
            return zarr_layout.zarr_layout(self._files, self._region, f"{path}/")
        folder, name = posixpath.split(path.removeprefix(f"{self._save.name}/"))
        # Orbax used to keep small arrays, and at first all, in one file for each item.
        if size and self._save.format == "orbax" and name == "checkpoint":
            return flax_layout(self._region(path), folder)
        if not size or entry.role == "other" or path.endswith(_DESCRIPTIONS):
            return Layout()
        if self.arrays and zarr_layout.is_part_of_arrays(name):
            return Layout()
        if path.endswith(".distcp"):
            return self._dcp_layout(entry)
        if bundle := re.fullmatch(_BUNDLE_DATA, path):
            return self._bundle_layout(size, f"{bundle[1]}.index", int(bundle[2]), int(bundle[3]))
        region = self._region(path)
        head = region.head(HEAD_BYTES)
        if entry.role in ("weights", "optimizer"):
            return _layout_by_content(region, path, head)
        # Random states and schedulers hold nothing to judge, but their CRCs count.
        layout = zip_layout(region) if head.startswith(ZIP_MAGIC) else Layout()
        return Layout([], layout.members, layout.is_damaged)

    def boundaries(self, entry: FileEntry) -> list[int]:
        """Where the file's tensors start and end. None are known of a file that cannot be read."""
        try:
            layout = self.layout(entry._replace(role="weights"))
        except Exception:  # whatever a file holds, it must be archived
            return []
        members = [*layout.members, *layout.unjudged, *(each.member for each in layout.tensors)]
        return [edge for member in members for edge in (member.start, member.end)]

    def _region(self, path: str) -> Region:
        if path not in self._files:
            raise UnreadError(f"{path} is missing")
        size = self._files[path].size or 0
        return Region(self._source, posixpath.join(self._root, path), 0, size, is_plain=True)

    def _index(self, known: dict[str, T], path: str, read: Callable[[BinaryIO, int], T]) -> T:
        with self._indexing:
            if path not in known:
                region = self._region(path)
                known[path] = read(region.file(), region.size)
            return known[path]

    def named(self, entry: FileEntry, counted: Counted) -> Counted:
        """For a file of DCP that was read on a host without the index."""
        if not any(tensor.name.startswith(_NAMELESS) for tensor, *_ in counted.tensors):
            return counted
        pieces = {f"{_NAMELESS}{piece.offset}": piece for piece in self._pieces_in(entry)}

        def named(tensor: Tensor) -> Tensor:
            mark, dot, rest = tensor.name.partition(".")
            _, _, key, shape = pieces.get(mark) or dcp.Piece(0, 0, mark, ())
            return tensor._replace(name=key + dot + rest, shape=shape or tensor.shape)

        return counted._replace(tensors=[(named(t), a, b, c) for t, a, b, c in counted.tensors])

    def _pieces_in(self, entry: FileEntry) -> list[dcp.Piece]:
        folder, name = posixpath.split(entry.path)
        # Without collectives, each rank writes its own index.
        names = dcp.METADATA, name.rpartition("_")[0] + dcp.METADATA
        for path in (at for each in names if (at := posixpath.join(folder, each)) in self._files):
            pieces = self._index(self._pieces, path, lambda *file: dcp.read_metadata(*file).pieces)
            return pieces.get(name, [])
        return []

    def _dcp_layout(self, entry: FileEntry) -> Layout:
        layout, reached, whole = Layout(), 0, self._region(entry.path)
        pieces = self._pieces_in(entry) or _nameless_pieces(whole)
        for piece in sorted(pieces, key=lambda piece: piece.offset):
            if piece.offset < reached or piece.offset + piece.length > whole.size:
                raise UnreadError("its pieces overlap, or lie outside it")
            reached = piece.offset + piece.length
            rest = whole.part(piece.offset, whole.size - piece.offset)
            region = rest.part(0, piece.length).at_hand()
            head = (region if region.size >= 9 else rest).head(9)
            if safetensors.is_safetensors(head):  # it has all the tensors, and ends the file
                shapes = {each.key: each.shape for each in pieces}
                tensors = _safetensors_layout(rest).tensors
                layout.tensors += (t._replace(shape=shapes.get(t.name) or t.shape) for t in tensors)
                break
            if not head.startswith(ZIP_MAGIC) and any(head[:4]):  # zeros are a lost write
                raise UnreadError("its pieces are compressed")
            part = zip_layout(region, piece.key)
            layout.tensors += (t._replace(shape=piece.shape or t.shape) for t in part.tensors)
            layout.packed += part.packed
            layout.members += part.members
            layout.is_damaged |= part.is_damaged
            layout.failure = layout.failure or part.failure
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


def _nameless_pieces(file: Region) -> list[dcp.Piece]:
    """The zips that follow each other in it. The end of each tells where it begins."""
    pieces, end = list[dcp.Piece](), file.size
    while end:
        tail = file.part(max(0, end - 98), min(98, end)).read()
        if tail[-22:-18] != b"PK\5\6":
            if pieces or not safetensors.is_safetensors(file.head(9)):
                raise SourceError("its pieces cannot be found without the index")
            return [dcp.Piece(0, end, "", ())]
        is_zip64 = tail[-42:-38] == b"PK\6\7"
        size = (
            98 + unpack("<Q", tail[-34:-26])[0]
            if is_zip64
            else 22 + sum(unpack("<II", tail[-10:-2]))
        )
        end = file.part(end - size, size).start
        pieces.append(dcp.Piece(end, size, f"{_NAMELESS}{end}", ()))
    return pieces


def _layout_by_content(region: Region, path: str, head: bytes) -> Layout:
    if head.startswith(ZIP_MAGIC):
        return _any_zip_layout(region)
    if path.endswith(".safetensors") or safetensors.is_safetensors(head):
        return _safetensors_layout(region)
    layout = Layout()
    if is_pickle(head):
        add_pickle(layout, region)
    elif head.startswith(HDF5_MAGIC):
        add_hdf5(layout, region)
    elif head.startswith(NPY_MAGIC):
        add_npy(layout, region, posixpath.basename(path).removesuffix(".npy"))
    elif tars.is_tar(head):
        layout.inner_files = partial(tar_members, region)
    elif head.startswith(GZIP_MAGIC):
        layout.inner_files = partial(gzip_members, region)
    elif is_msgpack_map(head):
        return flax_layout(region)
    else:
        raise UnreadError("the values of this kind of file are not read")
    return layout


def _any_zip_layout(region: Region) -> Layout:
    """One of torch.save, a .keras file, an .npz, or a zip of other files of weights."""
    layout = zip_layout(region)
    if layout.tensors or layout.packed or layout.is_damaged or layout.failure:
        return layout
    members = zip_members(region)
    try:
        for name in [name for name in members if name.endswith((".npy", ".h5"))]:
            if name.endswith(".npy"):
                add_npy(layout, members.pop(name), name.removesuffix(".npy"))
            else:
                add_hdf5(layout, members.pop(name))
    except InflateError:
        layout.is_damaged = True
    except DamageError as error:
        layout.failure = error.with_traceback(None)  # the CRCs will tell if it is damage
    layout.inner_files = members.copy
    return layout


def _dense(name: str, shape: tuple[int, ...], dtype: str, start: int, size: int) -> Tensor:
    return Tensor(name, shape, Span(start, start + size, dtype), Member(start, start + size))


def _safetensors_layout(region: Region) -> Layout:
    header, base = safetensors.read_header(region.file(), region.size)
    base += region.start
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
