"""Installing into the environment with torch, JAX and TensorFlow that `make test-beside` built."""

import json
import shutil
import subprocess

import pytest

from tests.support import PROJECT

BIN = PROJECT / ".venv-beside/bin"
JOB = """
import os, sys
import jax, tensorflow, torch

total = jax.numpy.ones(3).sum().item() + tensorflow.ones(3).numpy().sum().item()
if resumed := sys.argv[1:]:
    assert torch.load(resumed[0])["model"]["weight"].tolist() == [total] * 4
else:
    os.mkdir("out")
    for step, value in enumerate([total, float("nan")], 1):
        model = {"weight": torch.full([4], value, dtype=torch.bfloat16)}
        optimizer = {"state": {}, "param_groups": []}
        torch.save({"model": model, "optimizer": optimizer, "step": step}, f"out/step-{step}.pt")
"""


def run(program, *arguments):
    done = subprocess.run([BIN / program, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def versions():
    return {
        each["name"]: each["version"] for each in json.loads(run("pip", "list", "--format=json"))
    }


@pytest.fixture(scope="module")
def trainers():
    return versions()


@pytest.mark.parametrize("folder", ["light", "."])
def test_it_replaces_nothing_of_theirs_and_both_still_work(trainers, folder, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)

    run("pip", "install", "--no-compile", PROJECT / folder)

    assert versions().items() >= trainers.items()
    assert ("prefect" in versions()) == (folder == ".")
    run("pip", "check")
    run("python", "-c", JOB)
    run("ckptflow", "archive", "out", "--settle", "0")
    shutil.rmtree("out")
    run("python", "-c", JOB, run("ckptflow", "resume", "out").strip())
    assert "step-1.pt (step 1)" in run("ckptflow", "status", "out")
    if folder == ".":
        run("ckptflow", "run", "--direct", "out")
