"""Runs in the states in which a pass is apt to find work where there is none."""

import json
from pathlib import Path

from tests.formats.builders import tf_run
from tests.support import LONG_AGO, Trainer, backdate, ckptflow

KINDS = ("lagging", "restored", "broken", "finished", "plain")
_CONFIG = """
archive = {archive}
on_archived = ["true"]
[sources.all]
path = {tree}
prune = {{ keep_last = 2 }}
expire = {{ keep_last = 2 }}
"""


def make_runs(folder: Path, archive: str, number: int) -> Path:
    """They are archived, and `folder` has their config. Returns the folder of the runs."""
    tree, config = folder / "tree", folder / "ckptflow.toml"
    config.write_text(_CONFIG.format(archive=json.dumps(archive), tree=json.dumps(str(tree))))
    kinds = {f"{KINDS[n % len(KINDS)]}{chr(97 + n)}": KINDS[n % len(KINDS)] for n in range(number)}
    for seed, (name, kind) in enumerate(kinds.items()):
        if kind == "lagging":
            for rank, steps in enumerate(([10, 20, 30], [10, 20])):
                tf_run(tree / name / f"rank_{rank}", steps)
            backdate(tree / name, LONG_AGO + 1800)
            continue
        trainer = Trainer(tree / name, seed=seed).save(10, 20, 30, 40)
        if kind == "broken":
            trainer.path(40, "model.safetensors").write_bytes(b"cut")
            backdate(trainer.path(40), trainer.clock)
    ckptflow("run", "--direct", "--config", config, status=None)
    for name, kind in kinds.items():
        if kind == "finished":
            ckptflow("finish", f"tree/{name}", "--config", config)
        elif kind == "restored":
            ckptflow("restore", f"tree/{name}", "--to", tree / f"{name}-copy", "--config", config)
    return tree
