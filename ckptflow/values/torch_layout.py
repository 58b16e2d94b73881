"""The tensors of a pickle, or of a file that torch.save wrote, from the pickle's outline."""

import codecs
from collections.abc import Iterator
from functools import partial
from typing import Any

from ckptflow.formats.common.damage import DamageError, corrupt
from ckptflow.formats.containers.pickles import Blob, Call, Outline
from ckptflow.formats.containers.torch_file import pickle_name, read_unzipped
from ckptflow.formats.containers.zips import open_zip
from ckptflow.values.layout import (
    MAX_NAME,
    WIDTHS,
    Array,
    Layout,
    Member,
    Owner,
    Tensor,
    UnreadError,
    as_sizes,
    float_type,
    joined,
    span_of,
)
from ckptflow.values.members import zip_member
from ckptflow.values.ranges import Region, region_of

_STORAGE_TYPES = {
    "DoubleStorage": "float64",
    "FloatStorage": "float32",
    "BFloat16Storage": "bfloat16",
    "HalfStorage": "float16",
}
# Attributes of modules and of distributed tensors that are no part of a tensor's name.
_UNNAMED = ("_modules", "_parameters", "_local_tensor", "tensor")
_CONTAINERS = (dict, list, tuple, Call)


def zip_layout(region: Region, name: str = "") -> Layout:
    """Of any zip. `name` heads its tensors' names."""
    members: dict[str, Member] = {}
    try:
        with open_zip(region.file(), deep=False) as archive:
            for entry in (entry for entry in archive.infolist() if not entry.compress_type):
                start = zip_member(region, archive, entry).start
                members[entry.filename] = Member(
                    start, start + entry.file_size, getattr(entry, "CRC", 0)
                )
            pickled, compressed = pickle_name(archive), set(archive.namelist()) - members.keys()
            content = zip_member(region, archive, archive.getinfo(pickled)) if pickled else None
    except DamageError as error:
        if error.kind == "unreadable":
            raise
        return Layout(is_damaged=True)
    layout = Layout(members=[member for member in members.values() if member.crc])
    if pickled and content:
        folder = pickled.removesuffix(".pkl") + "/"
        # TorchScript compresses its code, but never a storage.
        if any(each.startswith(folder) for each in compressed):
            raise UnreadError("its tensors are compressed")
        order = members.get(pickled.removesuffix("data.pkl") + "byteorder")
        if order and order.end - order.start == len(b"big"):
            raise UnreadError("its tensors are big-endian")
        storages = {key.removeprefix(folder): member for key, member in members.items()}
        try:
            _add_all(layout, content, Outline(content.file(), content.size).value, name, storages)
        except DamageError as error:
            layout.failure = error.with_traceback(None)  # the CRCs will tell if it is damage
    return layout


def add_pickle(layout: Layout, region: Region, name: str = "") -> None:
    content, storages = read_unzipped(region.file(), region.size)
    if storages is None:
        raise UnreadError("it holds a storage of an unknown type")
    members = {key: Member(*extent) for key, extent in storages.items()}
    _add_all(layout, region, content.value, name, members)


def _add_all(
    layout: Layout, pickle: Region, root: object, root_name: str, storages: dict[str, Member]
) -> None:
    pending: list[tuple[Any, str, bool]] = [(root, root_name, False)]
    seen = set()  # a pickle may refer to one container many times, or from within itself
    owners: dict[int, Owner] = {}  # by the id of a tensor
    while pending:
        value, name, is_parameter = pending.pop()
        if arguments := _tensor_arguments(value):
            tensors = _tensor(name, arguments, storages, is_parameter)
            layout.tensors += (each._replace(owner=owners.get(id(value))) for each in tensors)
        elif id(value) not in seen:
            seen.add(id(value))
            if found := _array(value, name):
                _add_array(layout, pickle, *found, seen)
                continue
            owners.update(_owners_in(value))
            # With `keep_vars`, and in whole modules, parameters are pickled as such.
            is_parameter = isinstance(value, Call) and "._rebuild_parameter" in value.function
            pending += reversed([(*child, is_parameter) for child in _children(value, name)])


