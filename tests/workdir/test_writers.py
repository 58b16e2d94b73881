"""A save that is being written is waited for, and never moved."""

import os
import time

import pytest

from ckptflow.errors import CkptflowError
from ckptflow.workdir import restoring, writers
from ckptflow.workdir.writers import await_quiet
from tests.support import contents

NAME = "checkpoint-10"
WATCH = 0.3


def between_looks(monkeypatch, *actions):
    pending, look = [lambda: None, *actions], writers.stamps_of

    def act_and_look(*arguments):
        if pending:
            pending.pop(0)()
        return look(*arguments)

    monkeypatch.setattr(writers, "stamps_of", act_and_look)


def test_what_is_old_or_absent_is_not_watched(trainer, monkeypatch):
    trainer.save(10)
    monkeypatch.setattr(writers, "_LATELY_SECONDS", -1)
    monkeypatch.setattr(time, "sleep", pytest.fail)
    assert not await_quiet(trainer.folder, [NAME, "absent"], WATCH)


def test_readers_and_logs_are_no_writers(trainer):
    trainer.save(10)
    with open(trainer.path(10, "optimizer.pt"), "rb"), open(trainer.path(10, "job.log"), "w"):
        assert not await_quiet(trainer.folder, [NAME], WATCH)


@pytest.mark.parametrize("name", ["optimizer.pt", "new.pt"])
def test_a_writer_that_finishes_is_reported(trainer, monkeypatch, name):
    trainer.save(10)
    between_looks(monkeypatch, lambda: trainer.path(10, name).write_text("new"))
    assert await_quiet(trainer.folder, [NAME], WATCH)


def test_a_writer_that_keeps_a_file_open_outlasts_the_limit(trainer, monkeypatch):
    monkeypatch.setattr(writers, "_LATELY_SECONDS", -1)
    with (
        open(trainer.save(10).path(10, "optimizer.pt"), "ab"),
        pytest.raises(CkptflowError, match=f"process {os.getpid()} has .* Stop the job"),
    ):
        await_quiet(trainer.folder, [NAME], WATCH, limit=0.1)


@pytest.mark.parametrize("was", ["absent", "partial", "different"])
def test_a_save_made_during_the_download_stays(folder_archive, trainer, monkeypatch, was):
    folder_archive.run(trainer.save(10).folder)
    if was == "absent":
        trainer.remove(10)
    elif was == "partial":
        trainer.path(10, "optimizer.pt").unlink()
    else:
        trainer.save(10)
    check, saved = restoring.require_untouched, {}

    def save_then_check(*arguments):
        saved.update(contents(trainer.save(10).folder, NAME))
        check(*arguments)

    monkeypatch.setattr(restoring, "require_untouched", save_then_check)
    result = folder_archive("restore", "exp", "--to", "exp", "--force", status=3)

    assert "has changed" in result.err
    assert contents(trainer.folder, NAME) == saved


def test_moving_one_hard_link_is_no_write_to_the_other(tmp_path):
    (tmp_path / "last.pt").write_text("x")
    os.link("last.pt", "best.pt")
    before = writers.stamps_of(tmp_path, ["last.pt"])
    os.unlink("best.pt")
    writers.require_untouched(tmp_path, ["last.pt"], before)
