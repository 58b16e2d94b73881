"""A run that has lived in several folders, on several hosts."""

import os
import shutil

import pytest

from tests.support import LONG_AGO, Trainer, ckptflow, contents, names, safetensors, torch_file


class Saver:
    """Saves with a DeepSpeed-style pointer, or over one name, at a time that follows the step."""

    def __init__(self, folder, style):
        self.folder, self.style = folder, style

    def path(self, step):
        return self.folder / ("last.pt" if self.style == "one name" else f"global_step{step}")

    def save(self, step):
        state = {"global_steps": step, "step": step, "optimizer": {"param_groups": []}}
        files = {self.path(step): torch_file(state | {"model": {}})}
        if self.style == "pointer":
            files = {
                self.path(step) / "mp_rank_00_model_states.pt": torch_file(state | {"module": {}}),
                self.folder / "latest": self.path(step).name.encode(),
            }
        for path, data in files.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data)
            os.utime(path, (LONG_AGO + 10 * step,) * 2)
        return self


@pytest.fixture
def on(folder_archive, monkeypatch):
    def run(host, *arguments, status=0):
        monkeypatch.setenv("CKPTFLOW_HOST", host)
        return folder_archive(*arguments, status=status)

    return run


@pytest.mark.parametrize("style", ["pointer", "one name"])
def test_a_job_that_returns_to_an_old_disk_does_not_go_back(on, folder_archive, tmp_path, style):
    a, b, c = (Saver(tmp_path / host, style) for host in "abc")
    on("a", "archive", a.save(100).folder, "--name", "x")
    a.save(200)
    on("b", "resume", b.folder, "--name", "x")
    on("b", "archive", b.save(9000).folder)
    newest = contents(b.folder).items() - contents(a.folder).items()
    shutil.rmtree(b.folder)

    on("a", "run", "--direct", a.folder)

    assert folder_archive.open_findings() == []
    for host, saver in (("c", c), ("a", a)):
        assert on(host, "resume", saver.folder, "--name", "x").path == saver.path(9000)
        assert {path for path, _ in newest} <= contents(saver.folder).keys()
    assert [row["step"] for row in folder_archive.table("checkpoints", is_latest=True)] == [9000]


@pytest.mark.parametrize("way", ["evaluation folder", "one checkpoint", "pointer deleted"])
def test_an_old_archived_pointer_does_not_outrank_newer_saves(on, tmp_path, way):
    saver = Saver(tmp_path / "x", "pointer").save(100)
    on("a", "archive", "x")
    saver.save(200)
    if way == "pointer deleted":
        (saver.folder / "latest").unlink()
    on("a", "archive", saver.path(200) if way == "one checkpoint" else "x")
    if way == "evaluation folder":
        on("a", "restore", "x", "--checkpoint", "global_step100", "--to", "evaluation")
        on("a", "run", "--direct", "evaluation")

    assert on("a", "latest", "x").path == saver.path(200)
    assert on("b", "resume", "new", "--name", "x").path.name == "global_step200"
    assert on("b", "restore", "x", "--to", "other").path.name == "global_step200"


def test_a_pointer_that_was_turned_back_by_hand_survives_the_disk(on, tmp_path):
    saver = Saver(tmp_path / "x", "pointer").save(100).save(200)
    on("a", "archive", "x")
    (saver.folder / "latest").write_text("global_step100")
    on("a", "archive", "x")

    for _ in range(2):
        assert on("b", "resume", "new", "--name", "x").path.name == "global_step100"


def test_a_warm_start_does_not_merge_two_runs(folder_archive, tmp_path):
    Trainer(tmp_path / "a").save(1000, 2000)
    own = Trainer(tmp_path / "b", seed=1, clock=LONG_AGO + 700).save(10)
    folder_archive.run("a", "b")

    folder_archive("restore", "a", "--checkpoint", "checkpoint-1000", "--to", "b")
    folder_archive.run(own.save(20).folder)

    assert folder_archive.names(run="a") == names(1000, 2000)
    assert folder_archive("resume", "b").path == own.path(20)


def test_a_torn_overwrite_of_a_restored_checkpoint(folder_archive, trainer, tmp_path):
    folder_archive.run(trainer.save(10, 20).folder)
    folder_archive("restore", "exp", "--to", "new")
    (tmp_path / "new/checkpoint-20/model.safetensors").write_bytes(safetensors(bytes(256)))

    folder_archive.run("new", "--settle", 0)

    assert folder_archive.names(status="broken") == names(20)


def test_no_fresh_start_by_a_slip_of_the_name(on, tmp_path):
    Trainer(tmp_path / "runs/exp1").save(10)
    on("a", "archive", "runs")
    shutil.rmtree(tmp_path / "runs/exp1")
    on("b", "restore", "runs/exp1", "--to", "evaluation")

    assert "runs/exp1" in on("b", "resume", "elsewhere/exp1", status=2).err
    assert "runs/exp1" in on("a", "resume", "runs/exp1", "--name", "exp1", status=2).err
    on("a", "resume", "runs/exp1", "--name", "", status=2)
    assert on("a", "resume", "runs/exp1", "--name", "afresh").out == ""


def test_a_link_from_outside_the_run_protects_its_target(on, folder_archive, tmp_path):
    trainer = Trainer(tmp_path / "runs/exp").save(10, 20, 30, 40)
    (tmp_path / "runs/production").symlink_to("exp/checkpoint-10")
    on("a", "run", "--direct", "runs")

    folder_archive.prune("runs", "--keep-last", 1)
    assert trainer.steps == [10, 30, 40]

    shutil.rmtree(tmp_path / "runs")
    on("b", "resume", "new", "--name", "runs/exp")
    on("b", "run", "--direct", "new")
    on("b", "expire", "runs/exp", "--keep-last", 1, "--apply")
    assert folder_archive.stored_names() == names(10, 30, 40)


def test_expire_from_another_host_spares_what_the_first_still_has(on, folder_archive, trainer):
    on("node", "run", "--direct", trainer.save(10, 20, 30, 40).folder)
    on("login", "restore", "exp", "--to", "evaluation")

    on("login", "expire", "exp", "--keep-last", 1, "--apply")

    assert folder_archive.stored_names() == names(10, 20, 30, 40)


def test_a_rollback_elsewhere_does_not_turn_back_a_folder_that_was_wiped(folder_archive, trainer):
    folder_archive.run(trainer.save(10, 20).folder)
    folder_archive("restore", "exp", "--step", 10, "--to", "evaluation")
    shutil.rmtree(trainer.folder)

    assert folder_archive("resume", trainer.folder).path == trainer.path(20)


def test_a_run_can_go_on_with_fewer_ranks(folder_archive, tmp_path):
    def save(step, ranks):
        for rank in range(ranks):
            path = tmp_path / f"x/rank_{rank}/model_step_{step}.pt"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(torch_file({"model": {}, "optimizer": {"param_groups": [rank]}}))
            os.utime(path, (LONG_AGO + 10 * step,) * 2)

    save(100, 3)
    folder_archive.run("x")
    shutil.rmtree(tmp_path / "x/rank_2")
    save(200, 2)
    assert folder_archive("latest", "x", status=3).out == ""
    save(300, 2)

    assert folder_archive("resume", "x").path == ckptflow("latest", "x").path
    assert ckptflow("latest", "x").path.name == "model_step_300.pt"
    folder_archive("restore", "x", "--step", 100, "--to", "old")
    assert len(contents("old")) == 3
