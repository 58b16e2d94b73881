"""Real trainers lose their disk twice, go on from the archive alone, and end as an unbroken run."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.trainers


def train(trainer, *arguments):
    python = os.environ.get("TRAINER_PYTHON", sys.executable)
    done = subprocess.run(
        [python, Path(__file__).with_name("train_others.py"), trainer, *map(str, arguments)],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


@pytest.mark.parametrize("trainer", ["lightning", "stable_baselines", "script", "megatron"])
def test_training_goes_on_from_the_archive_alone(folder_archive, tmp_path, trainer):
    _, unbroken = train(trainer, tmp_path / "unbroken", 12)
    folder = tmp_path / "exp"

    for last_step in (4, 8, 12):
        checkpoint = folder_archive("resume", folder).out.split()
        first, figure = train(trainer, folder, last_step, *checkpoint)
        assert first == last_step - 3
        folder_archive("archive", folder)
        shutil.rmtree(folder)

    assert figure == pytest.approx(unbroken)
