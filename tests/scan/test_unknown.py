"""What may be a save, and what a folder holds before a first start."""

import errno
import os
import pickle
import random

import pytest

from ckptflow.scan.result import ScanOptions
from ckptflow.scan.unknown import possible_saves
from ckptflow.sources.local import LocalSource
from ckptflow.sources.locations import LOCAL
from tests.formats import builders as b

BINARY = random.Random(0).randbytes(600)
PICKLE = pickle.dumps({"a": 1}, 4)
TEXT_FILES = """
    train.log slurm-12.out train.log.1 config.yaml model_config.json model.py Makefile stdout
    checkpoint_utils.py .hydra/config.yaml tokenizer.json merges.txt checkpoints/.gitkeep
    train.csv metrics.jsonl epoch_1/metrics.json models/resnet.py logs/rank0.txt hostfile
"""
BINARY_FILES = """
    tokenizer.model spiece.model training_args.bin args.pkl train.bin val.bin meta.pkl X_train.npy
    runs/Jan01/events.out.tfevents.1.host.2.0 wandb/run-1/files/x.bin .git/objects/ab/cdef
    __pycache__/a.pyc hf_cache/blobs/abc data/a.npy data/000001.tar dataset/part/x.pt code.tar.gz
    fineweb_train_000001.bin tokens_003.npy a.parquet a.arrow a.jsonl.zst samples/step_100.png
    cat.jpg .DS_Store mlflow.db data.zarr/.zarray preds_epoch_3.npy .ckptflow-restoring/a/model.pt
    tokenizer/m.model
"""
SAVES = """
    rl_model_100_steps.zip logs/rl_model_100_steps.zip state.pkl params.npz model.onnx net.gguf
    snap_100.bin train_state.msgpack train_step_5.bin out/000100/blob weights.npy a.joblib mystery
    step_100/shard_0 checkpoints/data.bin data/checkpoints/a.bin step-5/w/.zarray model.pkl.gz
    checkpoint_000001/state.json .checkpoints/a.pkl train/agent.dat xgb.model results/run1.pkl
    model.ckpt-5.data-00000-of-00001 data/model_final.bin best_val.pkl
"""


def found_in(root, source=LOCAL, **options):
    return dict(possible_saves(source, str(root), ScanOptions(**options)))


def test_a_first_start_holds_no_save(tmp_path):
    assert found_in(tmp_path / "absent") == found_in(tmp_path) == {}
    b.write(tmp_path, dict.fromkeys(TEXT_FILES.split(), "a: 1\n"))
    b.write(tmp_path, dict.fromkeys(BINARY_FILES.split(), BINARY))
    b.write(tmp_path, {"env/pyvenv.cfg": "", "env/lib/model.pt": BINARY, "kept/a.pt": BINARY})
    b.write(tmp_path, {"pile.bin": BINARY, "pile.idx": BINARY, "a.out2": b"\x7fELF\0"})
    b.write(tmp_path, {"params.pkl": PICKLE, "params.json": "{}"})
    b.write(tmp_path, {f"mel/{number}.npy": BINARY for number in range(300)})
    for link, target in {"up": "..", "self": ".", "gone": "no", "base_model": "env/lib"}.items():
        os.symlink(target, link)
    os.mkfifo("model.pipe")
    assert found_in(tmp_path, exclude=(f"{tmp_path}/kept",)) == {}


@pytest.mark.parametrize("path", SAVES.split())
def test_model_like_content_may_be_a_save(tmp_path, path):
    b.write(tmp_path, {path: BINARY, "train.log": "text"})
    [found] = found_in(tmp_path)
    assert path.startswith(found)


@pytest.mark.parametrize("name", ["checkpoint-100", "checkpoints", "last.ckpt", "a.safetensors"])
def test_a_link_to_an_absent_disk_may_be_a_save(tmp_path, name):
    os.symlink("/no/such/disk", name)
    assert "leads nowhere" in found_in(tmp_path)[name]


def test_a_link_to_a_folder_of_saves_is_searched(tmp_path):
    b.trainer_checkpoint(tmp_path / "disk", 10)
    os.mkdir("run")
    os.symlink(tmp_path / "disk", "run/out")
    assert list(found_in(tmp_path / "run")) == ["out"]


def test_what_cannot_be_read_may_be_a_save(tmp_path):
    class Denying(LocalSource):
        def open(self, location):
            raise PermissionError(errno.EACCES, "Permission denied")

        def list(self, location):
            return super().list(location) if location == str(tmp_path) else self.open(location)

    names = ("out/a", "lost+found/a", "data/a", "blob", "train.log")
    b.write(tmp_path, dict.fromkeys(names, "x"))
    assert list(found_in(tmp_path, Denying())) == ["blob", "out"]


def test_a_save_is_found_beside_a_data_set_of_which_little_is_read(tmp_path):
    opened = []

    class Large(LocalSource):
        def list(self, location):
            return [*super().list(location), *((f"{n}.npy", "file") for n in range(200_000))]

        def open(self, location):
            opened.append(location)
            return super().open(location)

    b.write(tmp_path, {"z.pkl": PICKLE})
    assert list(found_in(tmp_path, Large())) == ["z.pkl"]
    assert len(opened) < 20