def _owners_in(value: object) -> Iterator[tuple[int, Owner]]:
    match value:
        case {"state": dict(states), "param_groups": list(groups)}:
            states = dict(states)
            for at, group in enumerate(each for each in groups if isinstance(each, dict)):
                numbers, names = group.get("params"), group.get("param_names")
                for index, number in enumerate(numbers if isinstance(numbers, list) else ()):
                    is_number = isinstance(number, int) and 0 <= number < 1 << 31
                    if is_number and isinstance(state := states.pop(number, None), dict):
                        name = names[index : index + 1] if isinstance(names, list) else []
                        said = name[0][:MAX_NAME] if name and isinstance(name[0], str) else ""
                        yield from ((id(each), Owner(number, at, said)) for each in state.values())


def _children(value: object, name: str) -> Iterator[tuple[object, str]]:
    if _is_optimizer_state(value) and not ("optim" in name.lower() or "opt_state" in name):
        name = joined(name, "optimizer")
    if isinstance(value, Call):
        yield from ((part, name) for part in (*value.arguments, value.state))
    elif isinstance(value, dict | list | tuple):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        for index, (key, child) in enumerate(items):
            if isinstance(child, _CONTAINERS):
                is_plain = isinstance(key, str) or (isinstance(key, int) and 0 <= key < 1 << 63)
                yield child, name if key in _UNNAMED else joined(name, key if is_plain else index)


def _is_optimizer_state(value: object) -> bool:
    match value:
        # Protocols 0 and 1 give the class as an argument.
        case Call(function="copy_reg._reconstructor", arguments=(Call(function=kind), *_)):
            return kind.startswith("optax.")
        case Call(function=kind):
            return kind.startswith("optax.")
    return isinstance(value, dict) and "param_groups" in value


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
                yield Tensor(
                    name, shape, span, storages[key], "parameter" if is_parameter else None
                )
        case _:
            raise corrupt(f"tensor {name} is malformed")


def _last_part(call: Call) -> str:
    return call.function.rpartition(".")[2]


def _array(value: object, name: str) -> tuple[Array, object] | None:
    """An array of NumPy or JAX and its data, if it holds floating-point numbers."""
    if not (isinstance(value, Call) and value.function.startswith(("numpy.", "jax."))):
        return None
    match value.function.rpartition(".")[2], value.arguments, value.state:
        case (
            ("_reconstruct", _, (_, shape, dtype, _, data))
            | ("_frombuffer", (data, dtype, shape, *_), _)
            | ("_reconstruct_array", (_, _, (_, shape, dtype, _, data), *_), _)
            | ("reconstruct_device_array", (_, _, (_, shape, dtype, _, data), *_), _)
        ):
            found = _type_of(dtype)
            return (Array(name, as_sizes(shape), *found), data) if found else None
    return None


def _type_of(dtype: object) -> tuple[str, bool] | None:
    match dtype:
        # A type of ml_dtypes is given as its class. One with named fields is no number.
        case Call(
            arguments=(str(name) | Call(function=name), *_), state=(_, str(order), _, None, *_)
        ):
            return float_type(order + name.rpartition(".")[2])
    return None


def _add_array(layout: Layout, pickle: Region, array: Array, data: object, seen: set[int]) -> None:
    if isinstance(data, Call) and data.function == "_codecs.encode" and data.arguments:
        data = data.arguments[0]
    if not array.size or id(data) in seen:
        return
    seen.add(id(data))
    match data:
        case Blob(start, size, None | "latin-1"):
            layout.add(array, pickle.part(start, size))
        case Blob(start, size, str(encoding)):
            layout.add_packed(array, partial(_spelt_as_text, pickle.part(start, size), encoding))
        case bytes():
            layout.add(array, region_of(data))
        case str():
            layout.add(array, region_of(data.encode("latin-1", "replace")))
        case _:
            raise UnreadError(f"the values of {array.name[:80]} are not in the pickle")


def _spelt_as_text(region: Region, encoding: str) -> Iterator[bytes]:
    try:
        for text in codecs.iterdecode(region.chunks(), encoding):
            yield text.encode("latin-1")
    except (UnicodeError, DeprecationWarning):
        raise corrupt("the bytes of an array are malformed") from None
