"""Everyday mishaps after which the wrong save could be deleted."""

import json
import shutil

import pytest

from tests.support import LONG_AGO, Trainer, backdate, contents, names, safetensors, torch_file


def gone(archive, trainer, run="exp"):
    shutil.rmtree(trainer.folder)
    archive("finish", run, "--gone")


def expire(archive, *rules, run="exp"):
    archive("expire", run, *rules, "--min-keep", 1, "--apply")
    return archive.stored_names()


@pytest.mark.parametrize("copied", [False, True])
def test_a_file_added_to_the_best_does_not_cost_the_second_best(folder_archive, trainer, copied):
    for step, loss in ((100, 0.5), (200, 0.1), (300, 0.2), (400, 0.6), (500, 0.7)):
        trainer.save(step, loss=loss)
    folder_archive.run(trainer.folder)
    trainer.path(200, "eval_results.json").write_text("{}")
    if copied:
        backdate(trainer.path(200), trainer.clock + 600)
    folder_archive("archive", trainer.folder)
    gone(folder_archive, trainer)

    assert expire(folder_archive, "--keep-best", 2, "--metric", "eval_loss") == names(200, 300, 500)
    folder_archive("restore", "exp", "--to", "out", "--best", "eval_loss")
    assert "checkpoint-200/eval_results.json" in contents("out")
    assert folder_archive.open_findings() == []


def test_the_fullest_version_of_a_save_stays(folder_archive, trainer):
    folder_archive.run(trainer.save(100, 200, 300, 400, 500, 600).folder)
    whole = contents(trainer.folder, "checkpoint-300")
    for step in (200, 300, 400):
        trainer.path(step, "optimizer.pt").unlink()
    trainer.path(400, "notes.txt").write_text("good")
    folder_archive.run(trainer.folder)
    gone(folder_archive, trainer)

    assert expire(folder_archive, "--keep-last", 5) == names(200, 300, 400, 400, 500, 600)
    folder_archive("restore", "exp", "--to", "out", "--checkpoint", "checkpoint-300")
    assert contents("out") == whole


def test_resume_completes_a_save_that_lost_its_optimizer(folder_archive, trainer):
    folder_archive("archive", trainer.save(100, 200).folder)
    whole = contents(trainer.folder)
    trainer.path(200, "optimizer.pt").unlink()
    folder_archive("archive", trainer.folder)

    assert folder_archive("resume", trainer.folder).path == trainer.path(200)
    assert contents(trainer.folder) == whole


def save_gan(folder, step, loss=1.0, parts=("generator", "discriminator")):
    folder.mkdir(exist_ok=True)
    for part in parts:
        state = {"model": {}, "optimizer": {"param_groups": [part, step]}}
        state |= {"val_loss": loss} if part == "generator" else {}
        (path := folder / f"{part}_{step}.pt").write_bytes(torch_file(state))
        backdate(path, LONG_AGO + 10 * step)


def test_a_save_in_parts_stays_whole(folder_archive, tmp_path):
    for step, loss in ((100, 0.1), (200, 0.5), (300, 0.6), (400, 0.7)):
        save_gan(tmp_path / "exp", step, loss)
    save_gan(tmp_path / "exp", 500, parts=["generator"])
    folder_archive.run("exp")
    rules = ("--keep-best", 1, "--metric", "val_loss")

    folder_archive.prune("exp", *rules, "--min-keep", 1)

    kept = [f"{part}_{step}.pt" for part in ("discriminator", "generator") for step in (100, 400)]
    assert sorted(contents("exp")) == sorted(expire(folder_archive, *rules))
    assert sorted(contents("exp")) == [*kept, "generator_500.pt"]
    resumed = folder_archive("resume", "new", "--name", "exp")
    assert sorted(contents("new")) == ["discriminator_400.pt", "generator_400.pt"]
    assert "generator_500.pt" in resumed.err


def test_an_archived_part_is_not_paired_with_one_of_a_later_try(folder_archive, tmp_path):
    save_gan(tmp_path / "exp", 100)
    save_gan(tmp_path / "exp", 200, parts=["discriminator"])
    folder_archive("archive", "exp", status=None)
    save_gan(tmp_path / "exp", 200, 0.3, parts=["generator"])
    (tmp_path / "exp/discriminator_200.pt").write_bytes(b"PK\x03\x04 cut short")
    backdate(tmp_path / "exp/discriminator_200.pt", LONG_AGO + 2100)

    assert folder_archive("resume", "exp").path.stem.endswith("_100")


def cut_short_gan(folder, step):
    save_gan(folder, step, 0.3, parts=["generator"])
    (folder / f"discriminator_{step}.pt").write_bytes(b"PK\x03\x04 cut short")
    for path in folder.glob(f"*_{step}.pt"):
        backdate(path, LONG_AGO + 5000 + step)


def test_two_tries_that_were_cut_short_mix_no_parts(folder_archive, tmp_path):
    for step in (100, 200):
        save_gan(tmp_path / "exp", step)
    folder_archive("archive", "exp")
    original = (tmp_path / "exp/generator_200.pt").read_bytes()
    for step in (100, 200):
        cut_short_gan(tmp_path / "exp", step)

    assert folder_archive("resume", "exp").path.stem.endswith("_200")
    assert (tmp_path / "exp/generator_200.pt").read_bytes() == original


