"""TensorStore's OCDBT database, in which Orbax keeps arrays: a B+tree over plain data files.

The newest version is followed from the manifest to every byte that it refers to.
"""

import io
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import BinaryIO, NamedTuple

from ckptflow.formats.common.damage import (
    MAX_HEADER_BYTES,
    MIB,
    DamageError,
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
_MAX_KEY_BYTES = 4096


class _Extent(NamedTuple):
    base: str  # what the paths in a node that is stored here are relative to
    path: str
    offset: int
    length: int


class _Node(NamedTuple):
    children: list[tuple[bytes, _Extent]]  # each with what all its keys begin with
    values: list[tuple[bytes, _Extent | bytes]]


def items(
    open_file: Callable[[str], tuple[BinaryIO, int]], folder: str
) -> Iterator[tuple[str, bytes | tuple[str, int, int]]]:
    """Each key with its value, or with the file, offset and length at which that lies."""
    pending = [(b"", root) for root in _read_manifest(*open_file(folder + MANIFEST), base=folder)]
    seen = set()
    for prefix, extent in pending:
        if extent in seen or len(prefix) > _MAX_KEY_BYTES:
            raise corrupt("the OCDBT nodes are no tree")
        seen.add(extent)
        node = _read_node(*open_file(extent.path), node=extent)
        pending += [(prefix + key, child) for key, child in node.children]
        for key, value in node.values:
            name = (prefix + key).decode(errors="replace")
            yield name, value if isinstance(value, bytes) else value[1:]


def check_database(reader: Reader, folder: str) -> None:
    """`folder` holds the manifest, and ends in a slash unless it is empty."""
    nodes = reader.read(folder + MANIFEST, partial(_read_manifest, base=folder)) or []
    seen = set(nodes)
    ends: dict[str, int] = {}
    for node in nodes:
        ends.setdefault(node.path, 0)
        children, values = reader.read(node.path, partial(_read_node, node=node)) or _Node([], [])
        nodes += [child for _, child in children if child not in seen]
        seen.update(child for _, child in children)
        for value in (value for _, value in values if isinstance(value, _Extent)):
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


def _read_node(file: BinaryIO, size: int, *, node: _Extent) -> _Node:
    body = _unwrap(file, size, node.offset, node.length, _NODE_MAGIC)
    height = body.take(1)[0]
    files = _file_table(body, node.base)
    count = body.varint()
    shared, added = [0, *body.varints(count - 1)], body.varints(count)
    common = body.varints(count) if height else []  # how much of its key a subtree leaves out
    keys = _spelt_out(body, shared, added)
    if height:
        children = _extents(files, body.varints(count), body.varints(count), body.varints(count))
        return _Node([(key[:n], e) for key, n, e in zip(keys, common, children, strict=True)], [])
    sizes, kinds = body.varints(count), body.varints(count)
    lengths = [length for length, is_outside in zip(sizes, kinds, strict=True) if is_outside]
    outside = iter(_extents(files, body.varints(len(lengths)), body.varints(len(lengths)), lengths))
    entries = zip(keys, sizes, kinds, strict=True)
    return _Node([], [(key, next(outside) if kind else body.take(n)) for key, n, kind in entries])


def _spelt_out(body: Cursor, shared: list[int], added: list[int]) -> list[bytes]:
    """Names, each of which is stored as its difference from the one before."""
    if sum(shared) > MAX_HEADER_BYTES:
        raise LimitError("the names in an OCDBT node", MAX_HEADER_BYTES)
    names = [b""]
    for kept, count in zip(shared, added, strict=False):
        names.append(names[-1][:kept] + body.take(count))
    return names[1:]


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
    paths = zip(_spelt_out(body, shared, added), base_lengths, strict=True)
    return [
        (base + path[:length].decode(errors="replace"), base + path.decode(errors="replace"))
        for path, length in paths
    ]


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
    body = bytearray()
    for chunk in unzstd(io.BytesIO(data), "an OCDBT node"):
        body += chunk
        if len(body) > MAX_HEADER_BYTES:
            raise LimitError("an OCDBT node", MAX_HEADER_BYTES)
    return bytes(body)


def unzstd(file: BinaryIO, what: str) -> Iterator[bytes]:
    if sys.version_info >= (3, 14):
        from compression import zstd
    else:
        from backports import zstd

    try:
        with zstd.ZstdFile(file) as stream:
            while chunk := stream.read(MIB):
                yield chunk
    except (zstd.ZstdError, EOFError) as error:
        kind = "unreadable" if "memory" in str(error) else "corrupt"
        raise DamageError(kind, f"{what} cannot be decompressed") from None
