"""The real Trainer under `exec` loses its machine or its store, and still ends as it should."""

import json
import os
import shutil
import signal
import sys
import time
from pathlib import Path

import pytest

from tests.flows.conftest import start  # noqa: F401
from tests.flows.support import Background, alive, eventually
from tests.support import PROGRAM

pytestmark = pytest.mark.trainers

TRAIN = [
    os.environ.get("TRAINER_PYTHON", sys.executable),
    Path(__file__).with_name("train_slowly.py"),
]
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


def result_of(job):
    assert job.process.wait() == 0, job.output
    return json.loads(job.output.rpartition("\nresult ")[2].partition("\n")[0])


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    job = Background([*TRAIN, "--output_dir", folder / "out"], folder / "log", **OFFLINE)
    return result_of(job)[1]


@pytest.fixture
def run_on(start, proxy):  # noqa: F811
    """The same line on another host, with an empty disk."""

    def run_on(host, **variables):
        shutil.rmtree("out", ignore_errors=True)
        line = ["exec", "out", "--name", "exp1", "--archive", proxy.location, "--", *TRAIN]
        line += ["--output_dir", "out", "--resume_from_checkpoint", "{checkpoint}"]
        return start(*PROGRAM, *line, CKPTFLOW_HOST=host, **OFFLINE, **variables)

    return run_on


def test_killed_in_the_middle_of_a_save(run_on, unbroken):
    job = run_on("a", FATE="killed", PAUSE="5")
    job.wait_for("step 7")
    family = job.family()

    assert job.process.wait() == -signal.SIGKILL
    assert os.listdir("out/checkpoint-8")
    eventually(lambda: not alive(family), "every process to end")
    assert result_of(run_on("b")) == [7, unbroken]


def test_preempted(run_on, unbroken):
    job = run_on("a", PAUSE="5")
    job.wait_for("step 5")

    job.process.terminate()

    assert result_of(job)[0] == 1
    assert result_of(run_on("b")) == [6, unbroken]


def test_the_store_is_down_for_a_minute(run_on, unbroken, proxy):
    job = run_on("a", PAUSE="10")
    job.wait_for("step 3")
    proxy.inject("reset", times=None)
    time.sleep(60)
    proxy.heal()
    assert "step 8" in job.output

    job.wait_for("archived checkpoint-10")
    os.killpg(job.process.pid, signal.SIGKILL)

    assert result_of(run_on("b")) == [11, unbroken]
