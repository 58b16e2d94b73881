"""Folders on FUSE, on macOS, on a network, and shared by a group."""

import errno
import fcntl
import os
from pathlib import Path

import pytest

from ckptflow.deployments import server_home
from ckptflow.errors import CkptflowError, StoreError
from ckptflow.stores import mounts
from ckptflow.stores.locations import open_store
from tests.stores.helpers import faults, send, source
from tests.support import ckptflow, names


@pytest.fixture
def mount(monkeypatch, tmp_path):
    def mount(name, kind):
        table = f"/dev/a / ext4 rw 0 0\nremote: {tmp_path.resolve() / name} {kind} rw 0 0\n"
        monkeypatch.setattr(mounts, "_table", lambda: table)

    return mount


@pytest.mark.parametrize(
    ("table", "kind", "is_fuse"),
    [
        ("a / ext4 rw 0 0\nb /no\\040such fuse.rclone rw 0 0", "fuse.rclone", True),
        ("a / ext4 rw 0 0\nb /no\\040su fuse.rclone rw 0 0", "ext4", False),
        ("a /no\\040such autofs rw 0 0\nb /no\\040such nfs4 rw 0 0\nc / xfs rw 0 0", "nfs4", False),
        ("a /no\\040such fuseblk rw 0 0", "fuseblk", False),
        ("/dev/disk3 on / (apfs, local)\ns3:b on /no such (macfuse, nodev)", "macfuse", True),
    ],
)
def test_the_innermost_mount_counts(monkeypatch, table, kind, is_fuse):
    monkeypatch.setattr(mounts, "_table", lambda: table)
    found = mounts.mount_of(Path("/no such/archive"))
    assert (found.kind, found.is_fuse) == (kind, is_fuse)


def test_nothing_is_deleted_on_the_word_of_fuse_unless_it_is_trusted(mount, trainer, monkeypatch):
    mount("bucket", "fuse.rclone")
    Path("bucket").mkdir()
    Path("link").symlink_to("bucket")
    Path("ckptflow.toml").write_text('archive = "link/archive"\nallow_same_disk = true')
    prune, expire = (("prune", "exp", "--keep-last", 3), ("expire", "exp", "--keep-last", 2))

    assert "FUSE" in ckptflow("archive", trainer.save(10, 20, 30, 40, 50).folder).err
    trainer.remove(10)
    for command in (prune, expire):
        assert "FUSE" in ckptflow(*command).err
        assert "trust_mount" in ckptflow(*command, "--apply", status=3).err
    assert "warning file system" in ckptflow("doctor").out
    assert (trainer.steps, "5 versions" in ckptflow("verify").out) == ([20, 30, 40, 50], True)

    monkeypatch.setenv("CKPTFLOW_TRUST_MOUNT", "true")
    assert ckptflow(*prune, "--apply").err == ""
    plan = ckptflow(*expire, "--apply", "--json").json["plan"]
    assert [row["name"] for row in plan if row["action"] == "delete"] == names(10, 20)


@pytest.mark.parametrize(
    ("options", "status"), [("nolock", 3), ("local_lock=all", 3), ("local_lock=none", 0)]
)
def test_nothing_is_deleted_under_locks_that_stay_on_this_host(
    folder_archive, trainer, monkeypatch, options, status
):
    table = f"a / ext4 rw 0 0\nnas:/x {folder_archive.location} nfs rw,{options} 0 0"
    monkeypatch.setattr(mounts, "_table", lambda: table)
    folder_archive("archive", trainer.save(10, 20, 30).folder)

    folder_archive.prune("exp", "--keep-last", 2, status=status)

    assert trainer.steps == ([10, 20, 30] if status else [20, 30])


def test_macos_is_told_to_reach_the_drive_and_to_cache_nothing(monkeypatch):
    calls, failure = [], []

    def control(descriptor, command, *argument):
        calls.append(command)
        if failure and command == "sync":
            raise OSError(failure[0], os.strerror(failure[0]))

    monkeypatch.setattr(fcntl, "F_FULLFSYNC", "sync", raising=False)
    monkeypatch.setattr(fcntl, "F_NOCACHE", "uncached", raising=False)
    monkeypatch.setattr(fcntl, "fcntl", control)
    monkeypatch.setattr(os, "fsync", lambda descriptor: calls.append("fsync"))
    store = open_store("archive")
    objects = send(store, source("model", b"x"))
    assert set(calls) == {"sync", "uncached"}
    calls.clear()
    assert (faults(store, objects, "sure"), calls) == ({}, ["uncached"])
    failure[:] = [errno.ENOTSUP]
    store.put("key", b"")
    assert calls[-1] == "fsync"
    failure[:] = [errno.EIO]
    with pytest.raises(StoreError):
        store.put("key", b"")


@pytest.mark.parametrize(("mode", "is_shared"), [(0o2770, True), (0o750, False), (0o1777, False)])
def test_a_folder_of_a_group_stays_open_to_it_whatever_the_umask(trainer, mode, is_shared):
    Path("archive").mkdir()
    Path("archive").chmod(mode)
    trainer.save(10)
    before = os.umask(0o077)
    try:
        ckptflow("archive", trainer.folder, "--archive", "archive")
        ckptflow("verify", "--archive", "archive")  # it writes the catalog
    finally:
        os.umask(before)

    made = list(Path("archive").rglob("*"))
    assert Path("archive/catalog/checkpoints") in made
    assert {path.stat().st_mode & 0o067 for path in made} == {0o060 if is_shared else 0}


def test_prefects_database_stays_off_a_network_home(mount, monkeypatch, tmp_path):
    monkeypatch.setenv("PREFECT_HOME", str(tmp_path / "home/.prefect"))
    monkeypatch.delenv("PREFECT_PROFILES_PATH", raising=False)
    monkeypatch.setattr(server_home, "_LOCAL_FOLDERS", [tmp_path])
    mount("home", "xfs")
    assert server_home.local_home() == {}

    mount("home", "nfs4")
    variables = server_home.local_home()
    folder = Path(variables["PREFECT_HOME"])
    assert (folder.parent, server_home.local_home()) == (tmp_path, variables)
    assert variables["PREFECT_PROFILES_PATH"] == str(tmp_path / "home/.prefect/profiles.toml")
    folder.chmod(0o777)
    with pytest.raises(CkptflowError, match="not a private folder"):
        server_home.local_home()
