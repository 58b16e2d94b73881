"""A safetensors file: a JSON header, then the tensors that it describes."""

from typing import Any, BinaryIO

from ckptflow.formats.common.damage import (
    MAX_HEADER_BYTES,
    DamageError,
    LimitError,
    corrupt,
    require_size,
)
from ckptflow.formats.common.decoding import as_count, as_dict, parse_json
from ckptflow.formats.common.reader import read_at


def is_safetensors(head: bytes) -> bool:
    return head[4:9] == b"\0\0\0\0{"


def read_header(file: BinaryIO, size: int) -> tuple[dict[str, dict[str, Any]], int]:
    """The tensors' entries, whose extents are sound, and the offset from which those count."""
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
    return header, 8 + length
