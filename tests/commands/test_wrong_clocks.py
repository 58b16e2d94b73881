"""A wrong clock reorders nothing, and a save that was cut short is not resumed from."""

import os
import shutil
import time

import pytest

from tests.support import (
    LONG_AGO,
    Trainer,
    backdate,
    ckptflow,
    contents,
    names,
    safetensors,
    torch_file,
)

HOUR, DAY, YEAR = 3600, 86400, 365 * 86400


@pytest.mark.parametrize("command", [("archive",), ("run", "--direct")])
@pytest.mark.parametrize(("first", "second"), [(DAY, -DAY), (-2 * HOUR, -5 * HOUR)])
@pytest.mark.quick_cases(2)
def test_the_next_node_has_another_clock(hosts, folder_archive, tmp_path, command, first, second):
    Trainer(tmp_path / "a", clock=time.time() + first).save(100, 200, 300)
    hosts("a", *command, "a", "--name", "exp")
    hosts("b", "resume", "b", "--name", "exp")
    b = Trainer(tmp_path / "b", seed=1, clock=time.time() + second).save(400, 500, 600, 700)
    hosts("b", *command, "b")

    assert hosts("c", "resume", "c", "--name", "exp").path.name == "checkpoint-700"
    hosts("b", "run", "--direct", "b")
    assert ("timestamp_backwards", "checkpoint-400") in folder_archive.open_findings()
    assert folder_archive.names(attempt=1) == names(100, 200, 300, 400, 500, 600, 700)
    hosts("b", "prune", "b", "--keep-last", 3, "--apply", "--allow-same-disk")
    hosts("b", "expire", "exp", "--keep-last", 3, "--apply")
    assert {500, 600, 700} <= set(b.steps)
    assert folder_archive.stored_names() == names(100, 200, 300, 500, 600, 700)  # either order


@pytest.mark.parametrize("seen_first", [False, True])
@pytest.mark.parametrize("step", [200, 300])
@pytest.mark.parametrize("file", ["", "model.safetensors"])
@pytest.mark.quick_cases(3)
def test_one_mtime_a_year_ahead(folder_archive, trainer, seen_first, step, file):
    backdate(trainer.save(100, 200, 300).path(step, file), time.time() + YEAR)
    if seen_first:
        assert folder_archive.run(trainer.folder)["runs"][0]["latest"] == "checkpoint-300"
    folder_archive("archive", trainer.save(400).folder)

    assert ckptflow("latest", trainer.folder).path == trainer.path(400)
    assert folder_archive("resume", "new", "--name", "exp").path.name == "checkpoint-400"


def test_a_restart_from_a_lower_step_after_a_clock_that_was_ahead(folder_archive, trainer):
    trainer.clock = time.time() + DAY
    folder_archive("archive", trainer.save(400, 500).folder)
    trainer.clock = time.time() - HOUR
    folder_archive("archive", trainer.save(100).folder)

    result = folder_archive("resume", "new", "--name", "exp")

    assert result.path.name == "checkpoint-100"
    assert "checkpoint-500, which has a higher step" in result.err


@pytest.mark.parametrize("known", [False, True])
def test_an_old_save_that_is_copied_back_stays_old(folder_archive, trainer, tmp_path, known):
    trainer.save(100, 200, 300)
    if known:
        folder_archive("archive", trainer.folder)
    trainer.path(100).rename(tmp_path / "backup")
    folder_archive("archive", trainer.folder)
    copy = shutil.copy if known else shutil.copy2
    shutil.copytree(tmp_path / "backup", trainer.path(100), copy_function=copy)
    folder_archive("archive", trainer.folder)

    assert folder_archive("resume", "new", "--name", "exp").path.name == "checkpoint-300"
    assert folder_archive.names(attempt=1) == names(100, 200, 300)


def test_an_outvoted_save_is_kept_and_named(folder_archive, trainer):
    folder_archive("archive", trainer.save(300, 400, 500).folder)
    folder_archive("archive", trainer.save(100, after=-DAY).folder)

    folder_archive.prune(trainer.folder, "--keep-last", 1, "--min-keep", 1)

    assert trainer.steps == [100, 500]
    assert "checkpoint-100, which was seen later" in folder_archive("resume", trainer.folder).err


