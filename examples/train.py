"""A stand-in for a training script, for trying ckptflow. It needs only the standard library.

It fits eight weights by gradient descent, and saves as the Hugging Face Trainer does.
With NNODES and NODE_RANK set, each host saves only the files of its own rank.
"""

import argparse
import json
import math
import os
import pickle
import signal
import struct
import time
import zipfile
from pathlib import Path

TARGET = [1.0, -2.0, 0.5, 3.0, -1.0, 2.0, -0.5, 1.5]
IS_SHARDED = int(os.environ.get("NNODES", "1")) > 1
SUFFIX = f"_rank{os.environ.get('NODE_RANK', '0')}" if IS_SHARDED else ""
MODEL = f"model{SUFFIX}.safetensors"
OPTIMIZER = f"optimizer{SUFFIX}.pt"
VALUES = struct.Struct(f"<{len(TARGET)}f")


def write_safetensors(path: Path, weights: list[float]) -> None:
    tensor = {"dtype": "F32", "shape": [len(weights)], "data_offsets": [0, VALUES.size]}
    header = json.dumps({"linear.weight": tensor}).encode()
    path.write_bytes(struct.pack("<Q", len(header)) + header + VALUES.pack(*weights))


def write_torch_file(path: Path, content: dict) -> None:
    with zipfile.ZipFile(path, "w") as file:
        file.writestr("archive/data.pkl", pickle.dumps(content, protocol=2))
        file.writestr("archive/version", "3\n")


def save(folder: Path, step: int, weights: list[float], options: argparse.Namespace) -> None:
    loss = sum((w - t) ** 2 for w, t in zip(weights, TARGET, strict=True)) / len(TARGET)
    folder.mkdir(parents=True, exist_ok=True)
    write_safetensors(folder / MODEL, weights)
    groups = [{"lr": options.learning_rate}]
    write_torch_file(folder / OPTIMIZER, {"state": {}, "param_groups": groups, "step": step})
    if not IS_SHARDED:
        write_torch_file(folder / "scheduler.pt", {"last_epoch": step})
        history = [{"step": step, "eval_loss": loss}]
        state = {"global_step": step, "max_steps": options.max_steps, "log_history": history}
        (folder / "trainer_state.json").write_text(json.dumps(state))
    print(f"train.py: saved step {step}, loss {loss:.3f}", flush=True)


def load(folder: Path) -> tuple[int, list[float]]:
    weights = VALUES.unpack((folder / MODEL).read_bytes()[-VALUES.size :])
    return int(folder.name.rpartition("-")[2]), list(weights)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output_dir", type=Path, default=Path("out"))
    parser.add_argument("--resume_from_checkpoint", type=Path, metavar="PATH")
    parser.add_argument("--max_steps", type=int, default=50)
    parser.add_argument("--learning_rate", type=float, default=0.02)
    parser.add_argument("--seconds_per_step", type=float, default=0.015)
    parser.add_argument("--die_at", type=int, metavar="STEP", help="die of SIGTERM at this step")
    parser.add_argument("--nan_at", type=int, metavar="STEP", help="go NaN at this step")
    options = parser.parse_args()

    start, weights = 0, [0.1] * len(TARGET)
    if options.resume_from_checkpoint:
        start, weights = load(options.resume_from_checkpoint)
    print(f"train.py: starting at step {start}", flush=True)

    for step in range(start + 1, options.max_steps + 1):
        time.sleep(options.seconds_per_step)
        if step == options.die_at:
            signal.raise_signal(signal.SIGTERM)
        rate = math.nan if step == options.nan_at else options.learning_rate
        weights = [w - rate * (w - t) for w, t in zip(weights, TARGET, strict=True)]
        weights = list(VALUES.unpack(VALUES.pack(*weights)))  # as saved, so that a resume is exact
        if step % 10 == 0:
            name = f"step-{step}" if IS_SHARDED else f"checkpoint-{step}"
            save(options.output_dir / name, step, weights, options)


if __name__ == "__main__":
    main()
