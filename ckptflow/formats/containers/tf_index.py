"""TensorFlow's sorted table: the .index of a bundle, and the old single-file checkpoint."""

from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

from ckptflow.formats.common.damage import MAX_HEADER_BYTES, MIB, LimitError, corrupt, truncated
from ckptflow.formats.common.reader import read_at
from ckptflow.formats.containers.wire import Cursor, crc32c, protobuf_fields

TABLE_MAGIC = bytes.fromhex("57fb808b247547db")
_FOOTER_BYTES = 48
_MAX_KEY_BYTES = 65536
_MAX_INDEX_BYTES, _ENTRY_BYTES = 512 * MIB, 200  # in memory
_STRING, _VARIANT = 7, 21  # their checksums cover something else than the stored bytes
INTEGER_TYPES = (3, 9)


class Tensor(NamedTuple):
    name: str
    dtype: int
    shard: int
    offset: int
    size: int
    crc: int
    shape: bytes  # for `dimensions`


class Index(NamedTuple):
    shard_count: int
    tensors: list[Tensor]


def has_table_footer(file: BinaryIO, size: int) -> bool:
    return size >= _FOOTER_BYTES and read_at(file, size - 8, 8, size) == TABLE_MAGIC


def check_table(file: BinaryIO, size: int, *, deep: bool) -> None:
    """The blocks of a single-file checkpoint hold the weights, so only `deep` reads them."""
    for offset, length in _block_extents(file, size):
        stored = int.from_bytes(read_at(file, offset + length + 1, 4, size), "little")
        if deep and _masked_crc(file, offset, length + 1, size) != stored:
            raise corrupt(f"the block at byte {offset:,} fails its checksum")


def read_index(file: BinaryIO, size: int) -> Index:
    if size > MAX_HEADER_BYTES:
        raise LimitError("the index", MAX_HEADER_BYTES)
    shard_count = names = 0
    tensors = []
    for extent in _block_extents(file, size):
        for key, value in _entries(_read_block(file, size, *extent)):
            # A name may repeat most of the one before, so a small index can spell out a lot.
            if (names := names + len(key) + _ENTRY_BYTES) > _MAX_INDEX_BYTES:
                raise LimitError("the unpacked index", _MAX_INDEX_BYTES)
            message = dict(protobuf_fields(value))
            fields = {n: v for n, v in message.items() if isinstance(v, int)}
            if key:
                dtype, shard, offset, length, crc = (fields.get(n, 0) for n in (1, 3, 4, 5, 6))
                name, shape = key.decode(errors="replace"), message.get(2)
                shape = shape if isinstance(shape, bytes) else b""
                tensors.append(Tensor(name, dtype, shard, offset, length, crc, shape))
            else:
                shard_count = fields.get(1, 0)
    if not 0 < shard_count < 100_000:
        raise corrupt("the index has no valid header")
    return Index(shard_count, tensors)


def dimensions(shape: bytes) -> list[int | bytes]:
    axes = (axis for number, axis in protobuf_fields(shape) if number == 2)
    return [dict(protobuf_fields(axis)).get(1, 0) for axis in axes if isinstance(axis, bytes)]


def check_tensor(file: BinaryIO, size: int, tensor: Tensor) -> None:
    checksummed = tensor.size and tensor.dtype not in (_STRING, _VARIANT)
    if checksummed and _masked_crc(file, tensor.offset, tensor.size, size) != tensor.crc:
        raise corrupt(f"tensor {tensor.name} fails its checksum")


def _block_extents(file: BinaryIO, size: int) -> Iterator[tuple[int, int]]:
    if not has_table_footer(file, size):
        raise truncated("the footer of the TensorFlow table is missing")
    footer = Cursor(read_at(file, size - _FOOTER_BYTES, _FOOTER_BYTES, size))
    _, _, offset, length = footer.varints(4)
    reached = 0
    for _, handle in _entries(_read_block(file, size, offset, length)):
        start, count = Cursor(handle).varints(2)
        if start < reached:
            raise corrupt("the blocks of the table overlap")
        reached = start + count + 1
        yield start, count


def _read_block(file: BinaryIO, size: int, offset: int, length: int) -> bytes:
    if length > MAX_HEADER_BYTES:
        raise LimitError("a block of the table", MAX_HEADER_BYTES)
    data = read_at(file, offset, length + 5, size)
    if mask(crc32c(data[:-4])) != int.from_bytes(data[-4:], "little"):
        raise corrupt(f"the block at byte {offset:,} fails its checksum")
    return _unsnappy(data[:length]) if data[length] else data[:length]


def _entries(block: bytes) -> Iterator[tuple[bytes, bytes]]:
    restarts = int.from_bytes(block[-4:], "little")
    cursor = Cursor(block[: -4 * (restarts + 1)])
    key = b""
    while cursor.remaining:
        shared, added, value_length = cursor.varints(3)
        key = key[:shared] + cursor.take(added)
        if len(key) > _MAX_KEY_BYTES:
            raise LimitError("a tensor's name", _MAX_KEY_BYTES)
        yield key, cursor.take(value_length)


def _unsnappy(data: bytes) -> bytes:
    """Early releases compressed blocks with Snappy: literals, and copies of earlier output."""
    cursor = Cursor(data)
    expected = min(cursor.varint(), MAX_HEADER_BYTES)
    output = bytearray()
    while cursor.remaining and len(output) <= expected:
        field, kind = divmod(cursor.take(1)[0], 4)
        if kind == 0:
            length = field if field < 60 else int.from_bytes(cursor.take(field - 59), "little")
            output += cursor.take(length + 1)
            continue
        if kind == 1:
            length, distance = (field & 7) + 4, (field >> 3) << 8 | cursor.take(1)[0]
        else:
            length, distance = field + 1, int.from_bytes(cursor.take(2 * kind - 2), "little")
        if not 0 < distance <= len(output):
            break
        start = len(output) - distance
        output += (output[start : start + length] * (length // distance + 1))[:length]
    if len(output) != expected:
        raise corrupt("a compressed block is malformed")
    return bytes(output)


def _masked_crc(file: BinaryIO, offset: int, length: int, size: int) -> int:
    crc = 0
    for start in range(offset, offset + length, 4 * MIB):
        crc = crc32c(read_at(file, start, min(4 * MIB, offset + length - start), size), crc)
    return mask(crc)


def mask(crc: int) -> int:
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF
