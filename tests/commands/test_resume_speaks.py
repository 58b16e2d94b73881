"""`resume` never starts from scratch or steps back without a word, and spares a live writer."""

import errno
import fcntl
import os
import threading

import pytest

from tests.pipeline.crashing import start, was_killed
from tests.support import Trainer, ckptflow, contents, safetensors


def test_it_says_what_it_chose_and_what_it_passed_over(folder_archive, trainer):
    folder_archive("archive", trainer.save(10, 20).folder)
    trainer.save(30, resumable=False).save(40).path(40, "trainer_state.json").unlink()

    assert "checkpoint-40, which is not whole (missing" in ckptflow("latest", trainer.folder).err
    said = folder_archive("resume", trainer.folder, "--settle", 0).err

    assert "Resuming exp from checkpoint-20 (step 20)" in said
    assert folder_archive.location in said
    assert "checkpoint-30, which holds weights only" in said
    assert "checkpoint-40, which is broken (missing trainer_state.json" in said
    assert "Set aside checkpoint-30, checkpoint-40" in said


def test_latest_names_a_newer_save_in_the_archive(folder_archive, trainer):
    folder_archive("archive", trainer.save(10, 20).folder)
    assert folder_archive("latest", trainer.folder).err == ""
    trainer.remove(20)

    assert "checkpoint-20, which is only in the archive" in folder_archive("latest", "exp").err


def test_a_newer_save_that_never_reached_the_archive_is_named(hosts, folder_archive, tmp_path):
    hosts("a", "run", "--direct", Trainer(tmp_path / "a").save(10, 20).folder, "--name", "exp")
    [row] = folder_archive.table("checkpoints", step=20)
    folder_archive.store.delete(folder_archive.keys(row["version"]))

    result = hosts("b", "resume", "b", "--name", "exp")

    assert result.path.name == "checkpoint-10"
    assert "checkpoint-20, which is not in the archive, and is only on a" in result.err


def test_a_first_start_warns_only_of_a_likely_typo(folder_archive, trainer):
    folder_archive("archive", trainer.save(10).folder, "--name", "exp1")
    plain = f"in {folder_archive.location}: starting from scratch."

    result = folder_archive("resume", "new", "--name", "exp2")
    slip = folder_archive("resume", "other", "--name", "epx1")

    assert (result.out, result.err) == ("", f"info: no saves of exp2 {plain}\n")
    assert slip.err == f"warning: no saves of epx1 {plain} Did you mean exp1?\n"


def test_a_torn_save_is_called_cut_short_once_resume_has_watched_it(folder_archive, trainer):
    folder_archive("archive", trainer.save(10).folder)
    trainer.save(20).path(20, "trainer_state.json").unlink()

    assert "s ago." in folder_archive("latest", trainer.folder).err
    for command in ("resume", "resume", "latest"):
        said = folder_archive(command, trainer.folder).err
        assert "checkpoint-20, which was cut short (missing trainer_state.json" in said


@pytest.mark.parametrize(
    ("name", "status"),
    [("state_0005000.pkl", 3), ("checkpoint-10/config.json", 3), ("train.log", 0), ("a.csv", 0)],
)
def test_what_may_be_a_save_needs_fresh(folder_archive, tmp_path, name, status):
    (path := tmp_path / "out" / name).parent.mkdir(parents=True)
    path.write_bytes(b"\x80\x04" + os.urandom(50_000) if name.endswith("pkl") else b"{}")

    assert ("--fresh" in folder_archive("resume", "out", status=status).err) == bool(status)
    assert "starting from scratch" in folder_archive("resume", "out", "--fresh").err


def test_fresh_gives_up_no_save_that_can_be_resumed(folder_archive, trainer):
    assert folder_archive("resume", trainer.save(10).folder, "--fresh").path == trainer.path(10)


def test_a_checkpoint_that_is_a_link_to_another_disk(folder_archive, trainer, tmp_path):
    other = Trainer(tmp_path / "other-disk").save(10, 20, 30)
    trainer.folder.mkdir()
    for step in other.steps:
        trainer.path(step).symlink_to(other.path(step))

    assert folder_archive("resume", trainer.folder).path == trainer.path(30)
    folder_archive.run(trainer.folder)
    folder_archive.prune(trainer.folder, "--keep-last", 1, "--min-keep", 1)

    assert other.steps == trainer.steps == [10, 20, 30]
    folder_archive("restore", "exp", "--to", "out", "--all")
    assert contents("out") == contents(other.folder)


def test_a_save_that_is_being_written_is_not_moved(folder_archive, trainer, monkeypatch):
    from ckptflow.pipeline import setting_aside

    folder_archive("archive", trainer.save(10, 20).folder)
    trainer.path(20, "model.safetensors").write_bytes(safetensors(bytes(256)))
    weights = trainer.path(20, "model.safetensors").open("r+b")
    await_quiet = setting_aside.await_quiet

    def finish_the_save():
        trainer.save(20)
        weights.close()

    def with_a_writer(*arguments):
        if not weights.closed:
            threading.Timer(0.2, finish_the_save).start()
        return await_quiet(*arguments)

    monkeypatch.setattr(setting_aside, "await_quiet", with_a_writer)
    result = folder_archive("resume", trainer.folder)

    assert (result.path, "Restored" in result.err) == (trainer.path(20), False)
    assert not (trainer.folder / ".ckptflow-displaced").exists()


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("can_lock", [True, False])
@pytest.mark.quick_cases(1)
def test_eight_ranks_at_once(archive, tmp_path, monkeypatch, can_lock):
    trainer = Trainer(tmp_path / "exp", size=1 << 20).save(10, 20)
    archive("archive", trainer.folder)
    flock = fcntl.flock

    def as_on_nfs(descriptor, operation):
        if os.path.isdir(f"/proc/self/fd/{descriptor}"):
            raise OSError(errno.ENOLCK, "No locks available")
        flock(descriptor, operation)

    def rank():
        assert archive("resume", "new", "--name", "exp").path.name == "checkpoint-20"
        assert contents("new", "checkpoint-20") == contents(trainer.folder, "checkpoint-20")

    monkeypatch.setattr(fcntl, "flock", flock if can_lock else as_on_nfs)
    children = [start(rank) for _ in range(8)]

    assert not any([was_killed(child) for child in children])  # noqa: C419 - wait for them all
    assert os.listdir("new") == ["checkpoint-20"]


@pytest.mark.parametrize("hidden_by", ["a dead link", "a garbled manifest", "a lost upload"])
def test_a_newer_save_whose_step_is_unknown_is_mentioned(folder_archive, trainer, hidden_by):
    folder_archive("archive", trainer.save(10).folder)
    older = folder_archive.keys("/manifests/")
    if hidden_by == "a dead link":
        trainer.path(20).symlink_to("/unmounted/checkpoint-20")
    else:
        folder_archive("archive", trainer.save(20).folder)
        [key] = set(folder_archive.keys("/manifests/")) - set(older)
        folder_archive.store.put(key, b"{")
        folder_archive.store.delete([key] if hidden_by == "a lost upload" else [])
        trainer.remove(20)

    result = folder_archive("resume", trainer.folder)

    assert (result.path, "A newer save may be hidden" in result.err) == (trainer.path(10), True)
