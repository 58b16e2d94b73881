"""A rollback is loud, and can be undone."""

import shlex
import shutil

import pytest

from tests.runs.test_many_folders import Saver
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


def undo_in(text):
    return shlex.split(text[text.index("ckptflow rollback") :].splitlines()[0])[1:]


def test_restore_step_says_so_everywhere_until_it_is_undone(folder_archive, trainer, tmp_path):
    folder_archive.run(trainer.save(10, 20, 30).folder)

    said = folder_archive("restore", "exp", "--to", trainer.folder, "--step", 10).err

    resumed = folder_archive("resume", trainer.folder)
    assert resumed.path == trainer.path(10)
    assert "Passing over checkpoint-30, which was given up by a rollback" in resumed.err
    assert undo_in(resumed.err) == undo_in(said)
    assert "rolled back" in folder_archive("status").out
    assert "rolled back to checkpoint-10" in folder_archive("status", "exp").out
    assert "rolled back to checkpoint-10" in folder_archive("report").path.read_text()

    ckptflow(*undo_in(said))

    for folder in (trainer.folder, tmp_path / "new"):
        assert folder_archive("resume", folder, "--name", "exp").path == folder / "checkpoint-30"
    assert folder_archive.open_findings() == []


def test_a_copy_changes_nothing_about_the_run(folder_archive, trainer):
    folder_archive.run(trainer.save(10, 20).folder)
    before = contents(folder_archive.location)

    result = folder_archive("restore", "exp", "--to", "look", "--step", 10, "--copy")

    assert contents("look") == contents(trainer.folder, "checkpoint-10")
    assert "rolled back" not in result.err
    assert contents(folder_archive.location) == before


@pytest.mark.parametrize("after", [600, -86400])
def test_rollback_holds_for_every_folder_until_the_run_saves_again(hosts, tmp_path, after):
    trainer = Trainer(tmp_path / "a").save(10, 20, 30)
    hosts("a", "archive", "a", "--name", "exp")
    trainer.save(40)  # the job was killed before its exit hook

    assert "--undo" in hosts("login", "rollback", "exp", "--step", 10).out
    hosts("login", "restore", "exp", "--to", "look", "--step", 20)
    hosts("a", "archive", "a")

    assert hosts("a", "latest", "a").path == hosts("a", "resume", "a").path == trainer.path(10)
    hosts("a", "archive", trainer.save(25, after=after).folder)
    for host in "ab":
        result = hosts(host, "resume", host, "--name", "exp")
        assert (result.path.name, "rolled" in result.err) == ("checkpoint-25", False)


def test_undoing_turns_a_pointer_file_forward_again(folder_archive, tmp_path):
    saver = Saver(tmp_path / "x", "pointer").save(100).save(200)
    folder_archive.run("x")
    folder_archive("rollback", "x", "--step", 100)
    folder_archive("resume", "x")
    assert (saver.folder / "latest").read_text() == "global_step100"
    folder_archive.run("x")

    assert folder_archive("rollback", "x", "--undo", "--json").json["latest"] == "global_step200"

    assert folder_archive("resume", "new", "--name", "x").path.name == "global_step200"
    folder_archive("resume", "x")
    assert (saver.folder / "latest").read_text() == "global_step200"


def test_the_save_of_a_rollback_is_not_deleted(folder_archive, trainer):
    folder_archive.run(trainer.save(10, 20, 30, 40).folder)
    folder_archive("rollback", "exp", "--step", 20)

    folder_archive.prune(trainer.folder, "--keep-last", 1, "--min-keep", 1)
    folder_archive("expire", "exp", "--keep-last", 1, "--min-keep", 1, "--apply")

    assert folder_archive.stored_names() == names(*trainer.steps) == names(20, 40)


@pytest.mark.parametrize("arguments", [(), ("--step", 10, "--undo"), ("--step", 20), ("--step", 7)])
def test_wrong_usage(folder_archive, trainer, arguments):
    folder_archive.run(trainer.save(10).save(20, resumable=False).folder)

    folder_archive("rollback", "exp", *arguments, status=2)


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("what", ["an export", "weights only", "one part"])
def test_only_a_whole_save_ends_a_rollback(folder_archive, tmp_path, what):
    def save(name, step, at):
        state = {"step": step, "model": {name: at}, "optimizer": {"param_groups": []}}
        (tmp_path / f"exp/{name}_{step}.pt").write_bytes(torch_file(state))
        backdate(tmp_path / f"exp/{name}_{step}.pt", LONG_AGO + at)

    trainer = Trainer(tmp_path / "exp")
    trainer.folder.mkdir()
    for step in (100, 200, 300):
        if what == "one part":
            save("generator", step, step), save("discriminator", step, step)
        else:
            trainer.save(step)
    folder_archive.run("exp")
    folder_archive("rollback", "exp", "--step", 100)
    if what == "one part":
        save("generator", 150, 9000)
    elif what == "weights only":
        trainer.save(150, resumable=False)
    else:
        (trainer.folder / "model.safetensors").write_bytes(safetensors(b"merged"))
        (trainer.folder / "config.json").write_text("{}")
    folder_archive.run("exp")

    assert "100" in folder_archive("resume", "exp").path.name


def test_a_rollback_to_an_earlier_job(folder_archive, trainer):
    old = contents(trainer.save(100, 200).path(200))
    folder_archive.run("exp")
    shutil.rmtree("exp")
    folder_archive.run(Trainer("exp", seed=1, clock=trainer.clock).save(10, 20).folder)

    folder_archive("rollback", "exp", "--step", 200)

    assert contents(folder_archive("resume", "exp").path) == old
    folder_archive.run(trainer.save(300, after=9000).folder)
    for folder in ("exp", "new"):
        assert folder_archive("resume", folder, "--name", "exp").path.name == "checkpoint-300"


def test_a_restore_elsewhere_does_not_silence_a_rollback(folder_archive, trainer):
    folder_archive.run(trainer.save(10, 20, 30).folder)
    folder_archive("rollback", "exp", "--step", 10)
    folder_archive("restore", "exp", "--step", 20, "--to", "look")

    assert "rolled back to checkpoint-10" in folder_archive("resume", "exp").err


def test_what_a_rollback_gave_up_does_not_use_up_the_rules(folder_archive, trainer):
    folder_archive.run(trainer.save(100, 200, 900, 1000, 1100).folder)
    folder_archive("rollback", "exp", "--step", 200)
    folder_archive.run(trainer.save(250).folder)
    folder_archive.prune("exp", "--keep-last", 2)
    assert trainer.steps == [200, 250]

    folder_archive.run(trainer.save(1050, 1150, 1250).folder)
    folder_archive.prune("exp", "--keep-every", 1000)
    assert trainer.steps == [1050, 1150, 1250]


def test_latest_offers_nothing_that_a_rollback_gave_up(folder_archive, trainer):
    folder_archive.run(trainer.save(10, 20, 30).folder)
    trainer.remove(10)
    folder_archive("rollback", "exp", "--step", 10)

    assert "To fetch checkpoint-10" in folder_archive("latest", trainer.folder, status=3).err
