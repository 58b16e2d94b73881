"""A run with many expired saves, made by writing their records and not their files."""

import json
import random
from pathlib import Path

from ckptflow.archive.layout import run_prefix
from ckptflow.stores.parallel import in_parallel
from tests.support import LONG_AGO, Trainer, backdate

FIRST_STEP = 100_000  # of the saves that are really made


def save(trainer: Trainer, step: int, files: int) -> None:
    trainer.save(step)
    for rank in range(files - 4):
        trainer.path(step, f"rank-{rank:05}.txt").write_text(f"{step} {rank}")
    backdate(trainer.path(step), trainer.clock)


def add_expired(store, folder: Path, saves: int) -> None:
    """Puts them before the one save that is archived from `folder`, and makes them like it."""
    meta = f"{run_prefix(folder.name)}_meta/"
    [key] = store.list(f"{meta}manifests/")
    model = json.loads(store.get(key))

    def write(step):
        rng, name, version = random.Random(step), f"checkpoint-{step}", f"{step:016x}"
        at = LONG_AGO - 600 * (saves - step)
        files = [
            file
            | {"path": file["path"].replace(model["name"], name), "inode": rng.getrandbits(32)}
            | {"mtime_ns": at * 10**9 + rng.getrandbits(28), "blake3": [rng.randbytes(32).hex()]}
            | {"ctime_ns": at * 10**9 + rng.getrandbits(28)}
            for file in model["files"]
        ]
        expiry = {"id": f"expired-{version}", "action": "expired", "occurred_at": at + 1200}
        expiry |= {"name": name, "version": version, "host": model["host"], "flow_run_id": None}
        record = model | {"name": name, "version": version, "step": step, "files": files}
        record |= {"saved_at": at, "archived_at": at + 60, "expiry": expiry}
        record["written_last"] = model["written_last"].replace(model["name"], name)
        if "save_id" in model:  # the first release had none of these
            record |= {"save_id": version, "first_seen": at + 60}
        store.put(f"{meta}expired/{version}.json", json.dumps(record).encode())

    in_parallel(write, range(1, saves + 1))
