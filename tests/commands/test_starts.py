"""What follows from recording each start: branches, rollbacks that hold, and ties."""

import os
import re
import shlex
import shutil

import pytest

from tests.support import LONG_AGO, Trainer, backdate, ckptflow, names

LATER = LONG_AGO + 86_400


def test_the_branch_of_a_rollback_stays_and_what_it_gave_up_goes(folder_archive, trainer):
    folder_archive.run(trainer.save(100, 200, 300).folder)
    folder_archive("rollback", "exp", "--step", 100)
    folder_archive("resume", "exp")
    folder_archive.run(trainer.save(350).folder)

    folder_archive.prune("exp", "--keep-last", 2)
    folder_archive("expire", "exp", "--keep-last", 2, "--apply")

    assert folder_archive.stored_names() == names(100, 350)


def test_a_rollback_can_be_undone_after_an_expiry(folder_archive, trainer):
    folder_archive("archive", trainer.save(100, 200, 300).folder)
    folder_archive("rollback", "exp", "--step", 100)
    shutil.rmtree("exp")
    folder_archive("finish", "exp", "--gone")

    folder_archive("expire", "exp", "--keep-last", 1, "--min-keep", 1, "--apply")
    folder_archive("rollback", "exp", "--undo")

    assert folder_archive.stored_names() == names(100, 300)
    assert folder_archive("resume", "new", "--name", "exp").path.name == "checkpoint-300"


def test_a_restore_changes_no_other_folders_choice(hosts, trainer):
    hosts("a", "archive", trainer.save(100, 200, 300).folder)

    hosts("laptop", "restore", "exp", "--step", 100, "--to", "look")

    assert hosts("b", "resume", "next", "--name", "exp").path.name == "checkpoint-300"
    assert hosts("laptop", "resume", "look").path.name == "checkpoint-100"


@pytest.mark.parametrize("was_resumed", [True, False])
@pytest.mark.parametrize(
    "order", [("rollback", "exp", "--step", 100), ("reject", "exp", "--from-step", 200)]
)
@pytest.mark.quick_cases(2)
def test_a_persons_word_holds_while_the_job_runs(hosts, trainer, order, was_resumed):
    if was_resumed:
        hosts("a", "resume", "exp", "--name", "exp")
    hosts("a", "archive", trainer.save(100, 200, 300).folder)

    hosts("laptop", *order)
    hosts("a", "archive", trainer.save(400, 500).folder)

    assert hosts("a", "resume", "exp").path == trainer.path(100)
    hosts("a", "archive", trainer.save(200).folder)
    assert hosts("b", "resume", "next", "--name", "exp").path.name == "checkpoint-200"


@pytest.mark.parametrize("own_saves", [(), (500,)])
def test_a_job_that_ignores_its_save_does_not_become_the_latest(folder_archive, trainer, own_saves):
    folder_archive("archive", trainer.save(100, 200, 300, 400).folder)
    folder_archive("resume", "exp")

    folder_archive.run(trainer.save(*own_saves, 100).folder)

    assert folder_archive.names(is_latest=True) == names(*own_saves or [400])
    assert ("resume_ignored", "checkpoint-100") in folder_archive.open_findings()
    folder_archive("accept", "exp", "--step", 100)
    assert folder_archive("resume", "exp").path == trainer.path(100)
    folder_archive.run(trainer.save(50).folder)  # it counts anew at each start
    assert folder_archive.names(is_latest=True) == names(50)
    assert "resume_ignored" not in dict(folder_archive.open_findings())


def test_starts_are_ordered_by_the_archive_and_not_by_clocks(hosts, tmp_path):
    a, b = Trainer(tmp_path / "a", clock=LATER), Trainer(tmp_path / "b", seed=1)
    hosts("a", "archive", a.save(100).folder, "--name", "exp")
    a.save(200, 300)  # its host dies before they are sent
    hosts("b", "resume", "b", "--name", "exp")
    hosts("b", "archive", b.save(200).folder)

    hosts("a", "archive", "a")

    chosen = hosts("c", "resume", "c", "--name", "exp").path
    assert (chosen / "model.safetensors").read_bytes() == b.path(
        200, "model.safetensors"
    ).read_bytes()


@pytest.mark.parametrize("command", ["latest", "resume"])
@pytest.mark.parametrize("answer", [200, 300])
@pytest.mark.quick_cases(2)
def test_a_tie_is_refused_with_a_command_for_each_answer(folder_archive, trainer, command, answer):
    backdate(trainer.save(100, 200, 300).path(300), LONG_AGO - 86_400)

    refusal = folder_archive(command, "exp", status=3).err

    lines = dict(re.findall(r"from checkpoint-(\d+): ckptflow (.*)", refusal))
    assert lines.keys() == {"200", "300"}
    ckptflow(*shlex.split(lines[str(answer)]))
    assert folder_archive(command, "exp").path == trainer.path(answer)


@pytest.mark.parametrize(("steps", "chosen"), [((200,), 100), ((200, 300, 400), 400)])
def test_a_pointer_counts_until_two_later_saves_have_left_it(trainer, steps, chosen):
    pointer = trainer.save(100).folder / "latest"
    pointer.write_text("checkpoint-100")
    os.utime(pointer, (trainer.clock + 1,) * 2)

    assert ckptflow("latest", trainer.save(*steps).folder).path == trainer.path(chosen)


@pytest.mark.parametrize("steps", [(100, 200), (250, 900), (600, 700)])
@pytest.mark.quick_cases(1)
def test_an_emptied_folder_keeps_the_old_experiments_last_and_best(folder_archive, trainer, steps):
    folder_archive.run(trainer.save(100).save(200, loss=0.5).save(300, 400).folder)
    trainer.remove(100, 200, 300, 400)
    other = Trainer(trainer.folder, seed=1, size=4096, clock=LATER).save(*steps, loss=0.1)
    folder_archive.run(other.folder)

    rules = "--keep-last", 1, "--min-keep", 1, "--keep-best", 1, "--metric", "eval_loss"
    folder_archive("expire", "exp", *rules, "--apply")

    assert folder_archive.stored_names() == names(200, 400, *steps)
    assert folder_archive("resume", "exp").path == other.path(steps[-1])


def test_ranks_that_resume_together_make_one_start(folder_archive, trainer):
    folder_archive("archive", trainer.save(100).folder)
    before = folder_archive.keys("/starts/")

    for _ in range(3):
        folder_archive("resume", "exp")

    assert len(folder_archive.keys("/starts/")) == len(before) + 1
