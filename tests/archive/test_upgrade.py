"""The first write raises an archive's format, and takes over what killed processes had claimed."""

import json
import os
import time
from pathlib import Path

import pytest

from ckptflow.runs.workspace import Workspace
from ckptflow.settings import Settings
from tests.support import contents, names


def take_a_lock(store):
    with store.lock("a", 0):
        pass


WRITES = {
    "put": lambda store: store.put("a", b""),
    "writer": lambda store: store.writer("a", 1),
    "delete": lambda store: store.delete(["a"]),
    "lock": take_a_lock,
}


def version_of(archive):
    return json.loads(archive.store.get("ckptflow.json"))["format_version"]


def set_version(archive, version):
    archive.store.put("ckptflow.json", json.dumps({"format_version": version}).encode())


def test_every_kind_of_write_to_the_archive_or_its_catalog_raises_the_format(archive):
    for name, write in WRITES.items():
        for store in ("archive", "catalog"):
            set_version(archive, 2)
            write(getattr(Workspace(Settings(archive=archive.location)), store))
            assert version_of(archive) == 3, (name, store)


def test_only_the_first_write_raises_it_and_nothing_else_comes_before(proxy, s3, trainer):
    s3.run(trainer.save(10).folder)
    assert version_of(s3) == 3
    set_version(s3, 1)

    for reading in ("status", "doctor", "latest exp", "run --direct exp", "forget exp"):
        s3(*reading.split())
        assert version_of(s3) == 1, reading
    before = len(proxy.seen("PUT"))
    assert "now has format version 3" in s3("archive", trainer.save(20).folder).err
    s3("pin", "exp", "--step", 10)

    written = [each.target for each in proxy.seen("PUT")[before:] if ".probe" not in each.target]
    assert [n for n, target in enumerate(written) if "ckptflow.json" in target] == [0]


def test_read_only_credentials_open_an_old_archive_whole(proxy, s3, trainer):
    s3.run(trainer.save(10).folder)
    set_version(s3, 1)
    s3.store.put("runs/exp/_meta/intents/old.json", b"{}")
    proxy.inject("read_only", times=None)

    s3("verify", "--deep")
    restored = s3("restore", "exp", "--to", "back").path

    assert contents(restored) == contents(trainer.folder / "checkpoint-10")
    assert version_of(s3) == 1


def _leave(archive, step, **claim):
    """As a release with format version 2 did, when it was killed on another host."""
    [key] = [k for k in archive.keys("/manifests/") if f"point-{step}" in str(archive.store.get(k))]
    version = Path(key).stem
    keys, now = archive.keys(f"{version}/"), time.time()
    if claim.pop("uploads", False):
        claim["uploading"] = {version: {"keys": keys}}
    else:
        claim["deleting"] = {version: keys}
        archive.store.put(key.replace("manifests", "expired"), archive.store.get(key))
    archive.store.delete([key])
    record = {"holder": ["far", 1, None, None], "place": None, "at": now} | claim
    archive.store.put(f"runs/exp/_meta/intents/{step}.claim", json.dumps(record).encode())


@pytest.mark.parametrize("command", ["archive exp", "expire exp --keep-last 9 --apply"])
def test_old_claims_are_finished_undone_or_left_alone(folder_archive, trainer, command):
    archive = folder_archive
    archive("archive", trainer.save(10, 20, 30, 40, 50).folder)
    trainer.remove(10, 20, 30, 40)
    _leave(archive, 10, given_up=True, is_decided=True)
    _leave(archive, 20, given_up=True)
    _leave(archive, 30, uploads=True)
    _leave(archive, 40, uploads=True, at=0)
    os.utime(Path(archive.location, "runs/exp/_meta/intents/40.claim"), (0, 0))
    set_version(archive, 2)

    archive("latest", "exp")
    assert len(archive.keys("/intents/")) == 4
    archive(*command.split())
    archive("archive", trainer.save(60).folder)

    left = {key.split("/")[3].rpartition("-")[0] for key in archive.keys("/_data/")}
    assert sorted(left) == names(20, 30, 50, 60)
    assert archive.keys("/intents/") == []
    assert archive.keys("/claims/") == ["runs/exp/_meta/claims/30.json"]
    assert archive("restore", "exp", "--step", 20, "--to", "back").path.name == "checkpoint-20"


def test_forget_leaves_nothing_of_old_claims(folder_archive, trainer):
    folder_archive("archive", trainer.save(10, 20).folder)
    _leave(folder_archive, 10, uploads=True, given_up=True)

    folder_archive("forget", "exp", "--apply")

    assert folder_archive.keys() == []
