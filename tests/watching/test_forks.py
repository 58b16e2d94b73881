"""Runs that begin from a save of another. What counts is the weight that the job ends with."""

import math
import shutil
import struct
import subprocess
from pathlib import Path

import pytest

from ckptflow.workdir.names import PARENT
from tests.support import PROGRAM, Trainer, contents, names
from tests.watching.saving import save
from tests.watching.support import job

slow = pytest.mark.slow
TIGHT = ("--keep-last", 1, "--min-keep", 1)
# It adds 1 to the weight that it finds for each of its steps, or starts at 0.
TRAINS = """
import glob, struct
folder, steps, *given = sys.argv[1:]
found = sorted(glob.glob(f"{folder}/checkpoint-*"), key=lambda p: int(p.rpartition("-")[2]))
path = given[-1] if given else found[-1] if found else None
weight = struct.unpack("<f", open(f"{path}/model.safetensors", "rb").read()[-4:])[0] if path else 0
print("loaded", weight, path and os.path.exists(f"{path}/optimizer.pt"))
for step in filter(None, steps.split(",")):
    weight += 1
    save(int(step.lstrip("!")), folder, weight=float("nan") if "!" in step else weight)
    time.sleep(0.1)
"""
TOLD = ("--resume", "{checkpoint}")
EITHER_WAY = pytest.mark.parametrize("told", [TOLD, ()], ids=["told", "looks"])


@pytest.fixture(autouse=True)
def base(archive):
    for step in (100, 200, 300, 400):
        save(step, "base", weight=step / 10)
    archive.run("base")
    for name in names(100, 200, 300):
        shutil.rmtree(f"base/{name}")
    archive.run("base")


def execute(steps, *flags, told=TOLD, folder="out", into=None, status=0):
    line = [*PROGRAM, "exec", folder, *flags, "--", *job(TRAINS, into or folder, steps, *told)]
    done = subprocess.run(line, capture_output=True, text=True, timeout=170)
    assert done.returncode == status, done.stderr
    return done.stdout.strip() or done.stderr


def weight_of(archive, run):
    shutil.rmtree("fetched", ignore_errors=True)
    path = archive("restore", run, "--copy", "--to", "fetched").path
    return struct.unpack("<f", (path / "model.safetensors").read_bytes()[-4:])[0]


def parents(archive, run="out"):
    return [(row["parent_run"], row["parent_step"]) for row in archive.table("starts", run=run)]


@pytest.mark.parametrize("steps", [(210, 220, 230), (1, 2, 3)], ids=["goes on", "counts anew"])
@EITHER_WAY
@pytest.mark.slow
def test_a_fork_starts_from_its_parent_and_then_from_its_own_saves(archive, told, steps):
    first = execute(f"{steps[0]},{steps[1]}", "--from", "base@200", told=told)
    again = execute(f"{steps[2]}", "--from", "base@200", told=told)

    assert (first, again) == ("loaded 20.0 True", "loaded 22.0 True")
    assert weight_of(archive, "out") == 23
    assert parents(archive)[-2:] == [("base", 200), ("out", steps[1])]
    assert archive.open_findings() == []
    assert "the parent of out" in archive("expire", "base", *TIGHT, "--apply").out
    assert [
        row["step"] for row in archive.table("checkpoints", run="base") if row["archive_uri"]
    ] == [200, 400]


@slow
@EITHER_WAY
def test_weights_only(archive, told):
    assert execute("1,2", "--from", "base@200", "--weights-only", told=told) == "loaded 20.0 False"
    shutil.rmtree("out")

    assert execute("3", "--from", "base@200", "--weights-only", told=told) == "loaded 22.0 True"
    assert archive.open_findings() == []


@slow
@EITHER_WAY
@pytest.mark.parametrize("flags", [(), ("--from", "base@latest")])
def test_a_fork_without_a_good_save_goes_back_to_the_same_parent(archive, told, flags):
    execute("!410", "--from", "base@latest", "--name", "fork", told=told, status=3)
    save(500, "base", weight=50)
    archive.run("base")

    assert execute("", "--name", "fork", *flags, told=told, folder="b") == "loaded 40.0 True"
    assert execute("410", "--name", "fork", *flags, told=told) == "loaded 40.0 True"
    assert weight_of(archive, "fork") == 41


