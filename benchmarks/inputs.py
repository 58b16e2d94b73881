"""Valid checkpoints and catalogs of any size."""

import json
import os
import struct
from pathlib import Path

from blake3 import blake3

from tests.support import LONG_AGO, Trainer, backdate, torch_file

_CHUNK = 1 << 24


def sharded_checkpoint(run: Path, files: int, size: int) -> Path:
    """A Trainer run of one save, whose weights are `files` shards of random bytes."""
    if run.exists():
        return run
    folder = Trainer(run).save(100).path(100)
    (folder / "model.safetensors").unlink()
    shards = {f"w{n}": f"model-{n + 1:05d}-of-{files:05d}.safetensors" for n in range(files)}
    for tensor, name in shards.items():
        entry = {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}
        header = json.dumps({tensor: entry}).encode()
        with open(folder / name, "wb") as file:
            file.write(struct.pack("<Q", len(header)) + header)
            stream = blake3(os.urandom(16))
            for start in range(0, size, _CHUNK):
                file.write(stream.digest(min(_CHUNK, size - start), seek=start))
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    backdate(folder, LONG_AGO)
    return run


def weights_checkpoint(run: Path, dtype: str, size: int, files: int = 8) -> Path:
    """The same with normally distributed F32 or BF16 weights, in tensors of up to 16 MiB."""
    import numpy as np

    folder = Trainer(run).save(100).path(100)
    (folder / "model.safetensors").unlink()
    width, shards = {"F32": 4, "BF16": 2}[dtype], {}
    tensors = -(-size // files // _CHUNK)
    count = size // files // tensors // width
    generator = np.random.default_rng(0)
    for number in range(files):
        name = f"model-{number + 1:05d}-of-{files:05d}.safetensors"
        entries = {
            f"layers.{number * tensors + n}.weight": {
                "dtype": dtype,
                "shape": [count],
                "data_offsets": [n * count * width, (n + 1) * count * width],
            }
            for n in range(tensors)
        }
        shards |= dict.fromkeys(entries, name)
        header = json.dumps(entries).encode()
        header += b" " * (-len(header) % 8)  # as the safetensors library pads it
        with open(folder / name, "wb") as file:
            file.write(struct.pack("<Q", len(header)) + header)
            for _ in entries:
                weights = 0.02 * generator.standard_normal(count, np.float32)
                file.write(weights if width == 4 else weights.view("u2")[1::2].copy())
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    backdate(folder, LONG_AGO)
    return run


def plain_runs(tree: Path, runs: int, saves: int) -> Path:
    """Runs of one `torch.save` file a checkpoint."""
    for number in range(runs):
        (tree / f"run-{number}").mkdir(parents=True)
        for step in range(1, saves + 1):
            path = tree / f"run-{number}/model_step_{step}.pt"
            path.write_bytes(torch_file({"model": {}, "optimizer": {"param_groups": [number]}}))
            os.utime(path, (LONG_AGO + 600 * step,) * 2)
    return tree


def layered_runs(tree: Path, runs: int, saves: int) -> Path:
    """Runs of tiny saves that have as many tensors as a large model."""
    from tests.values.builders import noise, safetensors_file

    for number in range(runs):
        trainer = Trainer(tree / f"run-{number}")
        for step in range(1, saves + 1):
            tensors = {f"layers.{n}.weight": noise(16, seed=step + n) for n in range(300)}
            trainer.save(step).path(step, "model.safetensors").write_bytes(
                safetensors_file(tensors)
            )
            backdate(trainer.path(step), trainer.clock)
    return tree


def catalog(folder: Path, runs: int, rows: int) -> Path:
    import pyarrow as pa
    import pyarrow.parquet as pq

    from ckptflow.catalog.run_tables import RunTables
    from ckptflow.catalog.schemas import SCHEMAS
    from ckptflow.catalog.tables import to_tables
    from ckptflow.model.checkpoints import Checkpoint
    from ckptflow.model.history import History
    from ckptflow.model.versions import Place, Presence, Version
    from ckptflow.stores.locations import open_store

    versions = [
        Version(
            f"{n:016x}",
            Checkpoint(f"checkpoint-{n}", "huggingface", "checkpoint-{step}", n, "step"),
            "complete",
            (Presence(Place("host", "/runs"), False),),
            LONG_AGO + 600.0 * n,
            "mtime",
        )
        for n in range(rows)
    ]
    tables = to_tables("", History(versions=tuple(versions)))
    for name, table in (tables | {"files": SCHEMAS["files"].empty_table()}).items():
        (folder / name).mkdir(parents=True)
        for run in (f"run-{number}" for number in range(runs)):
            named = table.set_column(0, "run", pa.array([run] * len(table), pa.string()))
            path = folder / RunTables(open_store(str(folder)), run).key(name)
            pq.write_table(named, path, compression="zstd", write_page_checksum=True)
    return folder


def digests(folder: Path) -> dict[str, str]:
    files = (path for path in folder.rglob("*") if path.is_file())
    return {
        str(path.relative_to(folder)): blake3(max_threads=blake3.AUTO).update_mmap(path).hexdigest()
        for path in files
    }
