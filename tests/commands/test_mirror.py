"""A job that would survive with rsync and its own way to resume survives under `exec`."""

import hashlib
import json
import os
import random
import shutil

import pytest

from tests.support import LONG_AGO, ckptflow, contents

WORDS = "zork blob agent net brain policy snap dump state model learner q_table chkpnt ckpt w es"
SUFFIXES = ["", ".bin", ".dat", ".ubj", ".npz", ".pkl", ".xyz", ".pth", ".msgpack", ".h5", ".json"]
FOLDERS = ["", "", "out/", "backup/", "a/b/", "saved/", "run_1/store/"]
SHAPES = ["fixed", "numbered", "folders", "slots", "hashed"]
NOISE = {"train.log": b"loss 1\n", "data/00.npy": b"\0\1" * 99, ".env": b"API_KEY=abc\n"}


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
        self.saved = []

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

    def save(self, root, step):
        files = {path: self.content(step, path) for path in self.paths(step)}
        if self.shape in ("slots", "hashed"):
            files[f"{self.folder}current"] = self.paths(step)[0].encode()
        for path, data in files.items():
            (root / path).parent.mkdir(parents=True, exist_ok=True)
            (root / path).write_bytes(data)
        self.saved.append(step)
        if self.shape not in ("fixed", "slots"):
            for path in (each for old in self.saved[: -self.keeps] for each in self.paths(old)):
                (root / path).unlink(missing_ok=True)
                if self.shape == "folders" and (root / path).parent.exists():
                    shutil.rmtree((root / path).parent)
        for path in {*files, *map(os.path.dirname, files)}:
            os.utime(root / path, (LONG_AGO + 600 * step // self.stride,) * 2)

    def load(self, root):
        found = contents(root)
        steps = self.saved[::-1]
        if self.shape in ("slots", "hashed"):
            named = found.get(f"{self.folder}current", b"").decode()
            steps = [step for step in steps if self.paths(step)[0] == named]
        whole = (s for s in steps if all(found.get(p) == self.content(s, p) for p in self.paths(s)))
        return next(whole, None)


@pytest.mark.parametrize("seed", range(int(os.environ.get("MIRROR_SEEDS", 60))))
@pytest.mark.quick_cases(8)
def test_a_random_trainer_finds_its_last_settled_state(folder_archive, tmp_path, seed):
    trainer, step = RandomTrainer(seed), 0
    for disk in ("a", "b", "c"):
        root = tmp_path / disk / "exp"
        job = "exec", root, "--name", "exp", "--archive", folder_archive.location, "--", "true"
        ckptflow(*job)

        assert trainer.load(root) == (step or None), (trainer, sorted(contents(root)))
        assert not contents(root).keys() & {"data/00.npy", ".env"}
        for path, data in NOISE.items():
            (root / path).parent.mkdir(parents=True, exist_ok=True)
            (root / path).write_bytes(data)
        for _ in range(trainer.rng.randint(1, 4)):
            trainer.save(root, step := step + trainer.stride)
            # A bit of text with a neutral name counts only in the folder of a job.
            if trainer.suffix == ".json" or trainer.rng.random() < 0.2:
                ckptflow(*job)
            else:
                folder_archive("archive", root, "--name", "exp")
        shutil.rmtree(root.parent)
