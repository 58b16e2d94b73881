"""Files with real tensors in them, written without any framework."""

import json
import pickle
import struct
from typing import NamedTuple

import numpy as np

from tests.formats import builders as b

_STORAGES = {"float64": "Double", "float32": "Float", "float16": "Half", "int64": "Long"}
_SAFETENSORS_TYPES = {"float64": "F64", "float32": "F32", "float16": "F16", "uint8": "U8"}


def noise(*shape, seed=0, dtype="float32"):
    return np.random.default_rng(seed).normal(0, 0.05, shape).astype(dtype)


def with_first(array, value):
    changed = array.copy()
    changed.flat[0] = value
    return changed


def safetensors_file(tensors, dtype=None):
    header, data = {}, b""
    for name, array in tensors.items():
        extent = [len(data), len(data) + array.nbytes]
        kind = dtype or _SAFETENSORS_TYPES[array.dtype.name]
        header[name] = {"dtype": kind, "shape": array.shape, "data_offsets": extent}
        data += array.tobytes()
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


class Instance(NamedTuple):
    """An object with these attributes."""

    fields: dict


def _pickled(value, storages):
    """Arrays become tensors, and views share their base's storage, as in torch.save."""

    def each(items):
        return b"".join(_pickled(item, storages) for item in items)

    if isinstance(value, np.ndarray):
        base = value if value.base is None else value.base
        key = next((key for key, known in storages.items() if known is base), str(len(storages)))
        storages[key] = base
        kind = f"ctorch\n{_STORAGES[value.dtype.name]}Storage\n".encode()
        storage = b"(" + each(["storage"]) + kind + each([key, "cpu", base.size]) + b"tQ"
        offset = (value.ctypes.data - base.ctypes.data) // value.itemsize
        strides = tuple(stride // value.itemsize for stride in value.strides)
        view = each([offset, value.shape, strides, False, {}])
        return b"ctorch._utils\n_rebuild_tensor_v2\n(" + storage + view + b"tR"
    if isinstance(value, Instance):
        return b"cargparse\nNamespace\n)\x81" + each([value.fields]) + b"b"
    if isinstance(value, dict):
        return b"}(" + each(part for item in value.items() for part in item) + b"u"
    if isinstance(value, list | tuple):
        return b"(" + each(value) + (b"l" if isinstance(value, list) else b"t")
    return pickle.dumps(value, 2)[2:-1]


def torch_members(value):
    storages = {}
    members = {"archive/data.pkl": b"\x80\x02" + _pickled(value, storages) + b"."}
    return members | {f"archive/data/{key}": array.tobytes() for key, array in storages.items()}


def torch_file(value):
    return b.zipped(torch_members(value))


def legacy_torch_file(value):
    storages = {}
    head = b"".join(pickle.dumps(part, 2) for part in (0x1950A86A20F9469CFC6C, 1001, {}))
    body = b"\x80\x02" + _pickled(value, storages) + b"." + pickle.dumps(sorted(storages)[::-1], 2)
    arrays = (storages[key] for key in sorted(storages)[::-1])
    return head + body + b"".join(struct.pack("<q", each.size) + each.tobytes() for each in arrays)


def dcp_files(tensors):
    entries, data = [], b""
    for name, array in tensors.items():
        piece = torch_file(array)
        place = {"relative_path": "__0_0.distcp", "offset": len(data), "length": len(piece)}
        entries += [Instance({"fqn": name}), Instance(place)]
        data += piece
    pairs = b"".join(_pickled(entry, {}) for entry in entries)
    metadata = b"\x80\x02}" + _pickled("storage_data", {}) + b"}(" + pairs + b"us."
    return {".metadata": metadata, "__0_0.distcp": data}


def adam(*parameters, seed=1):
    state = {
        index: {"step": np.array(seed, "float32"), "exp_avg": noise(*each.shape, seed=seed)}
        for index, each in enumerate(parameters)
    }
    return {"state": state, "param_groups": [{"lr": 0.1}]}
