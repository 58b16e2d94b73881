"""Processes that are paused past their lease, killed, or in each other's way."""

import errno
import json
import os
import shutil
import socket
import time
from contextlib import contextmanager

import pytest

from ckptflow.archive import claims
from ckptflow.archive.layout import run_token
from ckptflow.archive.ledger import Ledger
from ckptflow.model.versions import Place
from ckptflow.pipeline import batches, commit, expire, prune
from ckptflow.stores import disk
from ckptflow.stores.buckets import lease
from ckptflow.stores.folder.writer import FolderWriter
from ckptflow.workdir import pruning
from ckptflow.workdir.locking import folder_lock
from tests.pipeline.rivals import Rival, end_leases, eventually, manifests, stopped_at
from tests.support import Trainer, contents, names

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")

EXPIRE = ("expire", "exp", "--keep-last", 1, "--apply")
PRUNE = ("prune", "exp", "--keep-last", 1, "--apply", "--allow-same-disk")
RUN_LOCK = run_token("exp")


def with_one_to_expire(archive, trainer):
    archive("archive", trainer.save(10, 20, 30).folder)
    original = contents(trainer.folder, "checkpoint-10")
    trainer.remove(10)
    return original


def restored(archive, name):
    archive("restore", "exp", "--to", "out", "--checkpoint", name)
    return contents("out", name)


