"""Records that nothing needs go, and nothing else does."""

import itertools
import shutil
from collections import Counter
from pathlib import Path

import pytest

from ckptflow.archive import run_files, tidying
from ckptflow.stores.folder.store import FolderStore
from tests.pipeline.crashing import start, was_killed
from tests.support import Archive, Trainer, contents


@pytest.fixture(autouse=True)
def _small_limits(monkeypatch):
    for name, value in (("NEWEST_KEPT", 1), ("EVENTS_KEPT", 2), ("AT_ONCE", 1)):
        monkeypatch.setattr(tidying, name, value)


def save(trainer, step, config=None):
    trainer.save(step)
    (trainer.folder / "last_checkpoint").write_text(f"checkpoint-{step}")
    (trainer.folder / "config.yaml").write_text(config or f"step: {step}")
    if not (same := trainer.folder / "args.yaml").exists():
        same.write_text("lr: 1")


def census(archive):
    folders = (key.split("/")[2:4] for key in archive.keys("/"))
    return Counter(second if first == "_meta" else first for first, second in folders)


def assert_restores(archive, trainer, to):
    archive("verify")
    archive("restore", "exp", "--to", to)
    restored, original = contents(to), contents(trainer.folder)
    for name in ("last_checkpoint", "config.yaml", "args.yaml"):
        assert restored[name] == original[name]


@pytest.mark.slow
def test_only_the_expired_manifests_grow(folder_archive, trainer, tmp_path):
    policy = "{ keep_last = 1, min_keep = 1 }"
    config = f"allow_same_disk = true\nprune = {policy}\nexpire = {policy}"
    (tmp_path / "ckptflow.toml").write_text(config)
    counts = []
    for step in range(1, 8):
        save(trainer, step)
        folder_archive.run(trainer.folder)
        counts.append(census(folder_archive))

    assert counts[6] - counts[3] == {"expired": 3}
    assert len(folder_archive.table("events", action="pruned")) == 6
    folder_archive("rebuild")
    assert len(folder_archive.table("events", action="pruned")) == 6
    assert_restores(folder_archive, trainer, tmp_path / "new")


@pytest.mark.slow
def test_archive_alone_tidies_too_and_may_be_killed(trainer, tmp_path, monkeypatch, thorough):
    template = Archive(tmp_path / "template")
    with monkeypatch.context() as patch:
        patch.setattr(tidying, "AT_ONCE", 100)
        for step in (1, 2, 3):
            save(trainer, step)
            template("archive", trainer.folder)
    template.store.delete(template.keys("/uploaded/"))

    for point in itertools.count(0, 1 if thorough else 3):
        archive = Archive(shutil.copytree(template.location, tmp_path / f"archive-{point}"))
        killed = was_killed(start(lambda: archive("archive", trainer.folder), die_at=point))  # noqa: B023
        assert_restores(archive, trainer, tmp_path / f"new-{point}")
        archive("archive", trainer.folder)
        left = census(archive)
        assert [left[each] for each in ("state", "_state", "files", "_files")] == [1, 1, 1, 2]
        if not killed:
            break
    assert point > 5


def test_a_file_that_is_tidied_away_under_its_writer_is_sent_again(
    folder_archive, trainer, tmp_path, monkeypatch
):
    save(trainer, 1)
    folder_archive("archive", trainer.folder)
    store_files, calls = run_files._store_files, itertools.count()

    def then_tidied(*arguments):
        record = store_files(*arguments)
        if not next(calls):
            folder_archive.store.delete(folder_archive.keys("/_files/"))
        return record

    monkeypatch.setattr(run_files, "_store_files", then_tidied)
    save(trainer, 2)
    folder_archive("archive", trainer.folder)

    assert_restores(folder_archive, trainer, tmp_path / "new")


def test_a_deletion_that_lands_after_another_writer_is_noticed_and_mended(
    folder_archive, trainer, tmp_path, monkeypatch
):
    store, delete = folder_archive.store, FolderStore.delete
    save(trainer, 1, "as before")
    folder_archive("archive", trainer.folder)
    [key] = folder_archive.keys("_meta/files/")

    def late(self, keys):
        keys = list(keys)
        if any("/_files/" in each for each in keys):
            store.put(key.replace("00000001", "00000003"), store.get(key))
        delete(self, keys)

    save(trainer, 2)
    with monkeypatch.context() as patch:
        patch.setattr(FolderStore, "delete", late)
        folder_archive("archive", trainer.folder)

    assert folder_archive.keys("/damaged/")
    folder_archive("archive", trainer.folder)
    assert_restores(folder_archive, trainer, tmp_path / "new")


def config_of(archive, step):
    archive("restore", "exp", "--step", step, "--copy", "--to", f"copy-{step}")
    return Path(f"copy-{step}/config.yaml").read_text()


@pytest.mark.parametrize("then", ["made anew", "emptied", "another folder"])
def test_run_files_stay_as_long_as_a_save_of_their_attempt(folder_archive, trainer, then):
    for step in (40, 50):
        save(trainer, step)
        folder_archive("archive", trainer.folder)
    second = Trainer("other" if then == "another folder" else "exp", seed=1, clock=trainer.clock)
    if then == "made anew":
        shutil.rmtree(trainer.folder)
    elif then == "emptied":
        trainer.remove(40, 50)
    second.path(1).mkdir(parents=True)
    second.path(1, "model.safetensors").write_bytes(b"cut short")
    (second.folder / "config.yaml").write_text("before its first save")
    folder_archive("archive", second.folder, "--name", "exp", status=None)

    for step in (1, 2, 3):
        save(second, step)
        folder_archive("archive", second.folder, "--name", "exp")
    folder_archive("rebuild")

    assert [config_of(folder_archive, step) for step in (50, 3)] == ["step: 50", "step: 3"]
    assert census(folder_archive)["files"] == 2

    folder_archive("verify")


def test_a_folder_that_was_wiped_takes_no_run_files_from_its_saves(folder_archive, trainer):
    save(trainer, 1)
    folder_archive("archive", trainer.folder)
    trainer.remove(1)
    for name in ("config.yaml", "last_checkpoint"):
        (trainer.folder / name).unlink()
    folder_archive.run(trainer.folder, status=None)

    assert config_of(folder_archive, 1) == "step: 1"
