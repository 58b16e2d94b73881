"""A trainer that ckptflow has never met. As a script, it is a job that is killed."""

import hashlib
import json
import os
import random
import shutil
import signal
import sys
import time
from pathlib import Path

WORDS = "zork blob agent net brain policy snap dump state model learner q_table chkpnt ckpt w es"
SUFFIXES = ["", ".bin", ".dat", ".ubj", ".npz", ".pkl", ".xyz", ".pth", ".msgpack", ".h5", ".json"]
FOLDERS = ["", "", "out/", "backup/", "a/b/", "saved/", "run_1/store/"]
SHAPES = ["fixed", "numbered", "folders", "slots", "hashed"]


class RandomTrainer:
    """Of random names and formats. It knows its last whole state by the content."""

    def __init__(self, seed):
        rng = self.rng = random.Random(seed)
        self.shape, self.folder = rng.choice(SHAPES), rng.choice(FOLDERS)
        self.word, *others = rng.sample(WORDS.split(), 4)
        self.suffix, self.joint = rng.choice(SUFFIXES), rng.choice(["", "_", "-", "."])
        self.parts = rng.choice([[""], [""], others[:2], ["0", "1"]])
        self.digits, self.stride = rng.choice([1, 7]), rng.choice([1, 50, 1000])
        self.keeps, self.size = rng.choice([1, 2, 99]), rng.choice([200, 5000])

    def __repr__(self):
        return str(self.paths(self.stride))

    def paths(self, step):
        label = {
            "fixed": "",
            "slots": f"{self.joint}{step // self.stride % 2}",
            "hashed": f"_{hashlib.sha256(b'%d' % step).hexdigest()[:8]}",
        }.get(self.shape, f"{self.joint}{step:0{self.digits}}")
        stem = f"{self.folder}{self.word}{label}"
        if self.shape == "folders":
            return [f"{stem}/{part or self.word}{self.suffix}" for part in self.parts]
        return [f"{stem}{part and '_'}{part}{self.suffix}" for part in self.parts]

    def content(self, step, path):
        body = random.Random(f"{step} {path}").randbytes(self.size)
        return json.dumps([step, body.hex()]).encode() if self.suffix == ".json" else body

    def files(self, step):
        files = {path: self.content(step, path) for path in self.paths(step)}
        if self.shape in ("slots", "hashed"):
            files[f"{self.folder}current"] = self.paths(step)[0].encode()
        return files

    def save(self, root, step):
        for path, data in self.files(step).items():
            write(root / path, data)
        rotates = self.shape not in ("fixed", "slots")
        old = range(self.stride, step - (self.keeps - 1) * self.stride, self.stride)
        for path in (p for each in old if rotates for p in self.paths(each)):
            (root / path).unlink(missing_ok=True)
            if self.shape == "folders" and (root / path).parent.exists():
                shutil.rmtree((root / path).parent)

    def die_while_saving(self, root, step):
        files = list(self.files(step).items())
        *whole, (path, data) = files[: random.Random(step).randint(1, len(self.parts))]
        for each, content in [*whole, (path, data[: len(data) // 2])]:
            write(root / each, content)
        os.kill(os.getpid(), signal.SIGKILL)

    def load(self, root):
        def is_whole(step):
            files = self.files(step).items()
            return all(
                (root / p).is_file() and (root / p).read_bytes() == data for p, data in files
            )

        return next(filter(is_whole, range(20 * self.stride, 0, -self.stride)), 0)


def write(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)


def train(seed, root, archive):
    """Says where it goes on, lets two saves settle, and dies in the third."""
    trainer = RandomTrainer(seed)
    step = trainer.load(root)
    with open("journal", "a") as journal:
        print(step // trainer.stride, file=journal)
    for _ in range(2):
        trainer.save(root, step := step + trainer.stride)
        times = [str((root / path).stat().st_mtime_ns) for path in trainer.paths(step)]
        for _ in range(200):
            stored = "".join(each.read_text() for each in archive.glob("**/manifests/*.json"))
            if all(each in stored for each in times):
                break
            time.sleep(0.1)
    trainer.die_while_saving(root, step + trainer.stride)


if __name__ == "__main__":
    train(int(sys.argv[1]), *map(Path, sys.argv[2:]))