@pytest.mark.parametrize("files", [["model.safetensors"], ["model.safetensors", "optimizer.pt"]])
@pytest.mark.parametrize("steps", [(100, 200), (200,)])
def test_weights_saved_over_a_checkpoint_that_was_never_archived(
    folder_archive, trainer, files, steps
):
    trainer.save(*steps)
    for name in files:
        backdate(trainer.path(200, name), trainer.clock + 1800)
    trainer.path(200, "model.safetensors").write_bytes(safetensors(bytes(256)))
    backdate(trainer.path(200, "model.safetensors"), trainer.clock + 1800)

    result = folder_archive("resume", trainer.folder, status=0 if len(steps) > 1 else 3)

    assert result.out.strip() in ("", str(trainer.path(100)))
    assert "cut short" in result.err
    folder_archive.run(trainer.folder)
    assert folder_archive.names(status="broken") == names(200)
    [state] = trainer.folder.rglob("*checkpoint-200*/trainer_state.json")
    os.utime(state)  # as the message says, for a slow copy
    assert folder_archive("resume", trainer.folder).path == trainer.path(200)


def test_a_download_that_ends_with_the_weights_is_no_overwrite(trainer):
    for step in trainer.save(100, 200, 300).steps:
        backdate(trainer.path(step, "model.safetensors"), trainer.clock + step)

    assert ckptflow("latest", trainer.folder).path == trainer.path(300)


def test_old_weights_with_a_new_optimizer_are_not_archived(folder_archive, trainer):
    folder_archive("archive", trainer.save(100, 200).folder)
    trainer.path(200, "optimizer.pt").write_bytes(contents(trainer.path(200))["scheduler.pt"])
    os.utime(trainer.path(200, "trainer_state.json"))

    assert "of two saves" in folder_archive("archive", trainer.folder, status=3).err
    assert len(folder_archive.keys("/manifests/")) == 2


def test_a_half_written_file_from_a_clock_that_is_ahead(folder_archive, tmp_path):
    (tmp_path / "ckptflow.toml").write_text('patterns = ["snap_{step}.bin"]')
    (tmp_path / "exp").mkdir()
    (tmp_path / "exp/snap_1.bin").write_bytes(b"half of it")
    backdate(tmp_path / "exp/snap_1.bin", time.time() + 900)

    for settle, status in (("10m", "writing"), ("10m", "writing"), ("1ms", "complete")):
        [row] = folder_archive.run("exp", "--settle", settle)["checkpoints"]
        assert row["status"] == status


@pytest.mark.parametrize("original", ["on disk", "not archived", "only archived"])
def test_an_old_save_that_is_copied_under_another_name(folder_archive, trainer, original):
    trainer.save(*range(100, 1300, 100))
    if original != "not archived":
        folder_archive.run(trainer.folder)
    shutil.copytree(trainer.path(200), trainer.folder / "best", copy_function=shutil.copy)
    if original == "only archived":
        trainer.remove(200)

    assert folder_archive("latest", trainer.folder).path == trainer.path(1200)
    folder_archive.run(trainer.folder)
    assert folder_archive("resume", "new", "--name", "exp").path.name == "checkpoint-1200"


def test_resume_is_a_witness_though_nothing_was_archived(folder_archive, trainer):
    folder_archive("resume", trainer.save(100, 200, 300).folder)
    trainer.save(400, after=-3 * 3600).save(500)

    assert folder_archive("resume", trainer.folder).path == trainer.path(500)


@pytest.mark.parametrize("rest", ["untouched", "cut short"])
def test_parts_of_two_saves_of_one_step_are_not_mixed(folder_archive, tmp_path, rest):
    def save(part, step, at):
        path = tmp_path / f"exp/{part}_{step}.pt"
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(torch_file({"model": {part: at}, "optimizer": {"param_groups": []}}))
        backdate(path, LONG_AGO + at)

    for step in (100, 200):
        save("generator", step, step), save("discriminator", step, step)
    folder_archive.run("exp")
    whole = contents("exp")
    save("generator", 200, 900)
    if rest == "cut short":
        os.truncate("exp/discriminator_200.pt", 10)
        backdate(tmp_path / "exp/discriminator_200.pt", LONG_AGO + 900)

    assert folder_archive("latest", "exp").path.name.endswith("_100.pt")
    assert folder_archive("resume", "exp").path.name.endswith("_200.pt")
    assert whole.items() <= contents("exp").items()


def test_an_unarchived_save_that_is_written_again_after_a_restart(folder_archive, trainer):
    folder_archive("resume", trainer.save(100, 300).folder)

    trainer.save(200, 300)

    assert folder_archive("resume", trainer.folder).path == trainer.path(300)
