"""With a grace, a version is marked first and goes only later."""

import json
import os
import time
from pathlib import Path

import pytest

from ckptflow.config.loading import load_settings
from ckptflow.runs.workspace import Workspace
from tests.pipeline.rivals import manifests
from tests.support import Archive, ckptflow, names

DAY = 86400
EXPIRE = ("expire", "exp", "--keep-last", 1, "--grace", "3d")


@pytest.fixture
def archive(folder_archive, trainer):
    folder_archive("archive", trainer.save(10, 20, 30, 40).folder)
    trainer.remove(10, 20)
    return folder_archive


@pytest.fixture
def later(monkeypatch):
    def go(days, *, host=True, store=True):
        if host:
            now = Workspace.now
            monkeypatch.setattr(Workspace, "now", lambda self: now(self) + days * DAY)
        for mark in Path("archive").rglob("marks/*") if store else ():
            os.utime(mark, (mark.stat().st_mtime - days * DAY,) * 2)

    return go


def test_a_version_is_marked_then_goes(archive, later):
    assert "to be marked" in archive(*EXPIRE).out
    assert archive.keys("/marks/") == []

    plan = archive(*EXPIRE, "--apply", "--json").json["plan"]
    assert [(row["action"], bool(row["goes_after"])) for row in plan] == [
        *[("keep", True)] * 2,
        *[("keep", False)] * 2,
    ]
    later(2)
    assert "; marked, goes after" in archive(*EXPIRE, "--apply").out
    assert manifests(archive) == names(10, 20, 30, 40)
    later(1.1)
    assert "Would delete 2" in archive(*EXPIRE).out
    archive(*EXPIRE, "--apply")

    assert manifests(archive) == names(30, 40)
    assert archive.keys("/marks/") == archive.keys("checkpoint-10") == []


@pytest.mark.parametrize("clock", ["host", "store"])
def test_one_clock_is_not_enough(archive, later, clock):
    archive(*EXPIRE, "--apply")
    later(365, host=clock == "host", store=clock == "store")

    archive(*EXPIRE, "--apply")

    assert manifests(archive) == names(10, 20, 30, 40)


def test_s3_tells_a_marks_age_itself(s3_location, trainer, later):
    archive = Archive(s3_location)
    archive("archive", trainer.save(10, 30, 40).folder)
    trainer.remove(10)
    archive(*EXPIRE, "--apply")
    later(365)

    archive(*EXPIRE, "--apply")
    assert manifests(archive) == names(10, 30, 40)
    while not archive.store.age(*archive.keys("/marks/")):
        time.sleep(0.1)
    archive(*EXPIRE[:-1], "1s", "--apply")
    assert manifests(archive) == names(30, 40)


@pytest.mark.parametrize("keeper", ["a rule", "a pin", "a restore"])
def test_the_grace_starts_anew_once_something_kept_it(archive, later, keeper):
    archive(*EXPIRE, "--apply")
    if keeper == "a rule":
        archive("expire", "exp", "--keep-last", 3, "--apply", "--grace", "3d")
        assert len(archive.keys("/marks/")) == 1
    elif keeper == "a pin":
        archive("pin", "exp", "--step", 20)
        assert len(archive.keys("/marks/")) == 1
        archive("unpin", "exp", "--step", 20)
    else:
        archive("restore", "exp", "--to", "out", "--checkpoint", "checkpoint-20", "--weights-only")
    later(4)

    archive(*EXPIRE, "--apply")

    assert manifests(archive) == names(20, 30, 40)


def test_an_idle_run_is_skipped_until_its_marks_fall_due(archive, later):
    Path("ckptflow.toml").write_text(
        'expire = { grace = "3d" }\n[sources.a]\npath = "exp"\nexpire = { keep_last = 1 }'
    )
    archive("finish", "exp")
    archive.run()

    def revision():
        [note] = Path("archive/catalog/_passes").iterdir()
        return json.loads(note.read_text())["revision"]

    before = revision()
    later(2)
    archive.run()
    assert revision() == before
    later(2)

    assert archive.run()["runs"][0]["expired"] == names(10, 20)


def test_the_starter_config_lends_its_grace_and_deletes_nothing(archive, later, monkeypatch):
    ckptflow("init", "--source", "exp")
    assert load_settings().expire.grace == 3 * DAY
    archive("expire", "exp", "--keep-last", 1, "--apply")
    later(4)

    with monkeypatch.context() as patch:
        patch.setattr("ckptflow.commands.run.retain_run", None)
        archive.run()

    assert manifests(archive) == names(10, 20, 30, 40)
    archive("expire", "exp", "--keep-last", 1, "--apply")
    assert manifests(archive) == names(30, 40)


def test_a_grace_of_zero_overrides_the_configs(archive):
    ckptflow("init")
    archive(*EXPIRE[:-1], "0", "--apply")
    assert manifests(archive) == names(30, 40)


@pytest.mark.parametrize("table", ["", '[sources.a]\npath = "exp"\n'])
def test_prune_takes_no_grace(table):
    Path("ckptflow.toml").write_text(table + 'prune = { keep_last = 1, grace = "1d" }')
    assert "grace belongs under expire" in ckptflow("status", status=2).err
