"""What a test's job does. It imports little, so that the job starts at once."""

import json
import os
import pickle
import random
import shutil
import struct
import time
import zipfile
from pathlib import Path


def save(step, folder="out", size=1000, missing=0, weight=None):
    """As the Hugging Face Trainer does, but all at once."""
    tensor = {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}
    data = random.Random(step).randbytes(size - missing)
    if weight is not None:
        tensor = {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]}
        data = struct.pack("<f", weight)
    header = json.dumps({"weight": tensor}).encode()
    data = struct.pack("<Q", len(header)) + header + data
    staged, path = Path("staged"), Path(folder, f"checkpoint-{step}")
    staged.mkdir()
    (staged / "model.safetensors").write_bytes(data)
    for name in ("optimizer.pt", "scheduler.pt"):
        with zipfile.ZipFile(staged / name, "w") as file:
            file.writestr("archive/data.pkl", pickle.dumps({"state": {}, "param_groups": []}, 2))
            file.writestr("archive/version", "3\n")
    (staged / "trainer_state.json").write_text(json.dumps({"global_step": step}))
    path.parent.mkdir(parents=True, exist_ok=True)
    shutil.rmtree(path, ignore_errors=True)
    return staged.rename(path)


def await_file(name):
    while not os.path.exists(name):
        time.sleep(0.05)
