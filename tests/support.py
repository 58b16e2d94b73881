"""Running ckptflow as a user would, and a stand-in for a trainer that writes valid files."""

import contextlib
import io
import json
import os
import pickle
import random
import shutil
import struct
import sys
import zipfile
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import pyarrow as pa
import pyarrow.parquet as pq

from ckptflow.cli.main import execute
from ckptflow.commands.run import run_pass
from ckptflow.expectations.stage import validate
from ckptflow.sources.uris import is_uri
from ckptflow.stores.locations import open_store
from tests.formats.builders import with_weights

PROJECT = Path(__file__).resolve().parent.parent
EXAMPLES = PROJECT / "examples"
DATA = PROJECT / "tests/data"
PROGRAM = [sys.executable, "-m", "ckptflow"]
LONG_AGO = 1_700_000_000
REAL_RUNS = (
    *("hf-deepspeed", "hf-lora", "hf-sharded", "hf-trainer", "keras", "lightning", "orbax"),
    *("tf-manager", "tf-ranks", "tf-sharded", "tf1-saver", "torch-dcp", "torch-plain"),
)


@dataclass
class Result:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    @property
    def path(self):
        return Path(self.out.removesuffix("\n"))


def ckptflow(*arguments, status=0):
    """Run a command in this process and check its exit status, unless that is None."""
    out, err = io.StringIO(), io.StringIO()
    words = [str(each) for each in arguments]
    typed = mock.patch.object(sys, "argv", ["ckptflow", *words])
    with typed, contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        result = Result(execute(words), out.getvalue(), err.getvalue())
    assert status in (None, result.status), result
    return result


def run_direct(workspace, sources):
    return run_pass(workspace, sources, validate=validate)


class Archive:
    """An archive and the commands that work on it. Its last folder is made, as a user would."""

    def __init__(self, location):
        self.location = str(location)
        if not is_uri(self.location) and Path(location).parent.is_dir():
            Path(location).mkdir(exist_ok=True)
        self.store = open_store(self.location)

    def __call__(self, *arguments, status=0):
        return ckptflow(*arguments, "--archive", self.location, status=status)

    def run(self, *arguments, status=0):
        return self("run", "--direct", "--json", *arguments, status=status).json

    def prune(self, source, *rules, status=0):
        return self("prune", source, *rules, "--apply", "--allow-same-disk", status=status)

    def table(self, name, /, **equal):
        keys = self.store.list(f"catalog/{name}/")
        tables = [pq.ParquetFile(pa.BufferReader(self.store.get(key))).read() for key in keys]
        rows = [row for table in tables for row in table.to_pylist()]
        return [row for row in rows if all(row[k] == v for k, v in equal.items())]

    def names(self, **equal):
        return [row["name"] for row in self.table("checkpoints", **equal)]

    def stored_names(self):
        return [row["name"] for row in self.table("checkpoints") if row["archive_uri"]]

    def open_findings(self):
        return sorted((f["kind"], f["name"]) for f in self.table("findings", resolved_at=None))

    def keys(self, part=""):
        return [key for key in self.store.list("runs/") if part in key]

    def contents(self, row):
        """A version's files as the archive holds them, by their paths within the run."""
        prefix = row["archive_uri"].removeprefix(self.store.uri("runs")[:-4]) + "/"
        return {key.removeprefix(prefix): self.store.get(key) for key in self.store.list(prefix)}


def contents(folder, below=""):
    folder = Path(folder)
    files = (path for path in (folder / below).rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def safetensors(data):
    tensor = {"dtype": "U8", "shape": [len(data)], "data_offsets": [0, len(data)]}
    header = json.dumps({"weight": tensor}).encode()
    return struct.pack("<Q", len(header)) + header + data


def torch_file(value):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr(zipfile.ZipInfo("archive/data.pkl"), pickle.dumps(with_weights(value), 2))
        archive.writestr(zipfile.ZipInfo("archive/version"), "3\n")
    return buffer.getvalue()


def backdate(path, seconds):
    for each in [*path.rglob("*"), path]:
        os.utime(each, (seconds, seconds))


class Trainer:
    """Saves as the Hugging Face Trainer does, ten minutes apart by the files' mtimes."""

    def __init__(self, folder, *, seed=0, size=256, clock=LONG_AGO):
        self.folder, self.size, self.clock = Path(folder), size, clock
        self.random = random.Random(seed)

    def save(self, *steps, after=600, loss=1.0, best=None, resumable=True):
        for step in steps:
            self.clock += after
            folder = self.folder / f"checkpoint-{step}"
            folder.mkdir(parents=True, exist_ok=True)
            state = {
                "global_step": step,
                "log_history": [{"step": step, "eval_loss": loss}],
                "best_model_checkpoint": best and f"/elsewhere/checkpoint-{best}",
            }
            files = {
                "model.safetensors": safetensors(self.random.randbytes(self.size)),
                "optimizer.pt": torch_file({"state": {}, "param_groups": []}),
                "scheduler.pt": torch_file({"last_epoch": step}),
                "trainer_state.json": json.dumps(state).encode(),
            }
            for name, data in files.items():
                if resumable or not name.endswith(".pt"):
                    (folder / name).write_bytes(data)
            backdate(folder, self.clock)
        return self

    def path(self, step, file=""):
        return self.folder / f"checkpoint-{step}" / file

    def remove(self, *steps):
        for step in steps:
            shutil.rmtree(self.path(step))

    @property
    def steps(self):
        return sorted(int(path.name.split("-")[1]) for path in self.folder.glob("checkpoint-*"))


def names(*steps):
    return [f"checkpoint-{step}" for step in steps]


def flip_a_byte(data):
    return data[:-1] + bytes([data[-1] ^ 1])
