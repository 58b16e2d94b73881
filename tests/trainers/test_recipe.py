"""The manual's recipe that needs a real trainer."""

import os
import shutil
import subprocess

import pytest

from tests.support import EXAMPLES, PROJECT, Archive
from tests.test_docs import blocks
from tests.trainers.support import ON_THIS_MACHINE, PYTHON
from tests.watching.support import path_to_the_command

pytestmark = pytest.mark.trainers


def test_each_save_is_scored_and_another_machine_loads_the_best():
    shutil.copytree(EXAMPLES, "examples")
    environment = (
        os.environ | ON_THIS_MACHINE | {"PATH": f"{PYTHON.parent}:{path_to_the_command()}"}
    )
    train, ship = (code for _, code, _ in blocks(PROJECT / "docs/recipes.md", "bash"))

    def bash(code, host):
        command, variables = ["bash", "-euc", code], environment | {"CKPTFLOW_HOST": host}
        done = subprocess.run(command, env=variables, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    bash(train, "trainer")
    shutil.rmtree("ship/out")
    loaded = float(bash(ship, "server"))

    archive = Archive("ship/archive")
    scores = {row["name"]: row["value"] for row in archive.table("metrics", metric="accuracy")}
    assert len(scores) == 5
    assert loaded == max(scores.values()) > min(scores.values())
    assert {*archive.stored_names()} == {*sorted(scores, key=scores.get)[-2:], "checkpoint-50"}
    assert archive.open_findings() == []
