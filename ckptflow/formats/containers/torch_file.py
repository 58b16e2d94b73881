"""One file written by torch.save: whether it is whole, and the outline of what it holds."""

import io
import struct
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple

from ckptflow.formats.common.damage import MAX_PICKLE_BYTES, MIB, LimitError, corrupt, require_size
from ckptflow.formats.common.decoding import as_count, as_number
from ckptflow.formats.containers.pickles import Call, Outline
from ckptflow.formats.containers.zips import open_member, read_member

if TYPE_CHECKING:
    from zipfile import ZipFile

LEGACY_MAGIC = b"\x8a\x0a\x6c\xfc\x9c\x46"
_ITEM_SIZES = {
    **dict.fromkeys(("Byte", "Char", "Bool", "Untyped"), 1),
    **dict.fromkeys(("Half", "BFloat16", "Short"), 2),
    **dict.fromkeys(("Float", "Int"), 4),
    **dict.fromkeys(("Double", "Long", "ComplexFloat"), 8),
}
_STRUCT_CODES = {"Float": "<f", "Double": "<d", "Half": "<e", "Int": "<i", "Long": "<q"}
_MAX_SCALAR_STORAGE_BYTES = 4096
_MAX_HELD_PICKLE_BYTES = 16 * MIB  # a larger one has NumPy arrays in it, to be stepped over

Storages = dict[str, tuple[int, int]]  # where each starts and ends, by key


class Content(NamedTuple):
    value: Any
    number: Callable[[object], float | None] = as_number  # also reads tensors of one element


def pickle_name(archive: "ZipFile") -> str | None:
    names = (name for name in archive.namelist() if name.rpartition("/")[2] == "data.pkl")
    return min(names, default=None)


def read_zipped(archive: "ZipFile") -> Content | None:
    """The content of a zip, if torch.save wrote it. `number` works while the zip is open."""
    pickled = pickle_name(archive)
    if pickled is None:
        return None
    entry = archive.getinfo(pickled)
    if entry.compress_type or entry.file_size <= _MAX_HELD_PICKLE_BYTES:
        data = read_member(archive, pickled, MAX_PICKLE_BYTES)
        outline = Outline(io.BytesIO(data), len(data))
    else:
        outline = Outline(open_member(archive, entry), entry.file_size)

    def number(value: object) -> float | None:
        match value:
            case Call(arguments=((_, Call() as kind, str(key), *_), int(offset), () | (1,), *_)):
                member = f"{pickled.removesuffix('.pkl')}/{key}"
                try:
                    return _element(
                        read_member(archive, member, _MAX_SCALAR_STORAGE_BYTES), kind, offset
                    )
                except (KeyError, LimitError, struct.error):
                    return None
        return _plain_number(value)

    return Content(outline.value, number)


def _element(storage: bytes, kind: Call, offset: int) -> float:
    name = _storage_name(kind)
    if name == "BFloat16":  # the upper half of a float
        return float(struct.unpack("<f", b"\0\0" + storage[2 * offset : 2 * offset + 2])[0])
    return float(struct.unpack_from(_STRUCT_CODES[name], storage, offset * _ITEM_SIZES[name])[0])


def _plain_number(value: object) -> float | None:
    """A Python number, or a NumPy scalar, whose bytes protocol 2 spells as Latin-1 text."""
    match value:
        case Call(arguments=(Call(arguments=(str(dtype), *_)), Call(arguments=(str(raw), *_)))):
            code = {"f4": "<f", "f8": "<d", "i4": "<i", "i8": "<q"}.get(dtype)
            if code and len(raw) == struct.calcsize(code):
                return float(struct.unpack(code, raw.encode("latin-1", "replace"))[0])
    return as_number(value)


def read_unzipped(file: BinaryIO, size: int) -> tuple[Content, Storages | None]:
    """As `read_legacy`, but also of a plain pickle, which has no storages."""
    is_legacy = LEGACY_MAGIC in file.read(20)
    file.seek(0)
    return read_legacy(file, size) if is_legacy else (Content(Outline(file, size).value), {})


def read_legacy(file: BinaryIO, size: int) -> tuple[Content, Storages | None]:
    """The format before PyTorch 1.6: five pickles, then each storage behind an 8-byte count.

    A storage of an unknown type leaves the places of all unknown, and the length unverified.
    """
    *_, outline, keys = [Outline(file, size) for _ in range(5)]
    if not isinstance(keys.value, list):
        raise corrupt("the list of storages is malformed")
    content, lengths = Content(outline.value, _plain_number), {}
    for storage in outline.storages:
        match storage:
            case ("storage", Call() as kind, str(key), _, count, *_):
                item_size, items = _ITEM_SIZES.get(_storage_name(kind)), as_count(count)
                if item_size is None or items is None:
                    return content, None
                lengths[key] = item_size * items
    listed = [key for key in keys.value if isinstance(key, str) and key in lengths]
    extents, end = {}, file.tell()
    for key in dict.fromkeys([*listed, *lengths]):
        extents[key] = (end + 8, end + 8 + lengths[key])
        end += 8 + lengths[key]
    require_size(size, end, "its list of tensors", exact=False)
    return content, extents


def _storage_name(kind: Call) -> str:
    return kind.function.rpartition(".")[2].removesuffix("Storage")
