"""`rename` changes what a run is called, and none of its keys."""

import ast
import itertools
import shlex
import shutil
from pathlib import Path

import pytest

from tests.hosts.support import Cluster
from tests.pipeline.crashing import start, was_killed
from tests.pipeline.rivals import manifests, stopped_at
from tests.support import Archive, Trainer, ckptflow, contents, names
from tests.test_imports import MODULES

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


def saves(archive):
    return sorted((row["run"], row["step"]) for row in archive.table("checkpoints"))


def lose_the_lists(archive):
    archive.store.delete(["runs.json", *archive.store.list("catalog/")])
    archive("rebuild")


@pytest.mark.parametrize(
    "location", ["folder", pytest.param("s3", marks=pytest.mark.slow)], indirect=True
)
def test_all_know_the_new_name_and_a_new_run_may_take_the_old(archive, trainer, tmp_path):
    archive.run(trainer.save(10, 20).folder)
    original, data = contents(trainer.folder), archive.keys("/_data/")

    archive("rename", "exp", "best one")

    assert archive.keys("/_data/") == data
    assert "renamed to best one" in archive("pin", "exp", "--step", 10, status=2).err
    assert "renamed to best one" in archive("expire", "exp", "--keep-last", 1, status=2).err
    other = Trainer(tmp_path / "elsewhere/exp", seed=1).save(7)
    archive.run(trainer.save(30).folder, other.folder)
    expected = [("best one", 10), ("best one", 20), ("best one", 30), ("exp", 7)]
    assert saves(archive) == expected
    assert "already has a run" in archive("rename", "exp", "best one", status=2).err
    lose_the_lists(archive)
    archive.run(trainer.folder, "--name", "exp")
    assert (saves(archive), archive.open_findings()) == (expected, [])
    archive("forget", "exp", "--apply")
    archive("verify", "best one", "--deep")
    archive("restore", "best one", "--all", "--copy", "--to", "out")
    assert original.items() < contents("out").items()


def test_no_ledger_is_opened_by_a_name_alone():
    """It would find nothing of a renamed run. The note of a bucket's prune holds the home."""
    calls = [
        (module, node)
        for module, tree in MODULES.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.Call) and getattr(node.func, "id", None) == "Ledger"
    ]

    assert [module for module, call in calls if len(call.args) < 3] == ["workdir.bucket_pruning"]


@pytest.mark.slow
def test_a_failed_upload_stays_in_sight_until_it_is_acknowledged(folder_archive, trainer):
    def shown():
        return [each["kind"] for each in folder_archive("status", "new", "--json").json["findings"]]

    folder_archive.run(trainer.save(10).folder)
    data = Path(folder_archive.store.uri("runs/exp/_data"))
    data.rename("aside")
    data.write_text("in the way")
    folder_archive("archive", trainer.save(20).folder, status=3)

    folder_archive("rename", "exp", "new")

    assert shown() == ["upload_failed"]
    folder_archive("ack", "new")
    assert shown() == []
    folder_archive("archive", trainer.save(30).folder, status=3)
    assert shown() == ["upload_failed"]


@pytest.mark.slow
def test_names_can_be_swapped(folder_archive, tmp_path):
    jobs = [Trainer(tmp_path / name, seed=name).save(ord(name)) for name in "ab"]
    folder_archive.run("a", "b")

    for old, new in ("at", "ba", "tb"):
        folder_archive("rename", old, new)
    lose_the_lists(folder_archive)
    jobs[0].save(200)
    folder_archive.run("a", "b")

    assert saves(folder_archive) == [("a", 98), ("b", 97), ("b", 200)]
    folder_archive("forget", "a", "--apply")
    assert folder_archive("restore", "b", "--to", "out").path.name == "checkpoint-200"


@pytest.mark.parametrize("below", ["", pytest.param("/checkpoints", marks=pytest.mark.slow)])
def test_a_script_with_the_old_name_never_starts_from_scratch(folder_archive, below, tmp_path):
    archive, job = folder_archive, Trainer(f"{tmp_path}/out{below}").save(10)
    archive("archive", "out", "--name", "old")
    archive("rename", f"old{below}", "new")
    shutil.rmtree("out")

    assert archive("resume", "out", "--name", "old").path == job.path(10)
    job.save(20)
    assert "was renamed" in archive("archive", "out", "--name", "old").err
    refusal = archive("resume", "far", "--name", "old", status=2).err
    advice = shlex.split(refusal.partition("that run: ckptflow ")[2].splitlines()[0])
    assert ckptflow(*advice).path.name == "checkpoint-20"
    assert "from scratch" in archive("resume", "fresh", "--name", "old", "--fresh").err
    Trainer(f"{tmp_path}/fresh{below}", seed=1).save(5)
    archive.run("fresh", "--name", "old")
    assert saves(archive) == [("new", 10), ("new", 20), (f"old{below}", 5)]


