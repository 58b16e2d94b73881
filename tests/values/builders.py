"""Files with real tensors in them, written without any framework."""

import gzip
import io
import json
import pickle
import struct
import tarfile
import zipfile
from typing import NamedTuple

import h5py
import msgspec
import numpy as np
import pyarrow as pa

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


def leaves(tree, separator=".", prefix=""):
    found = {}
    for key, value in tree.items():
        is_branch = isinstance(value, dict)
        found |= (
            leaves(value, separator, prefix + key + separator)
            if is_branch
            else {prefix + key: value}
        )
    return found


def hdf5_file(tree, more=lambda root: None, **options):
    buffer = io.BytesIO()
    with h5py.File(buffer, "w") as root:
        for name, array in leaves(tree, "/").items():
            root.create_dataset(name, data=array, **(options if array.ndim and array.size else {}))
        more(root)
    return buffer.getvalue()


def keras_file(tree, compression=zipfile.ZIP_STORED):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", compression) as archive:
        archive.writestr("metadata.json", "{}")
        archive.writestr("config.json", "{}")
        archive.writestr("model.weights.h5", hdf5_file(tree))
    return buffer.getvalue()


def flax_file(tree):
    def extension(array):
        fields = array.shape, array.dtype.name, array.tobytes()
        return msgspec.msgpack.Ext(1, msgspec.msgpack.encode(fields))

    return msgspec.msgpack.encode(tree, enc_hook=extension)


def npz_file(tree, save=np.savez):
    save(buffer := io.BytesIO(), **leaves(tree))
    return buffer.getvalue()


def tar_file(files):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, data in files.items():
            member = tarfile.TarInfo(f"./{name}")
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return buffer.getvalue()


def zarr_files(tree, folder):
    """As Orbax writes them without OCDBT."""
    files = {}
    for name, array in leaves(tree).items():
        metadata = {"shape": array.shape, "chunks": [size or 1 for size in array.shape]}
        metadata |= {"dtype": array.dtype.str, "compressor": {"id": "zstd"}, "order": "C"}
        files[f"{folder}/{name}/.zarray"] = json.dumps(metadata).encode()
        key = ".".join("0" * array.ndim) or "0"
        files[f"{folder}/{name}/{key}"] = pa.compress(array.tobytes(), "zstd", asbytes=True)
    return files


def _pickle_writer(protocol):
    return lambda tree, n: {f"checkpoint_{n}.pkl": pickle.dumps(tree, protocol)}


def _nemo(tree):
    return tar_file({"model_weights.ckpt": torch_file(_copies(tree))})


def _copies(tree):
    return {name: array.copy() for name, array in leaves(tree).items()}


# The files in which each format holds a tree of arrays, as the save of step `n`.
TREES = {
    "orbax": lambda tree, n: zarr_files(tree, n) | {f"{n}/_METADATA": b"{}"},
    "keras": lambda tree, n: {f"model-{n}.keras": keras_file(tree)},
    "nemo-gz": lambda tree, n: {f"model-{n}.nemo": gzip.compress(_nemo(tree), 1)},
    "flax": lambda tree, n: {f"checkpoint_{n}": flax_file(tree)},
    "npz-deflated": lambda tree, n: {f"checkpoint_{n}.npz": npz_file(tree, np.savez_compressed)},
    **{f"pickle-{protocol}": _pickle_writer(protocol) for protocol in range(6)},
    "npz": lambda tree, n: {f"checkpoint_{n}.npz": npz_file(tree)},
    "numpy-in-torch": lambda tree, n: {
        f"checkpoint_{n}.pt": b.zipped({"archive/data.pkl": pickle.dumps(tree, 2)})
    },
    "keras-deflated": lambda tree, n: {f"model-{n}.keras": keras_file(tree, zipfile.ZIP_DEFLATED)},
    "hdf5": lambda tree, n: {f"model-{n}.h5": hdf5_file(tree)},
    "hdf5-gzip": lambda tree, n: {f"model-{n}.hdf5": hdf5_file(tree, compression="gzip")},
    "nemo": lambda tree, n: {f"model-{n}.nemo": _nemo(tree)},
    "nemo-dcp": lambda tree, n: {f"model-{n}.nemo": tar_file(dcp_files(_copies(tree)))},
    "nemo-zarr": lambda tree, n: {f"model-{n}.nemo": tar_file(zarr_files(tree, "model_weights"))},
}