@slow
@EITHER_WAY
def test_a_job_that_saves_below_its_folder(archive, told):
    execute("10,20", "--name", "deep", told=told, folder="a", into="a/saves")

    for steps, loaded in {"30": 2.0, "40": 3.0}.items():
        flags = "--from", "deep@20", "--name", "fork"
        assert execute(steps, *flags, told=told, into="out/saves") == f"loaded {loaded} True"

    assert "fork/saves" in archive("forget", "deep/saves", "--apply", status=2).err


@slow
def test_the_parent_stays_whole_under_any_name_until_its_forks_are_forgotten(archive):
    execute("1", "--from", "base@100")
    execute("1", "--from", "base@100", folder="twin")
    archive("rename", "base", "old")
    archive("rename", "out", "new")

    assert parents(archive, "new") == [("old", 100)]
    assert execute("2", "--from", "base@100", "--name", "new") == "loaded 11.0 True"
    assert "the parent of new, twin" in archive("slim", "old", "--keep-full", 1).out
    assert "parent of new, twin" in archive("forget", "old", "--apply", status=2).err
    archive("forget", "new", "--apply")
    archive("expire", "old", *TIGHT, "--apply")
    assert weight_of(archive, "old@100") == 10
    archive("forget", "twin", "--apply")
    archive("expire", "old", *TIGHT, "--apply")
    assert archive.stored_names() == names(400)


@slow
def test_an_adapter_finds_its_base_again_on_another_machine(archive):
    adapts = (
        "p = save(1); (p / 'adapter_config.json').write_text(json.dumps({'base': sys.argv[2]}))"
    )
    line = [*PROGRAM, "exec", "out", "--name", "lora", "--from", "base@200", "--weights-only"]
    subprocess.run([*line, "--", *job(adapts, *TOLD)], check=True)
    shutil.rmtree("out")

    archive("resume", "out", "--name", "lora")

    assert Path("out", PARENT, "checkpoint-200/model.safetensors").exists()


@slow
def test_what_cannot_be_a_fork_is_refused_before_the_job_runs(archive):
    execute("1", "--from", "base@100")
    execute("1", folder="plain")
    save(500, "base", weight=math.nan)
    archive.run("base")

    assert "began from checkpoint-100 of base" in execute("", "--from", "base@200", status=2)
    assert "is no fork" in execute("", "--from", "base@200", folder="plain", status=2)
    assert "ckptflow rollback base@200" in execute(
        "", "--from", "base@200", folder="base", status=2
    )
    assert "needs a save" in execute("", "--from", "base", folder="a", status=2)
    assert "is bad" in execute("", "--from", "base@500", folder="a", status=3)
    assert execute("", "--from", "base@checkpoint-100") == "loaded 11.0 True"


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("noted_in", ["a file", "an attribute"])
@pytest.mark.parametrize("steps", [(210, 220), (1, 2)], ids=["goes on", "counts anew"])
def test_a_copy_that_then_saves_is_a_fork(archive, steps, noted_in, monkeypatch):
    if noted_in == "a file":
        monkeypatch.delattr("os.setxattr")
    before = contents(archive.location, "runs")
    archive("restore", "base@200", "--copy", "--to", "lora")
    assert contents(archive.location, "runs") == before
    for step in steps:
        save(step, "lora", weight=20 + step / 1000)

    archive.run("lora")

    assert ("base", 200) in parents(archive, "lora")
    assert archive("latest", "lora").path.name == f"checkpoint-{steps[-1]}"
    assert archive.open_findings() == []
    assert "the parent of lora" in archive("expire", "base", *TIGHT, "--apply").out


@slow
def test_a_copy_that_is_only_looked_at_or_thrown_away_makes_no_fork(archive):
    for folder in ("look", "reused", "rotated"):
        archive("restore", "base@200", "--copy", "--to", folder)
    for folder, step in {"reused": 10, "rotated": 260}.items():
        shutil.rmtree(f"{folder}/checkpoint-200")
        Trainer(folder).save(step)

    archive.run("look", "reused", "rotated")

    assert [row["run"] for row in archive.table("starts", parent_run="base", parent_step=200)] == [
        "rotated"
    ]