def test_hosts_complete_a_save_across_it(folder_archive):
    cluster = Cluster(folder_archive)
    cluster.save(10).on_all("archive")
    cluster.save(20)(0, "archive")

    folder_archive("rename", "exp", "new")

    assert cluster.pending()[20]["run"] == "new"
    assert "now whole: step_20" in cluster(1, "archive").out
    assert saves(folder_archive) == [("new", 10), ("new", 20)]
    shutil.rmtree(cluster.disks[1])
    assert [each.path.name for each in cluster.on_all("resume")] == ["step_20"] * 2
    cluster.replace(1)
    assert "renamed to new" in cluster(1, "resume", status=2).err
    folder_archive("verify", "new", "--deep")


def test_it_can_be_killed_at_any_write(folder_archive, trainer, tmp_path, thorough):
    folder_archive.run(trainer.save(10, 20).folder)
    trainer.remove(10)
    other = Trainer(tmp_path / "other", seed=1).save(5)
    for number in itertools.count(0, 1 if thorough else 14):
        archive = Archive(shutil.copytree(folder_archive.location, f"copy{number}"))
        if not was_killed(start(lambda a=archive: a("rename", "exp", "new"), die_at=number)):
            break
        assert archive("resume", "exp", "--name", "exp").path.name == "checkpoint-20"
        archive("rename", "exp", "new")
        archive("archive", other.folder, "--name", "exp")
        archive("verify")
        assert saves(archive) == [("exp", 5), ("new", 10), ("new", 20)]
    assert number > 20


@pytest.mark.slow
def test_an_upload_that_it_overtakes_is_not_lost(proxy, s3, trainer):
    s3.run(trainer.save(10).folder)
    trainer.save(20)
    upload, gate = stopped_at(proxy, s3, "PUT", "model.safetensors", "run", "--direct", "exp")

    s3("rename", "exp", "new")
    gate.opened.set()

    assert "renamed or forgotten meanwhile" in upload.result().err
    s3.run("exp")
    assert (manifests(s3), saves(s3)) == (names(10, 20), [("new", 10), ("new", 20)])
    s3("verify", "--deep")


@pytest.fixture
def starts(folder_archive, tmp_path):
    first = Trainer(tmp_path / "exp/version_0").save(10, loss=2.0)
    Trainer(tmp_path / "exp/version_1", seed=1, clock=first.clock).save(20)
    folder_archive("archive", "exp")
    shutil.rmtree("exp")
    return folder_archive


def test_a_start_that_is_renamed_in_its_tree_is_still_gone_on_from(starts, monkeypatch):
    starts("rename", "exp/version_1", "exp/best")
    monkeypatch.setenv("CKPTFLOW_HOST", "other")

    assert "--name exp," in starts("resume", "far/exp", status=2).err
    assert starts("resume", "far/exp", "--name", "exp").path.match("version_1/checkpoint-20")


def test_a_tree_has_the_runs_that_bear_its_name(starts):
    def best(to):
        return starts("restore", "exp", "--best", "eval_loss", "--copy", "--to", to).path.name

    starts("rename", "exp/version_1", "aside")
    plan = starts("expire", "exp", "--keep-last", 1, "--json").json["plan"]
    assert {row["run"] for row in plan} == {"exp/version_0"}
    assert best("without") == "checkpoint-10"
    starts("archive", Trainer("other", seed=2).save(5, loss=0.1).folder)
    starts("rename", "other", "exp/best")
    assert best("with") == "checkpoint-5"


def test_a_run_that_is_put_below_a_name_is_not_resumed_by_it(folder_archive, trainer):
    folder_archive("archive", trainer.save(10).folder)
    folder_archive("rename", "exp", "exp/old")

    assert "--fresh" in folder_archive("resume", "new", "--name", "exp", status=2).err
    assert "from scratch" in folder_archive("resume", "new", "--name", "exp", "--fresh").err
    assert (
        "must give the new name"
        in folder_archive("resume", "far", "--name", "exp", status=None).err
    )


def test_it_ends_the_warning_of_a_taken_name(folder_archive, tmp_path):
    folder_archive.run(*(Trainer(tmp_path / top / "exp", seed=top).save(1).folder for top in "ab"))
    [warning] = folder_archive.table("findings", kind="name_taken")

    folder_archive("rename", warning["run"], "second")

    assert folder_archive.open_findings() == []
