"""Real trainers resume from restored folders and end with the weights of an unbroken run."""

import shutil
from functools import partial

import pytest

from tests.support import Archive
from tests.trainers.support import result_of

pytestmark = pytest.mark.trainers

train = partial(result_of, "train.py")


@pytest.mark.parametrize("framework", ["huggingface", "lightning", "tensorflow"])
def test_training_resumes_where_it_stopped(location, tmp_path, framework):
    archive = Archive(location)
    _, unbroken = train(framework, tmp_path / "unbroken", 12)
    train(framework, tmp_path / "exp", 6)
    archive.run(tmp_path / "exp")
    shutil.rmtree(tmp_path / "exp")

    for folder, selection, first in (("latest", (), 7), ("rollback", ("--step", 4), 5)):
        path = archive("restore", "exp", "--to", folder, *selection).path
        assert train(framework, tmp_path / folder, 12, path) == [first, pytest.approx(unbroken)]

    archive.run("rollback")
    [latest] = archive.table("checkpoints", is_latest=True)
    assert (latest["run"], latest["step"]) == ("exp", 12)
    assert archive.table("findings", severity="error") == []


def test_a_run_that_diverges_goes_on_from_its_last_good_save(location, tmp_path):
    archive = Archive(location)
    _, unbroken = train("huggingface", tmp_path / "unbroken", 12)
    train("huggingface", tmp_path / "exp", 12, "--diverge-at", 7)
    assert "bad_values" in [finding["kind"] for finding in archive.run("exp")["findings"]]

    path = archive("resume", "exp", "--name", "exp").path

    assert path.name == "checkpoint-6"
    assert train("huggingface", tmp_path / "exp", 12, path) == [7, pytest.approx(unbroken)]
    archive.run("exp")
    assert archive.table("findings", severity="error", resolved_at=None) == []
    assert archive.table("checkpoints", is_latest=True)[0]["health"] == "good"