def another_hosts_hook(archive, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("CKPTFLOW_HOST", "other")
        archive("archive", Trainer("other", seed=1).save(5).folder, "--name", "exp")


@pytest.mark.slow
def test_a_manifest_that_lands_after_the_lease_finds_its_data(proxy, s3, trainer, monkeypatch):
    def with_a_short_lease():
        lease.LEASE_SECONDS = 2.0
        lease.Lease._keep_renewing = lambda self: None

    original = contents(trainer.save(10).folder)
    hook, gate = stopped_at(
        proxy, s3, "PUT", "/manifests/", "archive", "exp", host="a", prepare=with_a_short_lease
    )

    another_hosts_hook(s3, monkeypatch)
    gate.opened.set()

    assert hook.result().status == 0
    assert restored(s3, "checkpoint-10") == original
    assert s3.keys("/claims/") == []


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("is_still_on_disk", [True, False])
@pytest.mark.parametrize("moment", ["before the lock", "at the manifest"])
def test_data_that_an_older_release_swept_gets_no_manifest(
    proxy, s3, trainer, moment, is_still_on_disk
):
    original = contents(trainer.save(10).folder)
    request = ("PUT", "/manifests/") if moment == "at the manifest" else ("GET", f"{RUN_LOCK}$")
    hook, gate = stopped_at(proxy, s3, *request, "archive", "exp")

    end_leases(s3)
    s3.store.delete(s3.keys("/_data/"))
    if not is_still_on_disk:
        trainer.remove(10)
    gate.opened.set()

    if is_still_on_disk:
        assert hook.result().status == 0
        assert restored(s3, "checkpoint-10") == original
    else:
        assert hook.result().status == 3
        assert manifests(s3) == []


def test_data_stays_while_its_manifest_may_yet_land(proxy, s3, trainer, monkeypatch):
    proxy.inject("503", None, method="PUT", match="/manifests/")
    with monkeypatch.context() as patch:
        patch.setenv("CKPTFLOW_S3__TIMEOUT", "1")
        s3("archive", trainer.save(10).folder, status=3)
    proxy.heal()

    another_hosts_hook(s3, monkeypatch)

    assert len(s3.keys("checkpoint-10")) == 4


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("fate", ["wakes", "is killed"])
@pytest.mark.parametrize(
    "request_", [("PUT", "/claims/"), ("PUT", "/expired/"), ("DELETE", "/manifests/")], ids="-".join
)
def test_a_pin_beats_an_expiry_that_lost_its_lease(proxy, s3, trainer, request_, fate):
    original = with_one_to_expire(s3, trainer)
    sweeper, gate = stopped_at(proxy, s3, *request_, *EXPIRE, host="a")

    end_leases(s3)
    s3("pin", "exp", "--step", 10)
    if fate == "wakes":
        gate.opened.set()
        assert "was lost" in sweeper.result().err
    else:
        sweeper.kill()
        gate.opened.set()
        if request_[0] == "DELETE":
            eventually(lambda: len(s3.keys("/manifests/")) == 2)
        s3(*EXPIRE)

    assert restored(s3, "checkpoint-10") == original


@pytest.mark.slow
def test_a_pin_that_lands_after_the_expiry_fails(proxy, s3, trainer):
    with_one_to_expire(s3, trainer)
    pin, gate = stopped_at(proxy, s3, "PUT", "/pins/", "pin", "exp", "--step", 10)

    end_leases(s3)
    s3(*EXPIRE)
    gate.opened.set()

    assert "was not pinned" in pin.result().err
    assert s3.keys("/pins/") == s3.keys("checkpoint-10") == []


@pytest.mark.slow
def test_a_late_delete_hits_no_newer_upload(proxy, s3, trainer):
    s3("archive", trainer.save(10, 20, 30).folder)
    shutil.move(trainer.path(10), "aside")
    sweeper, gate = stopped_at(proxy, s3, "POST", "delete", *EXPIRE, host="a")
    [version] = claims.reserved_ids(Ledger(s3.store, "exp"), Place("any", "where"))

    shutil.move("aside", trainer.path(10))
    s3("archive", "exp")  # the lock is free while data is deleted
    assert s3.keys(f"manifests/{version}") == []
    gate.opened.set()

    assert sweeper.result().status == 0
    s3("archive", "exp")
    assert manifests(s3) == names(10, 20, 30)
    s3("verify", "--deep")


@pytest.mark.slow
def test_other_bytes_are_not_sent_under_an_id_that_is_being_uploaded(proxy, s3, trainer):
    original = contents(trainer.save(10).folder)
    hook, gate = stopped_at(proxy, s3, "PUT", "model.safetensors", "archive", "exp")
    [version] = claims.reserved_ids(Ledger(s3.store, "exp"), Place("any", "where"))

    s3("archive", Trainer("twin", seed=1).save(10).folder, "--name", "exp", status=None)
    gate.opened.set()

    assert hook.result().status == 0
    s3("verify", "--deep")
    [key] = s3.keys(f"{version}/checkpoint-10/model")
    assert s3.store.get(key) == original["checkpoint-10/model.safetensors"]


@pytest.mark.slow
def test_the_exit_hook_passes_a_backlog_and_a_second_pass_waits(proxy, s3, trainer):
    import ckptflow.expectations.runner  # noqa: F401 - once, for both passes

    trainer.save(10, 20)
    first, gate = stopped_at(proxy, s3, "PUT", "checkpoint-10/model", "run", "--direct", "exp")
    second = Rival(s3, "run", "--direct", "exp")
    assert f"process {first.pid}" in second.says("Waiting up to 30 min")

    said = s3("archive", trainer.save(30).folder).err

    assert f"process {first.pid} on {socket.gethostname()} is uploading checkpoint-10" in said
    assert "checkpoint-30" in manifests(s3)
    gate.opened.set()
    assert (first.result().status, second.result().status) == (0, 0)
    assert s3.names(on_disk=True) == s3.stored_names() == names(10, 20, 30)
    assert len(proxy.seen("PUT", "model.safetensors")) == 3


def test_two_processes_send_one_version_at_once(archive, tmp_path):
    def stop_before_the_last_step():
        upload = batches.upload

        def slowly(store, batches, options, progress, tick):
            def wait(done):
                if done > 1000:
                    (tmp_path / "sending").touch()
                    eventually((tmp_path / "go").exists)

            return upload(store, batches, options, wait, tick)

        batches.upload = slowly

    original = contents(Trainer("exp", size=17 << 20).save(10).folder)
    first = Rival(archive, "archive", "exp", prepare=stop_before_the_last_step)
    eventually((tmp_path / "sending").exists)

    archive("archive", "exp")
    (tmp_path / "go").touch()

    assert first.result().status == 0
    assert restored(archive, "checkpoint-10") == original
    assert len(archive.table("events", action="archived")) == 1
    assert archive.keys("/claims/") == []


def test_a_file_that_an_older_release_cleared_away_is_sent_again(
    folder_archive, trainer, monkeypatch
):
    real, cleared = FolderWriter.write, []

    def write(self, part):
        if not cleared:
            cleared.append(self.abort())
        real(self, part)

    monkeypatch.setattr(FolderWriter, "write", write)
    folder_archive("archive", trainer.save(10).folder)
    folder_archive("verify", "--deep")


def test_what_a_killed_upload_left_goes_once_its_claim_is_old(proxy, s3, trainer, monkeypatch):
    trainer.save(10)
    hook, _ = stopped_at(proxy, s3, "GET", f"{RUN_LOCK}$", "archive", "exp", host="a")
    hook.kill()
    trainer.save(20).remove(10)

    s3("archive", "exp")
    assert len(s3.keys("checkpoint-10")) == 4
    with monkeypatch.context() as patch:  # this host's clock alone is not enough
        patch.setattr(claims, "time", type("Clock", (), {"time": lambda: time.time() + 1e6}))
        s3("archive", "exp")
        assert len(s3.keys("checkpoint-10")) == 4
        patch.setattr(type(s3.store), "age", lambda *_: 1e6)
        s3("archive", "exp")

    assert s3.keys("checkpoint-10") == s3.keys("/claims/") == []


def test_an_older_releases_intents_are_adopted(folder_archive, trainer):
    archive, store = folder_archive, folder_archive.store
    archive("archive", trainer.save(10, 20, 30, 40, 50).folder)
    original = contents(trainer.folder, "checkpoint-30")
    archive("pin", "exp", "--step", 30)
    trainer.remove(10, 20, 30)
    intent = {}
    for key in archive.keys("/manifests/"):
        record = json.loads(data := store.get(key))
        if record["step"] < 40:
            intent[record["version"]] = archive.keys(f"{record['version']}/")
            store.delete([key])
        if record["step"] in (20, 30):  # these were being expired, and the first uploaded
            store.put(key.replace("manifests", "expired"), data)
    store.put("runs/exp/_meta/intents/old.json", json.dumps(intent).encode())

    archive("archive", "exp")

    assert archive.keys("/intents/") == archive.keys("checkpoint-20") == []
    assert len(archive.keys("checkpoint-10")) == 4
    assert restored(archive, "checkpoint-30") == original


@pytest.mark.parametrize("stage", [commit, expire])
def test_long_work_takes_turns_with_the_lock(folder_archive, trainer, monkeypatch, stage):
    trainer.save(*range(1, 6))
    if stage is expire:
        folder_archive("archive", "exp")
        trainer.remove(1, 2, 3)
    clock = iter(range(10**6))
    rests = []
    slow = {"monotonic": lambda: next(clock), "sleep": rests.append}
    monkeypatch.setattr(stage, "time", type("Clock", (), slow))
    monkeypatch.setattr(stage, "CHUNK", 1)
    monkeypatch.setattr(commit.Committer, "tick", lambda self: None)

    folder_archive(*(EXPIRE if stage is expire else ("archive", "exp")))

    assert sum(map(bool, rests)) == (2 if stage is expire else 4)
    assert manifests(folder_archive) == names(*trainer.steps)
    assert len(folder_archive.keys("/_data/")) == 4 * len(trainer.steps)


def test_a_prune_behind_a_stuck_restore_does_not_hold_up_the_hook(
    folder_archive, trainer, tmp_path
):
    def announce():
        def waiting(*arguments, **options):
            (tmp_path / "waiting").touch()
            eventually((tmp_path / "restored").exists)
            return folder_lock(*arguments, **options)

        prune.folder_lock = waiting

    folder_archive("archive", trainer.save(10, 20, 30).folder)
    pruner = Rival(folder_archive, *PRUNE, prepare=announce)
    eventually((tmp_path / "waiting").exists)

    folder_archive("archive", trainer.save(40).folder)
    (tmp_path / "restored").touch()

    assert pruner.result().status == 0
    assert trainer.steps == [30, 40]


@pytest.mark.parametrize("meanwhile", ["pinned", "no longer archived"])
def test_prune_hashes_without_the_lock_and_looks_again(
    folder_archive, trainer, monkeypatch, meanwhile
):
    folder_archive("archive", trainer.save(10, 20, 30).folder)
    compare, store = pruning._require_archived, folder_archive.store

    def disturbed(present, manifest, root, options):
        compare(present, manifest, root, options)
        with store.lock(RUN_LOCK, 0):
            [key] = folder_archive.keys(f"manifests/{manifest.version.id}")
            if meanwhile == "pinned":
                store.put(key.replace("manifests", "pins"), b'{"name": "checkpoint-10"}')
            else:
                store.delete([key])

    monkeypatch.setattr(pruning, "_require_archived", disturbed)

    assert meanwhile in folder_archive(*PRUNE).out
    assert trainer.steps == [10, 20, 30]


def test_prune_waits_for_the_lock_of_the_run(folder_archive, trainer):
    folder_archive("archive", trainer.save(10, 20, 30).folder)

    with folder_archive.store.lock(RUN_LOCK, 0):
        pruner = Rival(folder_archive, *PRUNE)
        assert f"process {os.getpid()}" in pruner.says("Waiting")
        assert any(trainer.folder.rglob("checkpoint-10"))

    assert pruner.result().status == 0
    assert trainer.steps == [20, 30]


@contextmanager
def full_archive(monkeypatch, is_full):
    def create(path, *rest, real=disk.create):
        if is_full() and not path.exists():
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return real(path, *rest)

    with monkeypatch.context() as patch:
        patch.setattr(disk, "create", create)
        yield


@pytest.mark.parametrize("stays_full", [True, False])
@pytest.mark.parametrize("has_lock_file", [True, False])
def test_an_archive_on_the_same_full_disk_does_not_stop_a_prune(
    folder_archive, trainer, monkeypatch, stays_full, has_lock_file
):
    folder_archive("archive", trainer.save(10, 20, 30, 40).folder)
    if not has_lock_file:
        shutil.rmtree("archive/locks")

    def is_full():
        return stays_full or any(trainer.folder.rglob("checkpoint-10"))

    with full_archive(monkeypatch, is_full):
        folder_archive(*PRUNE)

    assert trainer.steps == [30, 40]
    assert len(folder_archive.table("events", action="pruned")) == (0 if stays_full else 2)
