"""The tensors of a file that torch.save wrote, from the outline of its pickle."""

import io
import struct
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, BinaryIO

from ckptflow.formats.common.damage import MAX_PICKLE_BYTES, DamageError, corrupt
from ckptflow.formats.common.reader import read_at
from ckptflow.formats.containers.pickles import Call, Outline
from ckptflow.formats.containers.torch_file import legacy_storages, pickle_name
from ckptflow.formats.containers.zips import ZIP_MAGIC, open_zip, read_member
from ckptflow.values.layout import WIDTHS, Layout, Member, Tensor, UnreadError, as_sizes, span_of

if TYPE_CHECKING:
    from zipfile import ZipInfo

_STORAGE_TYPES = {
    "DoubleStorage": "float64",
    "FloatStorage": "float32",
    "BFloat16Storage": "bfloat16",
    "HalfStorage": "float16",
}
# Attributes of modules and of distributed tensors that are no part of a tensor's name.
_UNNAMED = ("_modules", "_parameters", "_local_tensor", "tensor")
_MAX_NAME = 400
_CONTAINERS = (dict, list, tuple, Call)


def zip_layout(file: BinaryIO, size: int, base: int = 0, name: str = "") -> Layout:
    """Of any zip. `base` is where it starts in its file, and `name` heads its tensors' names."""
    try:
        with open_zip(file, deep=False) as archive:
            stored = [entry for entry in archive.infolist() if not entry.compress_type]
            members = {entry.filename: _member(file, size, entry, base) for entry in stored}
            pickled = pickle_name(archive)
            if pickled and len(stored) < len(archive.infolist()):
                # TorchScript compresses its code, but never a storage.
                names = set(archive.namelist()) - members.keys()
                if any(each.startswith(pickled.removesuffix(".pkl") + "/") for each in names):
                    raise UnreadError("its tensors are compressed")
            data = read_member(archive, pickled, MAX_PICKLE_BYTES) if pickled else b""
    except DamageError as error:
        if error.kind == "unreadable":
            raise
        return Layout(is_damaged=True)
    layout = Layout(members=[member for member in members.values() if member.crc])
    if pickled:
        order = members.get(pickled.removesuffix("data.pkl") + "byteorder")
        if order and order.end - order.start == len(b"big"):
            raise UnreadError("its tensors are big-endian")
        folder = pickled.removesuffix(".pkl") + "/"
        storages = {key.removeprefix(folder): member for key, member in members.items()}
        layout.tensors += _tensors(Outline(io.BytesIO(data), len(data)).value, name, storages)
    return layout


def _member(file: BinaryIO, size: int, entry: "ZipInfo", base: int) -> Member:
    header = read_at(file, entry.header_offset, 30, size)
    start = entry.header_offset + 30 + sum(struct.unpack("<HH", header[26:]))
    if not header.startswith(ZIP_MAGIC) or start + entry.file_size > size:
        raise corrupt("a member's header is damaged")
    return Member(base + start, base + start + entry.file_size, getattr(entry, "CRC", 0))


def legacy_layout(file: BinaryIO, size: int) -> Layout:
    value, extents = legacy_storages(file, size)
    if extents is None:
        raise UnreadError("it holds a storage of an unknown type")
    storages = {key: Member(*extent) for key, extent in extents.items()}
    return Layout(list(_tensors(value, "", storages)))


def _tensors(root: object, root_name: str, storages: dict[str, Member]) -> Iterator[Tensor]:
    pending: list[tuple[Any, str, bool]] = [(root, root_name, False)]
    seen = set()  # a pickle may refer to one container many times, or from within itself
    while pending:
        value, name, is_parameter = pending.pop()
        if arguments := _tensor_arguments(value):
            yield from _tensor(name, arguments, storages, is_parameter)
        elif id(value) not in seen:
            seen.add(id(value))
            # With `keep_vars`, and in whole modules, parameters are pickled as such.
            is_parameter = isinstance(value, Call) and "._rebuild_parameter" in value.function
            pending += reversed([(*child, is_parameter) for child in _children(value, name)])


def _children(value: object, name: str) -> Iterator[tuple[object, str]]:
    if isinstance(value, Call):
        yield from ((part, name) for part in (*value.arguments, value.state))
    elif isinstance(value, dict | list | tuple):
        if isinstance(value, dict) and "param_groups" in value and "optim" not in name.lower():
            name = _joined(name, "optimizer")
        items = value.items() if isinstance(value, dict) else enumerate(value)
        for index, (key, child) in enumerate(items):
            if isinstance(child, _CONTAINERS):
                is_plain = isinstance(key, str) or (isinstance(key, int) and 0 <= key < 1 << 63)
                yield child, name if key in _UNNAMED else _joined(name, key if is_plain else index)


def _joined(name: str, key: str | int) -> str:
    last = str(key)[:_MAX_NAME]
    return f"{name}.{last}"[:_MAX_NAME] if name else last


def _tensor_arguments(value: object) -> tuple[Any, ...] | None:
    if not isinstance(value, Call):
        return None
    function, arguments = value.function, value.arguments
    if "._rebuild_from_type" in function:  # a subclass, or a tensor with attributes
        match arguments:
            case (Call() as inner, _, tuple(arguments), *_):
                function = inner.function
    return arguments if function.startswith("torch._utils._rebuild_tensor") else None


def _tensor(
    name: str, arguments: tuple[Any, ...], storages: dict[str, Member], is_parameter: bool
) -> Iterator[Tensor]:
    match arguments:
        case (("storage", Call() as kind, str(key), *_), int(offset), sizes, strides, *rest):
            # Types without a storage class of their own, such as fp8, are an argument.
            types = [_last_part(each) for each in rest if isinstance(each, Call)]
            dtype = _STORAGE_TYPES.get(_last_part(kind)) or next(iter(types), "")
            shape, steps = as_sizes(sizes), as_sizes(strides)
            if dtype in WIDTHS and all(shape):
                if key not in storages or len(shape) != len(steps):
                    raise corrupt(f"tensor {name} has no storage that fits it")
                span = span_of(storages[key], dtype, offset, shape, steps)
                yield Tensor(name, shape, span, storages[key], is_parameter)
        case _:
            raise corrupt(f"tensor {name} is malformed")


def _last_part(call: Call) -> str:
    return call.function.rpartition(".")[2]
