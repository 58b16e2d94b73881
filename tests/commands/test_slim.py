"""`slim` drops the optimizer state of older archived saves, and of no others."""

import itertools
import shutil
from pathlib import Path

import pytest

from tests.lifecycle.crashing import start, was_killed
from tests.lifecycle.rivals import end_leases, stopped_at
from tests.lifecycle.test_rivals import s3  # noqa: F401
from tests.shortcuts import sample
from tests.support import REAL_RUNS, contents, names
from tests.tuning import Tuner, assert_tidy, data_keys, needed_keys

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
SLIM = ("slim", "exp", "--keep-full", 2, "--apply")


@pytest.fixture(params=["plain", "compressed"])
def tuner(request, tmp_path, monkeypatch):
    monkeypatch.setenv("CKPTFLOW_COMPRESS", str(request.param == "compressed"))
    return Tuner(tmp_path / "exp")


def test_only_older_saves_lose_only_their_training_state(folder_archive, tuner):
    archive = folder_archive
    archive("archive", tuner.save(10, 20, 30, 40, 50, 60, 70, best=20).folder)
    weights = tuner.path(10, "model.safetensors").read_bytes()
    tuner.remove(10, 20, 30, 50, 60, 70)
    archive.run("exp")
    archive("pin", "exp", "--step", 30)
    before, files = archive.store.list("runs/exp/_data/"), len(archive.table("files"))

    plan = archive(*SLIM[:-1], "--json").json
    assert data_keys(archive) == before.keys()
    done = archive(*SLIM, "--json").json

    assert [row["name"] for row in plan["plan"] if row["action"] == "slim"] == names(10, 50)
    assert archive.names(resumable=False) == names(10, 50)
    freed = sum(size for key, size in before.items() if key not in data_keys(archive))
    assert plan["freed_bytes"] == done["freed_bytes"] == freed > 0
    assert_tidy(archive)
    dropped = {Path(row["path"]).name for row in archive.table("files", dropped=True)}
    assert (dropped, len(archive.table("files"))) == ({"optimizer.pt", "scheduler.pt"}, files)
    assert "Nothing to slim" in archive(*SLIM[:-1]).out

    cataloged = archive.table("checkpoints"), archive.table("files")
    assert archive.run("exp")["findings"] == []
    assert (archive.table("checkpoints"), archive.table("files")) == cataloged
    shutil.rmtree("archive/catalog")
    archive("rebuild")
    assert archive.table("files") == cataloged[1]
    assert len(archive.table("events", action="slimmed")) == 2

    archive("restore", "exp", "--to", "exp", "--step", 10, "--copy")
    assert tuner.path(10, "model.safetensors").read_bytes() == weights
    assert archive.run("exp")["runs"][0]["uploaded"] == []
    archive("rollback", "exp", "--step", 50, status=2)
    archive("expire", "exp", "--keep-last", 1, "--apply")
    assert_tidy(archive)
    assert len(archive.keys("/slimmed/")) == 1


def test_a_whole_copy_that_turns_up_is_archived_before_it_is_pruned(folder_archive, trainer):
    folder_archive("archive", trainer.save(10, 20, 30).folder)
    written = contents(trainer.folder, "checkpoint-10")
    trainer.path(10).rename("aside")
    folder_archive("archive", "exp")
    folder_archive(*SLIM)
    Path("aside").rename(trainer.path(10))

    folder_archive.prune("exp", "--keep-last", 1)
    assert trainer.steps == [10, 20, 30]
    folder_archive("archive", "exp")

    folder_archive("restore", "exp", "--to", "out", "--step", 10, "--copy")
    assert contents("out") == written
    assert folder_archive("resume", "new", "--name", "exp").path.name == "checkpoint-30"


def test_as_a_policy(archive, trainer):
    Path("ckptflow.toml").write_text(
        "allow_same_disk = true\n[prune]\nkeep_last = 2\n[slim]\nkeep_full = 3"
    )

    (run,) = archive.run(trainer.save(10, 20, 30, 40, 50).folder)["runs"]

    assert run["slimmed"] == archive.names(resumable=False) == names(10, 20)
    assert "--keep-full must be" in archive("slim", "exp", "--keep-full", 0, status=2).err


def test_killed_at_any_write(folder_archive, tuner, thorough):
    folder_archive("archive", tuner.save(10, 20, 30, 40).folder)
    tuner.remove(10, 20)
    folder_archive("archive", "exp")
    shutil.copytree("archive", "before")
    expire = ("expire", "exp", "--keep-last", 3, "--apply")
    for number in itertools.count(0, 1 if thorough else 5):
        for commands in ([SLIM], [expire, SLIM]):
            shutil.rmtree("archive")
            shutil.copytree("before", "archive")
            is_killed = was_killed(start(lambda: folder_archive(*SLIM), die_at=number))
            assert set().union(*needed_keys(folder_archive).values()) <= data_keys(folder_archive)
            for command in commands:
                folder_archive(*command)
            assert_tidy(folder_archive)
            assert "checkpoint-20" in folder_archive.names(resumable=False)
        if not is_killed:
            break
    assert number > 8


def test_a_pin_wins_against_a_slimming_that_lost_its_lease(s3, proxy, trainer):  # noqa: F811
    s3("archive", trainer.save(10, 20, 30).folder)
    written = contents(trainer.folder, "checkpoint-10")
    trainer.remove(10)
    s3("archive", "exp")
    slimming, gate = stopped_at(proxy, s3, "PUT", "/slimmed/", *SLIM, host="far")
    end_leases(s3)
    s3("pin", "exp", "--step", 10)
    gate.opened.set()

    assert slimming.result().status == 3
    s3("restore", "exp", "--to", "out", "--step", 10, "--copy")
    assert contents("out") == written


@pytest.mark.parametrize("name", sample(REAL_RUNS, "hf-deepspeed", "lightning"))
def test_what_is_left_of_real_saves_is_what_weights_only_brings(folder_archive, real_run, name):
    Path("ckptflow.toml").write_text("[expire]\nmin_keep = 1")
    folder_archive.run(real_run(name))
    shutil.rmtree("src")
    folder_archive("finish", name, "--gone")
    shutil.copytree("archive", "whole")

    plan = folder_archive("slim", name, "--keep-full", 1, "--apply", "--json").json["plan"]

    slimmed = [row["name"] for row in plan if row["action"] == "slim"]
    assert bool(slimmed) == name.startswith("hf-")
    for each in slimmed:
        wanted = ("restore", name, "--checkpoint", each, "--copy", "--to")
        folder_archive(*wanted, "slim")
        type(folder_archive)("whole")(*wanted, "weights", "--weights-only")
        assert contents("weights").items() <= contents("slim").items()
    folder_archive("verify", "--deep")
