"""After `resume`, a trainer that looks for itself finds the save that was announced."""

import errno
import itertools
import math
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from ckptflow.sources.aside import FOLDER
from tests.commands.test_health import TIGHT, Floats
from tests.formats.builders import OPTIMIZER, deepspeed_checkpoint, lightning_file, tf_run, write
from tests.pipeline import crashing
from tests.support import (
    DATA,
    LONG_AGO,
    Archive,
    backdate,
    contents,
    names,
    safetensors,
    torch_file,
)


@pytest.fixture
def nan(tmp_path):
    return Floats(tmp_path / "exp").save(10, 20).save(30, 40, scale=math.nan)


def in_sight(folder):
    return sorted(name for name in os.listdir(folder) if not name.startswith("."))


def aside(folder):
    return sorted(path.stem.split("-", 2)[2] for path in Path(folder, FOLDER).glob("*"))


def cut_short(path):
    path.write_bytes(path.read_bytes()[:-20])


def lightning(folder, step, *file_names):
    Path(folder).mkdir(parents=True, exist_ok=True)
    for name in file_names or [f"epoch=0-step={step}.ckpt"]:
        Path(folder, name).write_bytes(lightning_file(step))
        os.utime(Path(folder, name), (LONG_AGO + 60 * step,) * 2)


@pytest.mark.parametrize("known", ["archived", "never seen", "without a catalog"])
def test_bad_saves_go_aside_and_return_when_accepted(folder_archive, nan, known):
    before = contents(nan.folder)
    if known == "archived":
        folder_archive("archive", "exp")

    for _ in range(2):
        assert folder_archive("resume", "exp").path == nan.path(20)
        assert (nan.steps, aside("exp")) == ([10, 20], names(30, 40))
    assert folder_archive("latest", "exp").path == nan.path(20)
    if known == "without a catalog":
        shutil.rmtree("archive/catalog")
    folder_archive("accept", "exp", "--from-step", 30)
    resumed = folder_archive("resume", "exp", "--json").json

    assert (resumed["path"], resumed["restored"]) == (str(nan.path(40)), [])
    assert contents(nan.folder) == before
    assert not (nan.folder / FOLDER).exists()


def test_a_rollback_and_its_undoing(archive, trainer):
    archive("archive", trainer.save(10, 20, 30).folder)
    before = contents(trainer.save(40).folder)
    archive("rollback", "exp", "--step", 20)

    assert (archive("resume", "exp").path, trainer.steps) == (trainer.path(20), [10, 20])
    archive("rollback", "exp", "--undo")
    assert archive("resume", "exp").path == trainer.path(40)
    assert contents(trainer.folder) == before


def test_what_is_set_aside_is_archived_and_pruned_beside_its_namesake(archive, nan):
    bad = contents(nan.path(30))
    archive("resume", "exp")
    good = contents(nan.save(30, 35, 50, 60).path(30))

    archive("archive", "exp")
    archive.prune("exp", "--keep-last", 4)

    assert (nan.steps, aside("exp"), contents(nan.path(30))) == ([30, 35, 50, 60], names(40), good)
    [row] = archive.table("checkpoints", name="checkpoint-30", health="bad")
    archive("restore", "exp", "--checkpoint", row["name"], "--version", row["version"], "--copy",
            "--to", "look")  # fmt: skip
    assert contents("look/checkpoint-30") == bad
    assert archive("resume", "exp").path == nan.path(60)


def test_a_budget_counts_it(folder_archive, nan):
    folder_archive("archive", "exp")
    folder_archive("resume", "exp")
    folder_archive("archive", nan.save(50, 60).folder)
    visible = sum(len(data) for path, data in contents("exp").items() if path[0] != ".")

    folder_archive.prune("exp", "--max-size", f"{visible + 100}B")

    assert (nan.steps, aside("exp")) == ([50, 60], names(30, 40))


def test_one_that_was_changed_there_is_not_deleted(folder_archive, nan):
    folder_archive("archive", "exp")
    folder_archive("resume", "exp")
    folder_archive("archive", nan.save(50).folder)
    [place] = Path("exp", FOLDER).glob("*-40.*")
    (place / "notes.txt").write_text("mine")

    folder_archive.prune("exp", *TIGHT, status=3)

    assert aside("exp") == names(40)


def test_a_save_that_was_cut_short_raises_nothing_and_is_never_deleted(folder_archive, trainer):
    cut_short(trainer.save(10, 20).path(20, "model.safetensors"))

    assert (folder_archive("resume", "exp").path, trainer.steps) == (trainer.path(10), [10])
    folder_archive("archive", "exp")
    folder_archive.run(trainer.save(20, 30).folder)
    folder_archive.prune("exp", *TIGHT)

    assert (trainer.steps, aside("exp")) == ([30], names(20))
    assert folder_archive.open_findings() == []


