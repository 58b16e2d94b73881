"""A rollback is loud, and can be undone."""

import shlex

import pytest

from tests.runs.test_many_folders import Saver
from tests.support import Trainer, ckptflow, contents, names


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
