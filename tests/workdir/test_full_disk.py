"""Pruning where no folder can be made."""

import errno
import itertools
import os
import shutil
from pathlib import Path

import pytest

from ckptflow.workdir import pruning
from tests.pipeline.crashing import start, was_killed
from tests.support import Archive, Trainer, contents

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


def fill_the_disk(monkeypatch, root, *, room=0):
    """`room` is the number of folders that still fit."""
    mkdir = os.mkdir

    def make(path, *arguments, **options):
        is_new = Path(path).parent.exists() and not os.path.lexists(path)
        made = len([*root.glob(".ckptflow-prun*"), *root.glob(".ckptflow-pruning/*")])
        if is_new and Path(path).is_relative_to(root) and made >= room:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(path))
        mkdir(path, *arguments, **options)

    monkeypatch.setattr(os, "mkdir", make)


@pytest.mark.parametrize("room", [0, 1, 2])
def test_prune_frees_a_full_disk(folder_archive, trainer, monkeypatch, room):
    folder_archive.run(trainer.save(10, 20, 30, 40).folder)
    fill_the_disk(monkeypatch, trainer.folder, room=room)
    folder_archive.prune(trainer.folder, "--keep-last", 1)
    assert sorted(os.listdir(trainer.folder)) == ["checkpoint-30", "checkpoint-40"]


@pytest.mark.parametrize("saved_again", [False, True])
def test_a_late_change_is_kept(folder_archive, trainer, monkeypatch, saved_again):
    folder_archive.run(trainer.save(10, 20, 30).folder)
    fill_the_disk(monkeypatch, trainer.folder, room=0)
    compare = pruning._require_archived

    def change_then_compare(present, *rest):
        assert trainer.steps == [20, 30]
        present["checkpoint-10/optimizer.pt"].write_text("late")
        if saved_again:
            shutil.copytree(Trainer("new").save(10).path(10), "moved")
            os.rename("moved", trainer.path(10))
        compare(present, *rest)

    monkeypatch.setattr(pruning, "_require_archived", change_then_compare)
    folder_archive.prune(trainer.folder, "--keep-last", 1, status=3)

    [kept] = trainer.folder.glob(".ckptflow-displaced-*" if saved_again else "checkpoint-10")
    assert (kept / "optimizer.pt").read_text() == "late"
    assert trainer.steps == [10, 20, 30]
    assert not pruning.has_leftovers(str(trainer.folder))


@pytest.mark.parametrize("kind", ["folders", "bundles"])
def test_a_crash_at_every_write(tmp_path, monkeypatch, request, kind, thorough):
    if kind == "folders":
        root, name, marker = Trainer(tmp_path / "exp").save(1, 2, 3).folder, "checkpoint-1", ""
    else:
        root = request.getfixturevalue("real_run")("tf1-saver")
        name, marker = "model.ckpt-150", ".index"
    archive = Archive(tmp_path / "archive")
    archive.run(root)
    before = contents(root)
    after = {path: data for path, data in before.items() if not path.startswith(name)}
    for folder in (root, tmp_path / "archive"):
        shutil.copytree(folder, f"{folder}.kept")

    def prune():
        fill_the_disk(monkeypatch, root)
        archive.prune(root, "--keep-last", 1)

    stride = 1 if thorough else 3
    for number in itertools.count(step=stride):
        for folder in (root, tmp_path / "archive"):
            shutil.rmtree(folder)
            shutil.copytree(f"{folder}.kept", folder)
        if not was_killed(start(prune, die_at=number)):
            break
        if (root / f"{name}{marker}").exists():
            assert before.items() <= contents(root).items()
        assert pruning.has_leftovers(str(root)) or contents(root) in (before, after)
        with monkeypatch.context() as patch:
            fill_the_disk(patch, root)
            pruning.put_back(root)
        assert contents(root) in (before, after)
    assert contents(root) == after
    assert number - stride >= 5  # the last write that it died at