def test_higher_steps_of_an_earlier_attempt_go_too(folder_archive, trainer):
    folder_archive("archive", trainer.save(10, 20, 30, 40).folder)

    assert folder_archive("resume", trainer.save(15).folder).path == trainer.path(15)
    assert trainer.steps == [10, 15]


def test_models_stay(folder_archive, real_run):
    run = real_run("hf-trainer")
    (run / "llama-2-7b.safetensors").write_bytes(safetensors(bytes(99)))
    before = contents(run)
    folder_archive("archive", run)

    assert folder_archive("resume", run).path.name == "checkpoint-50"
    assert contents(run) == before
    for step in (20, 40, 50):
        folder_archive("reject", run.name, "--step", step)
    assert folder_archive("resume", run, "--fresh").out == ""
    assert in_sight(run) == sorted({path for path in before if "/" not in path})


def test_a_fresh_start_finds_neither_saves_nor_pointers(folder_archive, tmp_path):
    run = tmp_path / "exp"
    for step in (10, 20):
        deepspeed_checkpoint(run, step)
        backdate(run / f"global_step{step}", LONG_AGO + 60 * step)
    (run / "latest").write_text("global_step20")
    folder_archive("archive", run)
    folder_archive("reject", "exp", "--from-step", 10)

    for _ in range(2):
        assert (folder_archive("resume", run, "--fresh").out, in_sight(run)) == ("", [])
    folder_archive.run(run)
    folder_archive("accept", "exp", "--step", 20)

    assert folder_archive("resume", run).path == run / "global_step20"
    assert (run / "latest").read_text().strip() == "global_step20"


def test_the_pointer_that_resume_wrote_does_not_outrank_accept(folder_archive, tmp_path):
    tf_run(run := tmp_path / "exp", [10, 20, 30])
    folder_archive("archive", run)
    folder_archive("reject", "exp", "--step", 30)

    assert folder_archive("resume", run).path.name == "ckpt-20"
    assert "ckpt-30" not in " ".join([*in_sight(run), (run / "checkpoint").read_text()])
    folder_archive("accept", "exp", "--step", 30)
    assert folder_archive("resume", run).path.name == "ckpt-30"
    assert (run / "checkpoint").read_text().startswith('model_checkpoint_path: "ckpt-30"')


def test_a_pointer_that_a_person_wrote_does(folder_archive, tmp_path):
    tf_run(run := tmp_path / "exp", [10, 20, 30])
    (run / "checkpoint").write_text('model_checkpoint_path: "ckpt-20"\n')

    for _ in range(2):
        assert folder_archive("resume", run).path.name == "ckpt-20"
    assert not list(run.glob("ckpt-30*"))


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize("last", ["cut short", "stale", "a link", "rolled back", "not archived"])
def test_last_ckpt_holds_the_chosen_save(folder_archive, last):
    lightning("exp", 10, "epoch=0-step=10.ckpt", "last.ckpt")
    folder_archive("archive", "exp")
    lightning("exp", 20)
    folder_archive("archive", "exp")
    if last == "not archived":
        shutil.rmtree("exp")
    elif last != "stale":
        lightning("exp", 30, "epoch=0-step=30.ckpt", "last.ckpt")
    if last == "a link":
        Path("exp/last.ckpt").unlink()
        Path("exp/last.ckpt").symlink_to("epoch=0-step=30.ckpt")
    if last == "rolled back":
        folder_archive("rollback", "exp", "--step", 20)
    elif last in ("cut short", "a link"):
        cut_short(Path("exp/last.ckpt"))
        cut_short(Path("exp/epoch=0-step=30.ckpt"))

    for _ in range(2):
        assert folder_archive("resume", "exp", "--name", "exp").path.name == "epoch=0-step=20.ckpt"
        assert Path("exp/last.ckpt").read_bytes() == lightning_file(20)
        folder_archive.run("exp")
    assert not list(Path("exp").rglob("*30.ckpt"))
    assert "unrecognised" not in dict(folder_archive.open_findings())

    folder_archive("rollback", "exp", "--step", 10)
    assert folder_archive("resume", "exp").path.read_bytes() == lightning_file(10)
    assert Path("exp/last.ckpt").read_bytes() == lightning_file(10)


@pytest.mark.parametrize(
    ("numbered", "fixed"),
    [
        (["ckpt_{}.pt"], ["checkpoint_last.pt"]),
        (["ckpt_{}.pt"], ["snapshot.pt"]),
        (["actor_{}.pt", "critic_{}.pt"], ["last_actor.pt", "last_critic.pt"]),
        (["step{}_rank0.pt", "step{}_rank1.pt"], ["last_rank0.pt", "last_rank1.pt"]),
    ],
)
@pytest.mark.quick_cases(2)
def test_each_fixed_name_gets_its_own_part(folder_archive, numbered, fixed):
    for step in (100, 200):
        for part, pair in enumerate(zip(numbered, fixed, strict=True)):
            state = {"step": step, "model": {"fc.weight": [part]}, "optimizer": OPTIMIZER}
            for name in (each.format(step) for each in pair):
                backdate(write(Path("exp"), {name: torch_file(state)}) / name, LONG_AGO + 60 * step)
    folder_archive("archive", "exp")
    folder_archive("reject", "exp", "--from-step", 200)

    folder_archive("resume", "exp")

    files = contents("exp")
    assert [files[name] for name in fixed] == [files[name.format(100)] for name in numbered]


