"""What follows from recording each start: branches, rollbacks that hold, and ties."""

import os
import re
import shlex
import shutil
import subprocess

import pytest

from tests.support import (
    LONG_AGO,
    PROGRAM,
    Trainer,
    backdate,
    ckptflow,
    contents,
    names,
    torch_file,
)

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


@pytest.mark.parametrize(
    ("target", "later", "chosen"), [(100, (600,), 100), (200, (300, 400), 400), (500, (300,), 500)]
)
def test_a_job_runs_on_after_a_rollback_in_a_tie(folder_archive, trainer, target, later, chosen):
    folder_archive("archive", trainer.save(100, 500).save(200).folder)
    folder_archive("rollback", "exp", "--step", target)

    for step in later:
        folder_archive("archive", trainer.save(step).folder)

    assert folder_archive("resume", "new", "--name", "exp").path.name == f"checkpoint-{chosen}"


def test_a_restart_is_no_copy_for_being_in_alphabetical_order(trainer):
    trainer.save(1000, 1500, 2000).save(500, after=3 * 3600)

    assert "checkpoint-500 the later time" in ckptflow("latest", trainer.folder, status=3).err


@pytest.mark.parametrize(("steps", "chosen"), [((200,), 100), ((200, 300, 400), 400)])
def test_a_pointer_counts_until_two_later_saves_have_left_it(trainer, steps, chosen):
    pointer = trainer.save(100).folder / "latest"
    pointer.write_text("checkpoint-100")
    os.utime(pointer, (trainer.clock + 1,) * 2)

    assert ckptflow("latest", trainer.save(*steps).folder).path == trainer.path(chosen)


def test_a_pointer_stays_behind_when_the_later_saves_are_pruned(folder_archive, trainer):
    pointer = trainer.save(100).folder / "latest"
    pointer.write_text("checkpoint-100")
    os.utime(pointer, (trainer.clock + 1,) * 2)
    folder_archive.run(trainer.save(200, 300).folder)

    folder_archive.prune("exp", "--keep-last", 1, "--min-keep", 1)
    folder_archive("expire", "exp", "--keep-last", 1, "--min-keep", 1, "--apply")

    assert folder_archive.stored_names() == names(100, 300)
    assert folder_archive("resume", "exp").path == trainer.path(300)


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


def test_a_folder_is_emptied_though_it_hides_saves_and_has_just_resumed(folder_archive, trainer):
    folder_archive.run(trainer.save(100, 200, 300).folder)
    folder_archive("reject", "exp", "--step", 300)
    folder_archive("resume", "exp")
    trainer.remove(100, 200)
    folder_archive.run(Trainer(trainer.folder, seed=1, size=4096, clock=LATER).save(600).folder)

    folder_archive("expire", "exp", "--keep-last", 1, "--min-keep", 1, "--apply")

    assert "checkpoint-200" in folder_archive.stored_names()


def test_ranks_that_resume_together_make_one_start(folder_archive, trainer):
    folder_archive("archive", trainer.save(100).folder)
    before = folder_archive.keys("/starts/")

    for _ in range(3):
        folder_archive("resume", "exp")

    assert len(folder_archive.keys("/starts/")) == len(before) + 1


class Script:
    """Writes torch files with an optimizer, a minute apart."""

    def __init__(self, folder):
        self.folder, self.clock = folder, LONG_AGO
        folder.mkdir()

    def save(self, *files, **inside):
        for name in files:
            self.clock += 60
            state = {"optimizer": {"state": {}, "param_groups": []}, "written": self.clock}
            (self.folder / name).write_bytes(torch_file(state | inside))
            backdate(self.folder / name, self.clock)
        return self.folder


@pytest.fixture
def script(tmp_path):
    return Script(tmp_path / "exp")


