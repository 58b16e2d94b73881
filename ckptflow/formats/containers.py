"""Length checks for single files: safetensors, HDF5, MessagePack, tar and protobuf."""

from typing import BinaryIO

from ckptflow.formats.damage import (
    MAX_HEADER_BYTES,
    MAX_STATE_BYTES,
    DamageError,
    LimitError,
    corrupt,
    require_size,
    truncated,
)
from ckptflow.formats.reader import read_at
from ckptflow.formats.text import as_count, as_dict, parse_json
from ckptflow.formats.wire import protobuf_fields

HDF5_MAGIC = b"\x89HDF\r\n\x1a\n"
_MAX_MSGPACK_ITEMS = 5_000_000
# Type byte -> the width of its length field, and the bytes that follow besides that length.
_MSGPACK_BLOBS = {
    **{0xC4 + i: (1 << i, 0) for i in range(3)},
    **{0xC7 + i: (1 << i, 1) for i in range(3)},
    **{0xD9 + i: (1 << i, 0) for i in range(3)},
    **{first + i: (0, 1 << i) for first in (0xCC, 0xD0) for i in range(4)},
    **{0xD4 + i: (0, 1 + (1 << i)) for i in range(5)},
    **{0xA0 + i: (0, i) for i in range(32)},
    0xCA: (0, 4),
    0xCB: (0, 8),
}


def check_safetensors(file: BinaryIO, size: int) -> list[str]:
    """Returns the names of the tensors."""
    start = read_at(file, 0, 9, size)
    length = int.from_bytes(start[:8], "little")
    if start[8:] != b"{":
        raise corrupt("does not start with a safetensors header")
    if length > MAX_HEADER_BYTES:
        raise LimitError("the safetensors header", MAX_HEADER_BYTES)
    header_bytes = read_at(file, 8, length, size)
    try:
        header = as_dict(parse_json(header_bytes))
    except DamageError as error:
        raise corrupt(f"in the safetensors header, {error.cause}") from None
    header.pop("__metadata__", None)
    extents = []
    for name, tensor in header.items():
        match as_dict(tensor).get("data_offsets"):
            case [int(begin), int(end)] if begin <= end and as_count(end) is not None:
                extents.append((begin, end))
            case _:
                raise corrupt(f"the header has no valid extent for tensor {name[:80]!r}")
    covered = 0
    for begin, end in sorted(extents):
        if begin != covered:
            raise corrupt("the tensors in the header overlap or leave a hole")
        covered = end
    require_size(size, 8 + length + covered, "its header")
    return list(header)


def check_hdf5(file: BinaryIO, size: int) -> None:
    block = read_at(file, 0, 48, size) + file.read(32)
    version = block[8]
    if version > 3:
        raise corrupt(f"unknown HDF5 superblock version {version}")
    width, flags, addresses = (
        (block[13], block[20], 24 + 4 * version) if version < 2 else (block[9], block[11], 12)
    )
    if width not in (2, 4, 8, 16):
        raise corrupt("the HDF5 superblock is malformed")
    if flags & 1:
        raise truncated("the HDF5 file was not closed by its writer")
    end = int.from_bytes(block[addresses + 2 * width : addresses + 3 * width], "little")
    require_size(size, end, "its superblock", exact=False)


def is_msgpack_map(head: bytes) -> bool:
    return bool(head) and (0x81 <= head[0] <= 0x8F or head[0] in (0xDE, 0xDF))


def check_msgpack(file: BinaryIO, size: int) -> set[bytes]:
    """Steps over every value without reading the arrays. Returns the short strings met."""
    strings: set[bytes] = set()
    position, pending = 0, 1
    for _ in range(_MAX_MSGPACK_ITEMS):
        if not pending:
            require_size(size, position, "its content")
            return strings
        head = read_at(file, position, 1, size) + file.read(32)
        code = head[0]
        position, pending = position + 1, pending - 1
        if code in _MSGPACK_BLOBS:
            width, extra = _MSGPACK_BLOBS[code]
            position += width + extra + int.from_bytes(head[1 : 1 + width], "big")
            if 0xA0 <= code <= 0xBF:
                strings.add(head[1 : 1 + extra])
        elif 0x80 <= code <= 0x9F:
            pending += (code & 0x0F) * (2 if code < 0x90 else 1)
        elif 0xDC <= code <= 0xDF:
            width = 4 if code & 1 else 2
            position += width
            pending += int.from_bytes(head[1 : 1 + width], "big") * (2 if code >= 0xDE else 1)
        elif code == 0xC1:
            raise corrupt("not valid MessagePack")
    raise LimitError("the MessagePack content", _MAX_MSGPACK_ITEMS, "items")


def check_tar(file: BinaryIO, size: int) -> None:
    import tarfile

    try:
        with tarfile.open(fileobj=file, mode="r:") as archive:
            archive.getmembers()
            end = archive.offset
    except (tarfile.TarError, ValueError, OverflowError, MemoryError, RecursionError) as error:
        kind = "truncated" if "end of data" in str(error) else "corrupt"
        raise DamageError(kind, f"the tar archive is damaged ({error})") from None
    if any(read_at(file, end, 2 * tarfile.BLOCKSIZE, size)):
        raise corrupt("the tar archive has a damaged header")


def check_protobuf(file: BinaryIO, size: int) -> None:
    if size <= MAX_STATE_BYTES:  # a graph with constants in it is too large to hold for a check
        for _ in protobuf_fields(file.read(size)):
            pass