def test_a_later_start_without_a_good_save_is_emptied(folder_archive):
    lightning("logs/version_0/checkpoints", 10)
    lightning("logs/version_1/checkpoints", 20)
    cut_short(Path("logs/version_1/checkpoints/epoch=0-step=20.ckpt"))

    for _ in range(2):
        path = folder_archive("resume", "logs").path
        assert [each.resolve() for each in Path("logs").rglob("*.ckpt")] == [path]


@pytest.mark.parametrize(
    ("layout", "step"),
    [("verl-ok", 20), ("mmengine-ok", 500), ("kohya-cut", 1)],
)
@pytest.mark.quick_cases(2)
def test_a_rollback_leaves_no_trace_once_it_is_undone(folder_archive, layout, step):
    with tarfile.open(DATA / f"layouts/{layout}.tar.gz") as tar:
        tar.extractall(filter="tar")
    run = Path(layout, "run")

    def resume():
        path = folder_archive("resume", run, "--name", "exp").path
        files = {name: data for name, data in contents(run).items() if name[0] != "."}
        return path, {name: data.split(b"/")[-1].strip() for name, data in files.items()}

    before = resume()
    folder_archive("archive", run)
    folder_archive("rollback", "exp", "--step", step)
    rolled_back = resume()
    folder_archive("rollback", "exp", "--undo")

    for name in (name for name in before[1] if "last" in name or "latest" in name):
        assert rolled_back[1][name] != before[1][name]
    assert rolled_back != before == resume() == resume()


def test_a_save_that_only_its_neighbours_show_to_be_cut_short_stays_so(folder_archive):
    for step in (100, 200, 300):
        parts = {f"step_{step}/model.pt": torch_file({"model": {"fc.weight": [step]}})}
        parts |= {f"step_{step}/optimizer.pt": torch_file(OPTIMIZER)} if step < 300 else {}
        backdate(write(Path("exp"), parts) / f"step_{step}", LONG_AGO + 60 * step)

    for _ in range(3):
        assert folder_archive("resume", "exp").path.name == "step_200"
        folder_archive("archive", "exp")


def test_it_works_where_no_folder_can_be_made(folder_archive, nan, monkeypatch):
    def mkdir(path, *arguments, make=os.mkdir, **options):
        if str(path).startswith(f"{nan.folder}/"):
            raise OSError(errno.ENOSPC, "No space left on device")
        make(path, *arguments, **options)

    monkeypatch.setattr(os, "mkdir", mkdir)
    before = contents(nan.folder)

    assert (folder_archive("resume", "exp").path, nan.steps) == (nan.path(20), [10, 20])
    folder_archive("accept", "exp", "--from-step", 30)
    folder_archive("resume", "exp")
    assert contents(nan.folder) == before


def test_nothing_moves_under_a_trainer_that_is_between_two_saves(folder_archive, nan):
    script = "file = open('exp/events.out.tfevents.1', 'w'); print(flush=True); input()"
    line = [sys.executable, "-c", script]
    with subprocess.Popen(line, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as job:
        job.stdout.readline()
        os.utime(nan.path(40, "model.safetensors"))
        refusal = folder_archive("resume", "exp", status=3).err
        job.communicate(b"\n")

    assert (f"process {job.pid}" in refusal, nan.steps) == (True, [10, 20, 30, 40])
    assert folder_archive("resume", "exp").path == nan.path(20)


@pytest.mark.parametrize("direction", ["aside", "back"])
@pytest.mark.slow
def test_a_kill_at_any_point_tears_no_save(tmp_path, thorough, direction):
    for number in itertools.count(step=1 if thorough else 4):
        archive, run = Archive(tmp_path / f"archive{number}"), tmp_path / str(number) / "exp"
        tf_run(run, [10, 20])
        archive("archive", run)
        tf_run(run, [10, 20, 30])
        wanted = contents(run)
        archive("rollback", "exp", "--step", 10)
        if direction == "back":
            archive("resume", run)
            archive("rollback", "exp", "--undo")

        def resume(archive=archive, run=run):
            return archive("resume", run).path.name

        was_killed = crashing.was_killed(crashing.start(resume, die_at=number))

        if direction == "aside":
            assert resume() == "ckpt-10"
            archive("rollback", "exp", "--undo")
        assert resume() == "ckpt-30"
        assert all((run / p).read_bytes() == data for p, data in wanted.items() if "-30" in p)
        if not was_killed:
            break
    assert number > 4
