"""TensorStore's OCDBT database, in which Orbax keeps arrays: a B+tree over plain data files.

The newest version is followed from the manifest to every byte that it refers to.
"""

import io
import sys
from functools import partial
from typing import BinaryIO, NamedTuple

from ckptflow.formats.common.damage import (
    MAX_HEADER_BYTES,
    MIB,
    LimitError,
    corrupt,
    missing,
    require_size,
)
from ckptflow.formats.common.reader import Reader, read_at
from ckptflow.formats.containers.wire import Cursor, crc32c

MANIFEST = "manifest.ocdbt"
_MANIFEST_MAGIC = bytes.fromhex("0cdb3a2a")
_NODE_MAGIC = bytes.fromhex("0cdb20de")
_MAX_PATH_BYTES = 4096


class _Extent(NamedTuple):
    base: str  # what the paths in a node that is stored here are relative to
    path: str
    offset: int
    length: int


def check_database(reader: Reader, folder: str) -> None:
    """`folder` holds the manifest, and ends in a slash unless it is empty."""
    nodes = reader.read(folder + MANIFEST, partial(_read_manifest, base=folder)) or []
    seen = set(nodes)
    ends: dict[str, int] = {}
    for node in nodes:
        ends.setdefault(node.path, 0)
        children, values = reader.read(node.path, partial(_read_node, node=node)) or ([], [])
        nodes += [child for child in children if child not in seen]
        seen.update(children)
        for value in values:
            ends[value.path] = max(ends.get(value.path, 0), value.offset + value.length)
    if absent := sorted(path for path in ends if path not in reader.files):
        reader.report(missing(absent, f"{folder}{MANIFEST} refers to it"))
    for path, end in ends.items():
        reader.read(path, partial(_check_end, end=end))


def check_data_file(file: BinaryIO, size: int) -> None:
    """Covers the files that only older versions refer to, as far as they describe themselves."""
    head = file.read(12)
    if head.startswith(_NODE_MAGIC):
        require_size(size, int.from_bytes(head[4:], "little"), "its header", exact=False)


def _check_end(_: BinaryIO, size: int, *, end: int) -> None:
    require_size(size, end, "the OCDBT tree", exact=False)


def _read_manifest(file: BinaryIO, size: int, *, base: str) -> list[_Extent]:
    body = _unwrap(file, size, 0, size, _MANIFEST_MAGIC)
    body.take(16)  # the database's id
    kind, _, _ = body.varints(3)
    body.take(1)  # the arity of the version tree
    if body.varint():
        body.take(4)  # the compression level
    if kind:
        return []  # versions in numbered manifests, which Orbax does not use
    files = _file_table(body, base)
    count = body.varint()
    body.varints(count)  # generations
    body.take(count)  # heights
    ids, offsets, lengths = (body.varints(count)[-1:] for _ in range(3))
    roots = _extents(files, ids, offsets, lengths)
    return [root for root in roots if root.path != root.base]  # no path: an empty tree


def _read_node(file: BinaryIO, size: int, *, node: _Extent) -> tuple[list[_Extent], list[_Extent]]:
    """The node's children, and its values that are stored outside it."""
    body = _unwrap(file, size, node.offset, node.length, _NODE_MAGIC)
    height = body.take(1)[0]
    files = _file_table(body, node.base)
    count = body.varint()
    body.varints(count - 1)  # the keys' shared prefixes
    key_bytes = sum(body.varints(count))
    if height:
        body.varints(count)  # the subtrees' shared prefixes
        body.take(key_bytes)
        return _extents(files, body.varints(count), body.varints(count), body.varints(count)), []
    body.take(key_bytes)
    sizes, kinds = body.varints(count), body.varints(count)
    lengths = [length for length, is_outside in zip(sizes, kinds, strict=True) if is_outside]
    return [], _extents(files, body.varints(len(lengths)), body.varints(len(lengths)), lengths)


def _extents(
    files: list[tuple[str, str]], ids: list[int], offsets: list[int], lengths: list[int]
) -> list[_Extent]:
    if any(number >= len(files) for number in ids):
        raise corrupt("an OCDBT node refers to a file that it does not list")
    return [_Extent(*files[n], *extent) for n, *extent in zip(ids, offsets, lengths, strict=True)]


def _file_table(body: Cursor, base: str) -> list[tuple[str, str]]:
    count = body.varint()
    shared = [0, *body.varints(count - 1)]
    added, base_lengths = body.varints(count), body.varints(count)
    files = []
    path = b""
    for index in range(count):
        path = path[: shared[index]] + body.take(added[index])
        if len(path) > _MAX_PATH_BYTES:
            raise LimitError("a path in an OCDBT node", _MAX_PATH_BYTES)
        inner_base = path[: base_lengths[index]].decode(errors="replace")
        files.append((base + inner_base, base + path.decode(errors="replace")))
    return files


def _unwrap(file: BinaryIO, size: int, offset: int, length: int, magic: bytes) -> Cursor:
    if length > MAX_HEADER_BYTES:
        raise LimitError("an OCDBT node", MAX_HEADER_BYTES)
    data = read_at(file, offset, max(length, 18), size)
    if not data.startswith(magic):
        raise corrupt("not an OCDBT manifest or node")
    require_size(length, int.from_bytes(data[4:12], "little"), "its header")
    if crc32c(data[:-4]) != int.from_bytes(data[-4:], "little"):
        raise corrupt("an OCDBT node fails its checksum")
    header = Cursor(data[12:-4])
    _, is_compressed = header.varints(2)
    body = header.take(header.remaining)
    return Cursor(_decompress(body) if is_compressed else body)


def _decompress(data: bytes) -> bytes:
    if sys.version_info >= (3, 14):
        from compression import zstd
    else:
        from backports import zstd

    body = bytearray()
    try:
        with zstd.ZstdFile(io.BytesIO(data)) as stream:
            while chunk := stream.read(MIB):
                body += chunk
                if len(body) > MAX_HEADER_BYTES:
                    raise LimitError("an OCDBT node", MAX_HEADER_BYTES)
    except (zstd.ZstdError, EOFError):
        raise corrupt("an OCDBT node cannot be decompressed") from None
    return bytes(body)
