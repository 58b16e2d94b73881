"""A job that would survive with rsync and its own way to resume survives under `exec`."""

import os
import shutil
import sys
from pathlib import Path

import pytest

from tests.commands import random_trainer
from tests.commands.random_trainer import RandomTrainer, write
from tests.support import LONG_AGO, ckptflow, contents

NOISE = {"train.log": b"loss 1\n", "data/00.npy": b"\0\1" * 99, ".env": b"API_KEY=abc\n"}
SEEDS = int(os.environ.get("MIRROR_SEEDS", 24))


@pytest.mark.parametrize("seed", range(SEEDS))
@pytest.mark.quick_cases(1)
def test_a_random_trainer_finds_its_last_settled_state(folder_archive, tmp_path, seed):
    trainer, step = RandomTrainer(seed), 0
    for disk in ("a", "b", "c"):
        root = tmp_path / disk / "exp"
        job = "exec", root, "--name", "exp", "--archive", folder_archive.location, "--", "true"
        ckptflow(*job)

        assert trainer.load(root) == step, (trainer, sorted(contents(root)))
        assert not contents(root).keys() & {"data/00.npy", ".env"}
        for path, data in NOISE.items():
            write(root / path, data)
        for _ in range(trainer.rng.randint(1, 4)):
            trainer.save(root, step := step + trainer.stride)
            for path in {*trainer.files(step), *map(os.path.dirname, trainer.files(step))}:
                os.utime(root / path, (LONG_AGO + 600 * step // trainer.stride,) * 2)
            # A bit of text with a neutral name counts only in the folder of a job.
            if trainer.suffix == ".json" or trainer.rng.random() < 0.2:
                ckptflow(*job)
            else:
                folder_archive("archive", root, "--name", "exp")
        shutil.rmtree(root.parent)


@pytest.mark.parametrize("seed", range(1000, 1000 + SEEDS // 2))
@pytest.mark.slow
def test_a_random_trainer_is_killed_while_it_saves(folder_archive, tmp_path, seed):
    Path("ckptflow.toml").write_text('settle = "1s"\n[timers]\nquiet = "0.3s"')
    root, archive = tmp_path / "exp", folder_archive.location
    job = sys.executable, random_trainer.__file__, seed, root, archive
    for loses_the_disk in (True, False, True):
        ckptflow("exec", root, "--name", "exp", "--archive", archive, "--", *job, status=137)
        if loses_the_disk:
            shutil.rmtree(root)

    assert Path("journal").read_text().split() == ["0", "2", "4"], RandomTrainer(seed)
