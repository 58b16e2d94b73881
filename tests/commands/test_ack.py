"""`ack` closes findings, and changes no rule."""

import math
import shlex
import shutil

from tests.commands.test_health import Floats, kinds
from tests.support import Trainer, ckptflow


def lost_hours(archive):
    return archive("status", "exp", "--json").json["run"]["lost_hours"]


def test_it_outlasts_passes_and_the_catalog_but_not_a_new_pause(folder_archive, trainer):
    archive = folder_archive
    archive.run(trainer.save(*range(10, 70, 10)).save(70, after=36000).save(80, 90).folder)
    lost = lost_hours(archive)

    assert "closed 1 finding (1 timestamp_gap)" in archive("ack", "exp").out
    assert archive.run(trainer.save(100).folder, "--fail-on", "warning")["findings"] == []
    shutil.rmtree(archive.store.uri("catalog"))
    archive("rebuild")

    assert archive.open_findings() == []
    assert lost_hours(archive) == lost > 9
    archive.run(trainer.save(110, after=36000).save(120).folder)
    assert archive.open_findings() == [("timestamp_gap", "checkpoint-110")]
    assert "Did you mean timestamp_gap" in archive("ack", "exp", "--kind", "gap", status=2).err


def test_a_cause_that_ends_and_returns_is_open_again(folder_archive, trainer):
    pointer = trainer.save(10).folder / "latest"
    pointer.write_text("global_step99")
    folder_archive.run("exp")
    folder_archive("ack", "exp", "--kind", "dangling_pointer")
    assert kinds(folder_archive) == []

    pointer.unlink()
    folder_archive.run("exp")
    pointer.write_text("global_step99")
    folder_archive.run("exp")

    assert kinds(folder_archive) == ["dangling_pointer"]


def test_bad_saves_stay_bad_and_one_more_is_reported(folder_archive, tmp_path):
    trainer = Floats(tmp_path / "exp").save(10, 20).save(30, scale=math.nan)
    folder_archive.run("exp")

    assert "stay bad" in folder_archive("ack", "exp").out
    assert kinds(folder_archive) == []
    assert folder_archive("resume", "exp").path.name == "checkpoint-20"
    folder_archive.run(trainer.save(40, scale=math.nan).folder)
    assert kinds(folder_archive) == ["bad_values"]


def test_what_is_in_force_or_was_never_shown_stays_open(folder_archive, trainer):
    folder_archive.run(trainer.save(10, 20).folder)
    folder_archive("rollback", "exp", "--step", 10)
    (trainer.folder / "latest").write_text("global_step99")

    left = folder_archive("ack", "exp", "--json").json["left_open"]

    assert kinds(folder_archive) == ["dangling_pointer", "rolled_back"]
    for finding in left:
        ckptflow(*shlex.split(finding["reason"].partition(": ckptflow ")[2]))
    assert kinds(folder_archive) == []


def test_two_writers_go_on_holding_back_expiry(folder_archive, tmp_path):
    jobs = [Trainer(tmp_path / name, seed=name) for name in "ab"]
    for step in (10, 20, 30):
        for job in jobs:
            folder_archive("archive", job.save(step).folder, "--name", "exp")
    jobs[0].remove(10)
    folder_archive.run("a")

    assert "two_writers stays open" in folder_archive("ack", "exp").out
    assert "two_writers" in kinds(folder_archive)
    assert "Nothing to delete" in folder_archive("expire", "exp", "--keep-last", 1).out


def test_a_spike_is_told_again_only_when_it_has_grown(folder_archive, tmp_path):
    archive, trainer = folder_archive, Floats(tmp_path / "exp").save(10, 20, 30).save(40, loss=50)
    archive.run("exp")
    assert "loss_spike" in archive("verify", "--deep").err
    archive("ack", "exp")

    assert "loss_spike" not in archive("verify", "--deep").err + archive("archive", "exp").err
    archive("status", "--fail-on", "warning")

    archive("archive", trainer.save(50, loss=50).folder)
    assert (
        "and so is 1 later save" in archive("status", "exp", "--fail-on", "warning", status=1).out
    )
    archive.run("exp")
    assert kinds(archive) == ["loss_spike"]

    archive("ack", "exp")
    archive("archive", trainer.save(60).folder)
    archive("status", "--fail-on", "warning")
