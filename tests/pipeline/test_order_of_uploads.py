"""Saves keep their order, whichever process stores them, and whenever."""

import os
from pathlib import Path

import pytest

from ckptflow.pipeline import archive as archiving
from ckptflow.pipeline import commit, uploads
from tests.pipeline.rivals import Rival, eventually, manifests, stopped_at
from tests.support import names

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


def lane_of(step):
    def prepare():
        backlog_of = uploads.backlog_of
        uploads.backlog_of = lambda state: [v for v in backlog_of(state) if v.step == step]

    return prepare


def send_only(archive, step, monkeypatch):
    """As a watcher's lane does, or an upload that is killed after that save."""
    backlog_of = uploads.backlog_of
    with monkeypatch.context() as patch:
        patch.setattr(uploads, "backlog_of", lambda s: [v for v in backlog_of(s) if v.step == step])
        archive("archive", "exp", status=None)


def taken_for_the_later(archive):
    """Of two saves that were first seen together, and so are tied."""
    refusal = archive("resume", "elsewhere", "--name", "exp", status=3).err
    return refusal.partition(" the later time")[0].split()[-1]


def resumed_elsewhere(archive):
    return archive("resume", "elsewhere", "--name", "exp").path.name


@pytest.mark.parametrize("stale_ends_first", [False, True])
@pytest.mark.slow
def test_a_scan_that_waited_for_the_store_reorders_nothing(proxy, s3, trainer, stale_ends_first):
    trainer.save(10)
    stale, scanned = stopped_at(proxy, s3, "GET", "ckptflow.json", "archive", "exp")
    trainer.save(20)
    fresh = stopped_at(
        proxy, s3, "PUT", "checkpoint-20/model", "archive", "exp", prepare=lane_of(20)
    )
    sending = proxy.hold(1, method="PUT", match="checkpoint-10/model")
    scanned.opened.set()
    assert sending.reached.wait(60)

    for rival, gate in [fresh, (stale, sending)][:: -1 if stale_ends_first else 1]:
        gate.opened.set()
        assert rival.result().status == 0

    assert manifests(s3) == names(10, 20)
    assert s3("resume", "elsewhere", "--name", "exp").path.name == "checkpoint-20"


def test_a_save_left_over_from_before_a_restart_stays_old(folder_archive, trainer, monkeypatch):
    trainer.save(50, 60, 20)
    for step in (None, 20):  # the second look counts them anew
        send_only(folder_archive, step, monkeypatch)
    folder_archive("archive", "exp")

    assert manifests(folder_archive) == names(20, 50, 60)
    assert taken_for_the_later(folder_archive) == "checkpoint-20"


def test_a_save_left_over_from_before_a_clock_went_back_stays_old(
    folder_archive, trainer, monkeypatch
):
    trainer.save(10, 20)
    send_only(folder_archive, 20, monkeypatch)
    trainer.save(30, after=-9000)
    send_only(folder_archive, 30, monkeypatch)
    folder_archive("archive", "exp")

    assert manifests(folder_archive) == names(10, 20, 30)
    assert resumed_elsewhere(folder_archive) == "checkpoint-30"


@pytest.mark.parametrize("is_rotated", [False, True])
@pytest.mark.parametrize("older_ends_first", [False, True])
@pytest.mark.slow
def test_a_clock_that_goes_back_during_an_upload_reorders_nothing(
    proxy, s3, trainer, is_rotated, older_ends_first
):
    def wait_before_the_manifest():
        add = commit.Committer.add

        def later(*arguments):
            Path("sent").touch()
            eventually(Path("go").exists)
            add(*arguments)

        commit.Committer.add = later

    trainer.save(10)
    older = Rival(s3, "archive", "exp", prepare=wait_before_the_manifest)
    eventually(Path("sent").exists)
    trainer.save(20, after=-9000)
    if is_rotated:
        trainer.remove(10)
    newer, gate = stopped_at(
        proxy, s3, "PUT", "checkpoint-20/model", "archive", "exp", prepare=lane_of(20)
    )

    ends = [(newer, gate.opened.set), (older, Path("go").touch)]
    for rival, let_go in ends[:: -1 if older_ends_first else 1]:
        let_go()
        rival.result()

    assert manifests(s3) == names(10, 20)
    assert resumed_elsewhere(s3) == "checkpoint-20"


@pytest.mark.slow
def test_a_save_that_is_counted_anew_during_its_upload_stays_the_newest(proxy, s3, trainer):
    s3("archive", trainer.save(1).folder)
    trainer.save(60)
    stale, scanned = stopped_at(
        proxy, s3, "GET", "ckptflow.json", "archive", "exp", prepare=lane_of(None)
    )
    trainer.save(20)
    fresh, sending = stopped_at(
        proxy, s3, "PUT", "checkpoint-20/model", "archive", "exp", prepare=lane_of(20)
    )
    for rival, gate in ((stale, scanned), (fresh, sending)):
        gate.opened.set()
        rival.result()
    s3("archive", "exp")

    assert manifests(s3) == names(1, 20, 60)
    assert taken_for_the_later(s3) == "checkpoint-20"
    s3("expire", "exp", "--keep-last", 1, "--apply")
    assert "checkpoint-20" in manifests(s3)


@pytest.mark.parametrize("then", [(20, -9000), (5, 600)])
def test_saves_keep_their_order_through_uploads_that_stored_nothing(
    folder_archive, trainer, monkeypatch, then
):
    trainer.save(10)
    send_only(folder_archive, None, monkeypatch)
    step, after = then
    trainer.save(step, after=after)
    for each in (None, step, 10):
        send_only(folder_archive, each, monkeypatch)

    assert resumed_elsewhere(folder_archive) == f"checkpoint-{step}"


def test_a_report_from_an_older_scan_makes_no_save_new(folder_archive, trainer, monkeypatch):
    def wait_before_the_report():
        report_folder = archiving.report_folder

        def later(state):
            Path("loaded").touch()
            eventually(Path("go").exists)
            report_folder(state)
            os._exit(0)

        archiving.report_folder = later

    trainer.save(50)
    stale = Rival(folder_archive, "archive", "exp", prepare=wait_before_the_report)
    eventually(Path("loaded").exists)
    trainer.save(60, 20)
    send_only(folder_archive, 20, monkeypatch)
    Path("go").touch()
    assert stale.result().status == 0
    folder_archive("archive", "exp")

    assert taken_for_the_later(folder_archive) == "checkpoint-20"