def test_dying_twice_between_two_parts_makes_no_save(folder_archive, tmp_path):
    for step in (100, 200):
        save_gan(tmp_path / "exp", step)
    for loss in (0.5, 0.4):
        folder_archive("resume", "exp")
        save_gan(tmp_path / "exp", 300, loss, parts=["generator"])
        folder_archive("archive", "exp")

    assert "lacks discriminator" in folder_archive("rollback", "exp", "--step", 300, status=2).err
    assert "cannot resume" in folder_archive("restore", "exp", "--step", 300, "--to", "look").err
    assert folder_archive("resume", "exp").path.stem.endswith("_200")
    assert folder_archive("resume", "new", "--name", "exp").path.stem.endswith("_200")


def test_a_first_save_with_a_part_cut_short_is_not_resumed_from(folder_archive, tmp_path):
    cut_short_gan(tmp_path / "exp", 100)

    assert "discriminator_100.pt" in folder_archive("resume", "exp", status=3).err


@pytest.mark.parametrize("command", [["archive"], ["run", "--direct"]])
def test_nor_is_the_rest_of_it_on_another_machine(folder_archive, tmp_path, command):
    cut_short_gan(tmp_path / "exp", 100)
    folder_archive(*command, "exp", status=None)
    assert folder_archive.keys("generator_100.pt")
    shutil.rmtree(tmp_path / "exp")

    assert "no save can be resumed" in folder_archive("resume", "exp", status=3).err
    by_name = ["--checkpoint", "generator_100.pt", "--copy", "--to", "look"]
    assert folder_archive("restore", "exp", *by_name).path.exists()


def test_keep_every_leaves_one_in_every_stride(folder_archive, trainer):
    steps = [*range(1000, 10_001, 500), *range(10_700, 15_000, 500)]
    folder_archive("archive", trainer.save(*steps).folder)
    gone(folder_archive, trainer)

    assert expire(folder_archive, "--keep-every", 1000) == names(
        *range(1000, 10_001, 1000), *range(11_200, 15_000, 1000), 14_700
    )


@pytest.mark.parametrize("resumed", [False, True])
def test_two_hosts_with_one_policy_settle(hosts, folder_archive, tmp_path, resumed):
    (tmp_path / "ckptflow.toml").write_text("expire = { keep_last = 1, min_keep = 1 }")
    a = Trainer(tmp_path / "a").save(10, 20, 30, 40)
    b = Trainer(tmp_path / "b", seed=1, clock=a.clock)
    hosts("a", "run", "--direct", a.folder, "--name", "exp")
    if resumed:
        hosts("b", "resume", b.folder, "--name", "exp")
        b.remove(40)
    b.save(50, 60)

    def changes():
        passes = [hosts(h, "run", "--direct", h, "--name", "exp", "--json") for h in "ba"]
        return [each.json["runs"][0][key] for each in passes for key in ("uploaded", "expired")]

    assert any(changes()[1:]) == resumed  # a job that moved on is not expected back
    assert changes() == changes() == [[]] * 4
    assert folder_archive.stored_names() == names(10, 20, 30, 40, 50, 60)
    assert folder_archive.names(on_disk=True) == names(10, 20, 30, 40, 50, 60)


def test_the_saves_of_a_vanished_host_expire_once_the_job_has_moved_on(hosts, tmp_path):
    trainer = Trainer(tmp_path / "a").save(10, 20)
    hosts("a", "archive", "a", "--name", "exp")
    hosts("b", "resume", "b", "--name", "exp")
    Trainer(tmp_path / "b", clock=trainer.clock).save(30).remove(20)
    hosts("b", "archive", "b")

    plan = hosts("login", "expire", "exp", "--keep-last", 1, "--min-keep", 1, "--json").json["plan"]

    assert [row["name"] for row in plan if row["action"] == "delete"] == names(10, 20)


def test_the_exit_hook_records_what_is_on_its_disk(hosts, folder_archive, tmp_path):
    trainer = Trainer(tmp_path / "a")
    for step in range(10, 70, 10):
        trainer.save(step).remove(*trainer.steps[:-3])
        hosts("a", "archive", "a", "--name", "exp")
    trainer.remove(40)
    hosts("a", "archive", "a")

    hosts("login", "expire", "exp", "--keep-last", 1, "--min-keep", 1, "--apply")

    assert folder_archive.stored_names() == names(50, 60)


def test_a_folder_that_is_the_checkpoint_follows_the_rules(folder_archive, trainer, tmp_path):
    for step in (10, 20, 30, 40):
        shutil.copytree(trainer.save(step).path(step), tmp_path / "out", dirs_exist_ok=True)
        folder_archive.run("out")

    expire(folder_archive, "--keep-last", 2, run="out")

    assert [row["step"] for row in folder_archive.table("checkpoints") if row["archive_uri"]] == [
        30,
        40,
    ]


def test_an_export_in_an_old_checkpoint_does_not_move_the_latest(hosts, folder_archive, tmp_path):
    trainer = Trainer(tmp_path / "a").save(100, 200, 300)
    hosts("a", "archive", "a", "--name", "exp")
    trainer.save(400, 500)
    for step in (100, 400):  # the second before it is first seen
        trainer.path(step, "merged").mkdir()
        trainer.path(step, "merged/model.safetensors").write_bytes(safetensors(b"merged"))

    hosts("a", "archive", "a")

    assert hosts("a", "latest", "a").path == trainer.path(500)
    assert hosts("b", "resume", "b", "--name", "exp").path.name == "checkpoint-500"
    assert json.loads(contents("b")["checkpoint-500/trainer_state.json"])["global_step"] == 500
    assert folder_archive.stored_names() == names(100, 100, 200, 300, 400, 500)
