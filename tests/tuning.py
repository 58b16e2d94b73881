"""A stand-in for a trainer whose tensors are large enough to be compressed and shared."""

import io
import json
import pickle
import struct
import zipfile

import numpy as np

from tests.formats.builders import with_weights
from tests.support import Trainer, backdate

TENSOR = 1 << 15  # floats


def floats(seed, count=TENSOR):
    return np.random.default_rng(seed).normal(0, 0.02, count).astype("<f4").tobytes()


def safetensors_of(tensors):
    header, start = {}, 0
    for name, data in tensors.items():
        offsets = [start, start := start + len(data)]
        header[name] = {"dtype": "F32", "shape": [len(data) // 4], "data_offsets": offsets}
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + b"".join(tensors.values())


def torch_file_of(value, *storages):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr(zipfile.ZipInfo("archive/data.pkl"), pickle.dumps(with_weights(value), 2))
        for number, data in enumerate(storages):
            archive.writestr(zipfile.ZipInfo(f"archive/data/{number}"), data)
        archive.writestr(zipfile.ZipInfo("archive/version"), "3\n")
    return buffer.getvalue()


class Tuner(Trainer):
    """`base` never changes, `layer` every 20 steps, and the rest with each save."""

    def __init__(self, folder, base=TENSOR):
        super().__init__(folder)
        self.base = base

    def save(self, *steps, **options):
        for step in steps:
            super().save(step, **options)
            tensors = {
                "bias": floats([1, step], 10 + step),
                "base": floats(0, self.base),
                "layer": floats([2, step // 20]),
                "head": floats([3, step]),
            }
            self.path(step, "model.safetensors").write_bytes(safetensors_of(tensors))
            state = torch_file_of({"state": {}, "param_groups": []}, floats([4, step]), floats(5))
            self.path(step, "optimizer.pt").write_bytes(state)
            backdate(self.path(step), self.clock)
        return self


def data_keys(archive):
    return {key for key in archive.store.list("runs/") if "/_data/" in key}


def needed_keys(archive):
    """By checkpoint, from the documented layout alone."""
    needed = {}
    for key in archive.keys("/_meta/manifests/"):
        slimmed = archive.store.get(key.replace("/manifests/", "/slimmed/"))
        manifest, run = json.loads(slimmed or archive.store.get(key)), key.partition("_meta")[0]
        own = needed[manifest["name"]] = set()
        for file in manifest["files"]:
            plain = f"{manifest['name']}-{manifest['version']}/{file['path']}"
            paths = [f"_pieces/{piece['object']}" for piece in file.get("pieces", ())] or [plain]
            own.update(f"{run}_data/{path}" for path in paths)
    return needed


def assert_tidy(archive):
    """The archive has all that its versions need and no more, and the catalog says how much."""
    assert data_keys(archive) == set().union(*needed_keys(archive).values())
    taken = sum(size for key, size in archive.store.list("runs/").items() if "/_data/" in key)
    assert sum(row["stored_bytes"] or 0 for row in archive.table("checkpoints")) == taken
