"""`prune --max-size`, `--min-free` and `--finished`, and `disk_filling`."""

import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.support import (
    LONG_AGO,
    REAL_RUNS,
    Trainer,
    backdate,
    ckptflow,
    contents,
    names,
    torch_file,
)

SAVE = 101_000  # bytes, and a little more than a save takes


@pytest.fixture
def runs(tmp_path, folder_archive):
    """`old` made its first three saves before `new` began."""
    old = Trainer(tmp_path / "runs/old", size=100_000).save(10, 20, 30, best=20)
    new = Trainer(tmp_path / "runs/new", size=100_000, seed=1, clock=old.clock).save(*range(1, 6))
    old.clock = new.clock
    old.save(40, 50, best=20)
    folder_archive.run("runs")
    return SimpleNamespace(old=old, new=new)


@pytest.fixture
def disk(monkeypatch, tmp_path):
    """A disk of `disk.total` bytes that holds only what lies in `runs`."""

    def usage(path):
        used = sum(len(data) for data in contents(tmp_path / "runs").values())
        return SimpleNamespace(total=disk.total, free=disk.total - used)

    disk = SimpleNamespace(total=100 * SAVE)
    monkeypatch.setattr(shutil, "disk_usage", usage)
    return disk


def test_just_enough_goes_and_the_oldest_first(folder_archive, runs):
    plan = folder_archive("prune", "runs", "--max-size", f"{7 * SAVE}B").out
    assert ("Would delete 3 checkpoints" in plan, len(runs.old.steps)) == (True, 5)

    for _ in range(2):
        folder_archive.prune("runs", "--max-size", "707kB")

    assert (runs.old.steps, runs.new.steps) == ([20, 40, 50], [2, 3, 4, 5])


def test_what_stays_outranks_the_budget(folder_archive, runs):
    runs.new.save(6, 7)
    folder_archive("pin", "runs/new", "--step", 1)

    result = folder_archive.prune("runs", "--max-size", "0", "--keep-every", 3)

    assert (runs.old.steps, runs.new.steps) == ([10, 20, 30, 40, 50], [1, 3, 6, 7])
    assert "is missed by" in result.err


def test_a_pass_keeps_space_free_across_runs_that_did_not_change(folder_archive, runs, disk):
    Path("ckptflow.toml").write_text(f'allow_same_disk = true\nprune.min_free = "{5 * SAVE}B"')
    disk.total = 15 * SAVE
    folder_archive.run("runs")
    assert len(runs.old.steps + runs.new.steps) == 10

    runs.new.save(6)
    result = folder_archive.run("runs")

    assert [run["pruned"] for run in result["runs"]] == [[], names(10)]
    assert folder_archive.names(on_disk=False) == names(10)


def test_each_source_has_a_budget_of_its_own(folder_archive, runs):
    tables = (
        f'[sources.{n}]\npath = "runs/{n}"\nprune.max_size = "{4 * SAVE}B"' for n in vars(runs)
    )
    Path("ckptflow.toml").write_text("\n".join(["allow_same_disk = true", *tables]))

    folder_archive.run()

    assert (runs.old.steps, runs.new.steps) == ([20, 30, 40, 50], [2, 3, 4, 5])


def test_a_budget_is_for_the_disk():
    Path("ckptflow.toml").write_text('expire.max_size = "1TB"')
    assert "belong under prune" in ckptflow("check", ".", status=2).err
    assert "not a size" in ckptflow("prune", ".", "--min-free", "lots", status=2).err


def test_the_disk_is_filling(folder_archive, runs, disk):
    def warned(room):
        disk.total = (10 + room) * SAVE
        folder_archive.run("runs")
        return [
            row["run"]
            for row in folder_archive.table("findings", kind="disk_filling", resolved_at=None)
        ]

    folder_archive("finish", "runs/old")

    assert [warned(room) for room in (3, 2, 3, 5)] == [[], ["runs/new"], ["runs/new"], []]


