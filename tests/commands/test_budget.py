"""`prune --max-size`, `--min-free` and `--finished`, and `disk_filling`."""

import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.support import REAL_RUNS, Trainer, ckptflow, contents, names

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
    plan = folder_archive("prune", "runs", "--max-size", 7 * SAVE).out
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
    Path("ckptflow.toml").write_text(f"allow_same_disk = true\nprune.min_free = {5 * SAVE}")
    disk.total = 15 * SAVE
    folder_archive.run("runs")
    assert len(runs.old.steps + runs.new.steps) == 10

    runs.new.save(6)
    result = folder_archive.run("runs")

    assert [run["pruned"] for run in result["runs"]] == [[], names(10)]
    assert folder_archive.names(on_disk=False) == names(10)


def test_each_source_has_a_budget_of_its_own(folder_archive, runs):
    tables = (f'[sources.{n}]\npath = "runs/{n}"\nprune.max_size = {4 * SAVE}' for n in vars(runs))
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