def test_parts_of_two_epochs_are_not_one_save(folder_archive, script):
    for epoch, step in ((1, 50), (1, 100), (2, 50)):
        script.save(*(f"{part}_epoch{epoch}_iter{step}.pt" for part in "GD"))
    folder_archive("archive", script.save("G_epoch2_iter100.pt"))

    folder_archive("resume", "new", "--name", "exp")

    assert sorted(contents("new")) == ["D_epoch2_iter50.pt", "G_epoch2_iter50.pt"]


@pytest.mark.parametrize(
    ("name", "inside"),
    [
        ("last.pt", {"epoch": 1, "step": 50}),
        ("stage2_step50.pt", {"step": 50}),
        ("final.pt", {"step": 50}),
    ],
)
@pytest.mark.quick_cases(1)
def test_a_lower_number_that_counts_something_else_ignores_nothing(
    folder_archive, script, name, inside
):
    folder_archive("resume", script.save("last.pt", epoch=0, step=150))

    folder_archive.run(script.save(name, **inside))

    assert "resume_ignored" not in dict(folder_archive.open_findings())
    assert folder_archive("resume", "exp").path.name == name
    assert not (script.folder / ".ckptflow-aside-0").exists()


@pytest.mark.slow
@pytest.mark.parametrize("files", [("last.pt",), ("ckpt_{}.pt", "latest.pt")])
def test_a_restart_from_nothing_shows_under_fixed_names_too(folder_archive, script, files):
    def train(*steps):
        for step in steps:
            inside = {"step": step} if len(files) == 1 else {}
            folder_archive.run(script.save(*(name.format(step) for name in files), **inside))

    train(100, 200)
    folder_archive("resume", "exp")
    train(300)
    before = (script.folder / files[-1]).read_bytes()
    train(100)

    assert "resume_ignored" in dict(folder_archive.open_findings())
    assert folder_archive("resume", "exp").path.read_bytes() == before


@pytest.mark.slow
@pytest.mark.parametrize("order", [("rollback", "--step", 100), ("reject", "--from-step", 200)])
def test_a_job_that_is_launched_by_hand_after_a_persons_word(folder_archive, trainer, order):
    folder_archive("resume", trainer.save(100, 200, 300).folder)
    folder_archive("archive", trainer.save(400).folder)
    folder_archive(order[0], "exp", *order[1:])

    folder_archive.run(trainer.save(200).folder)

    assert folder_archive.names(is_latest=True) == names(200)


@pytest.mark.slow
def test_steps_that_are_redone_to_the_bit_count_for_the_new_start(folder_archive, tmp_path):
    folder_archive("archive", Trainer(tmp_path / "exp").save(100, 200, 300).folder)
    folder_archive("rollback", "exp", "--step", 100)
    Trainer(tmp_path / "again").save(100, 200)
    redo = ["cp", "-r", "again/checkpoint-200", "exp"]

    subprocess.run(
        [*PROGRAM, "exec", "exp", "--archive", folder_archive.location, "--", *redo], check=True
    )

    assert folder_archive("resume", "new", "--name", "exp").path.name == "checkpoint-200"


@pytest.mark.slow
def test_the_target_of_a_rollback_keeps_the_save_before_it(folder_archive, trainer):
    folder_archive("archive", trainer.save(100, 200, 300, 400, 500, 600).folder)
    folder_archive("rollback", "exp", "--step", 300)

    folder_archive.prune("exp", "--keep-last", 2)

    assert trainer.steps == [200, 300, 500, 600]


@pytest.mark.slow
def test_a_start_that_saves_another_model_replaces_nothing(folder_archive, trainer):
    folder_archive("archive", trainer.save(100, 200, 300).folder)
    folder_archive("resume", "exp")
    other = Trainer(trainer.folder, seed=1, size=4096, clock=LATER).save(500, 600, 700)
    folder_archive("archive", other.folder)

    folder_archive.prune("exp", "--keep-last", 2)

    assert trainer.steps == [200, 300, 600, 700]
