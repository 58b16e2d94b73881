import errno
import fcntl
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from ckptflow.errors import AccessDeniedError, StoreError
from ckptflow.stores.locations import open_store
from tests.stores.helpers import BLOCK, LARGE, content, fetch, interrupt, send, source, unfinished


@pytest.fixture
def store():
    return open_store("archive")


def failing(code):
    def fail(*_):
        raise OSError(code, os.strerror(code))

    return fail


def test_locations_are_normalised(tmp_path):
    assert open_store("a/../b/").uri("x") == str(tmp_path / "b/x")
    assert open_store("s3://bucket/a/").uri() == "s3://bucket/a"
    assert open_store("s3://bucket").uri("x/y") == "s3://bucket/x/y"


def test_reading_a_folder_creates_nothing_and_needs_no_boto3(tmp_path):
    script = (
        "import sys, ckptflow.transfer.upload, ckptflow.stores.locations as locations;"
        "store = locations.open_store('archive'); store.get('a'); store.list('');"
        "store.delete(['a/b']); assert 'botocore' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
    assert list(tmp_path.iterdir()) == []


def test_files_get_the_umasks_mode_and_are_no_links(store):
    before = os.umask(0o002)
    try:
        store.put("data/put", b"")
        twins = send(store, source("old", b"x"))
        send(store, source("new", b"x", twins=tuple(twins)))
    finally:
        os.umask(before)
    statuses = [path.stat() for path in Path("archive/data").iterdir()]
    assert [(status.st_mode & 0o777, status.st_nlink) for status in statuses] == [(0o664, 1)] * 3


def test_content_is_synced_before_its_name_and_its_name_after(store, monkeypatch):
    store.put("data/first", b"")
    steps, fsync = [], os.fsync

    def recording(descriptor):
        is_folder = os.path.samestat(os.fstat(descriptor), os.stat("archive/data"))
        steps.append((is_folder, len(store.list(""))))
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", recording)
    store.put("data/put", b"x")
    send(store, source("sent", b"x"))
    assert steps == [(False, 1), (True, 2), (False, 2), (True, 3)]


def test_emptied_folders_go_without_tripping_writers(store):
    def churn(name):
        for _ in range(100):
            store.put(f"a/b/c/{name}", b"x")
            assert store.get(f"a/b/c/{name}") == b"x"
            store.delete([f"a/b/c/{name}"])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(churn, range(4)))
    assert os.listdir("archive") == []


def test_a_resumed_upload_writes_only_what_is_lacking(store, monkeypatch):
    interrupt(store, source("model", content(LARGE)))
    item, offsets, pwrite = source("model", content(LARGE), resume=True), [], os.pwrite
    monkeypatch.setattr(os, "pwrite", lambda *call: offsets.append(call[2]) or pwrite(*call))
    inode = os.stat(store.uri(send(store, item)[0].key)).st_ino
    send(store, item)
    assert (offsets, os.stat("archive/data/model").st_ino) == ([2 * BLOCK], inode)


@pytest.mark.parametrize("call", ["pwrite", "fsync"])
def test_a_full_disk_is_named_and_loses_nothing(store, monkeypatch, call):
    objects = send(store, source("model", content(LARGE)))
    store.put("data/key", b"old")
    monkeypatch.setattr(os, call, failing(errno.ENOSPC))
    for write in (
        lambda: store.put("data/key", b"new"),
        lambda: send(store, source("other", content(LARGE))),
        lambda: fetch(store, *objects),
    ):
        with pytest.raises(StoreError, match="The disk is full"):
            write()
    assert store.list("") == {"data/key": 3, "data/model": LARGE}
    assert (store.get("data/key"), unfinished(store)) == (b"old", 0)


def test_a_folder_that_cannot_be_used_says_why(store, monkeypatch):
    Path("file").touch()
    for use in (lambda s: s.put("a/b", b""), lambda s: s.get("a"), lambda s: s.list("")):
        with pytest.raises(StoreError, match="A file is where a folder must be"):
            use(open_store("file"))
    monkeypatch.setattr(os, "mkdir", failing(errno.EROFS))
    with pytest.raises(AccessDeniedError, match="permissions"):
        store.put("a", b"")


def test_a_download_does_not_write_through_a_link(store):
    objects = send(store, source("model", b"new"))
    Path("precious").write_bytes(b"old")
    Path("out/data").mkdir(parents=True)
    Path("out/data/model").symlink_to("../../precious")
    with pytest.raises(StoreError):
        fetch(store, *objects)
    assert Path("precious").read_bytes() == b"old"


def test_a_file_system_without_locks_is_reported(store, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", failing(errno.ENOSYS))
    with store.lock("run", 0) as lock:
        assert not lock.exclusive
    assert ["no file locks" in text for text in store.traits.warnings()] == [True]