def test_only_a_finished_and_archived_run_is_cleared(folder_archive, runs, tmp_path):
    latest = contents(runs.old.path(50))
    runs.old.save(60, best=20)
    folder_archive("finish", "runs/old")
    assert "checkpoint-60 is not safely archived" in folder_archive.prune("runs", "--finished").out
    runs.old.remove(60)

    result = folder_archive.prune("runs", "--finished")

    assert (os.listdir(runs.old.folder), len(runs.new.steps)) == ([], 5)
    assert "the run has not finished" in result.out
    assert folder_archive("run", "--direct", "runs").err == ""
    folder_archive.run(runs.old.folder)
    assert folder_archive.names(run="runs/old", on_disk=True) == []
    assert contents(folder_archive("resume", runs.old.folder).path) == latest


@pytest.mark.parametrize("name", REAL_RUNS)
@pytest.mark.quick_cases(3)
def test_a_cleared_run_comes_back(folder_archive, real_run, name):
    folder = real_run(name)
    latest = folder_archive("latest", folder, status=None)
    for run in folder_archive.run(folder)["runs"]:
        folder_archive("finish", run["run"])

    folder_archive.prune(folder, "--finished")

    assert folder_archive.names(on_disk=True) == []
    folder_archive.run(folder)
    assert "dangling_pointer" not in dict(folder_archive.open_findings())
    assert folder_archive("resume", folder, status=latest.status).out == latest.out


def is_cleared(archive, folder):
    archive.run(folder)
    return "the run has finished" in archive("prune", folder, "--finished").out


def test_a_run_whose_last_saves_were_copied_has_finished(folder_archive, trainer):
    trainer.save(10, 20, 30).save(40, after=0.01)
    state = trainer.path(40, "trainer_state.json")
    state.write_text(state.read_text().replace("{", '{"max_steps": 40, ', 1))
    backdate(trainer.path(40), trainer.clock)
    folder_archive.run(trainer.folder)

    assert folder_archive.names(time_source="copied") == ["checkpoint-30", "checkpoint-40"]
    assert is_cleared(folder_archive, trainer.folder)


def test_a_finished_run_that_goes_on_is_not_cleared(folder_archive, trainer):
    folder_archive.run(trainer.save(10, 20).folder)
    folder_archive("finish", "exp")

    folder_archive("resume", trainer.folder)
    assert not is_cleared(folder_archive, trainer.folder)
    folder_archive("finish", "exp")
    assert is_cleared(folder_archive, trainer.folder)
    trainer.save(30)  # by a clock that is far behind
    assert not is_cleared(folder_archive, trainer.folder)


@pytest.mark.parametrize(
    ("saves", "cleared"),
    [
        ("final_run_1.pt final_run_2.pt final_run_3.pt", False),
        ("model_1.pt model_2.pt model_final.pt", True),
        ("model_1.pt model_final.pt model_2.pt model_3.pt model_final.pt", True),
        ("model_1.pt model_final.pt model_2.pt model_final.pt", False),
    ],
)
def test_a_name_that_every_save_has_ends_no_run(folder_archive, saves, cleared):
    os.mkdir("exp")
    for step, name in enumerate(saves.split(), 1):
        Path("exp", name).write_bytes(torch_file({"step": step}))
        backdate(Path("exp", name), LONG_AGO + 600 * step)
        folder_archive("archive", "exp")

    assert is_cleared(folder_archive, "exp") == cleared


@pytest.mark.parametrize(("exports", "cleared"), [([30], True), ([10, 20, 30], False)])
def test_a_model_that_is_exported_with_each_save_ends_no_run(
    folder_archive, trainer, exports, cleared
):
    for step in (10, 20, 30):
        trainer.save(step)
        if step in exports:
            shutil.copy(trainer.path(step, "model.safetensors"), trainer.folder)
            (trainer.folder / "config.json").write_text("{}")
            for name in ("model.safetensors", "config.json"):
                backdate(trainer.folder / name, trainer.clock + 1)
        folder_archive("archive", trainer.folder)

    assert is_cleared(folder_archive, trainer.folder) == cleared
