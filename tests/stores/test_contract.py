"""What every store does alike: a folder, and MinIO over HTTP and HTTPS."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from ckptflow.errors import LockError, StoreError
from ckptflow.stores.locations import open_store
from tests.stores.helpers import LARGE, content, interrupt, source, unfinished


def test_an_unused_store_is_empty(store):
    assert (store.get("a"), store.head("a"), store.list(""), store.list("a/")) == (
        None,
        None,
        {},
        {},
    )
    store.delete(["a", "b/c"])
    store.abort_uploads("b/")
    assert store.traits.warnings() == []


def test_objects_are_put_replaced_listed_and_deleted(store):
    store.put("a/one", b"1")
    store.put("a/one", b"one")
    store.put("a/b/empty", b"")
    store.put("ab/other", b"xy")
    assert (store.get("a/one"), store.get("a/b/empty"), store.get("a")) == (b"one", b"", None)
    assert store.list("a/") == {"a/one": 3, "a/b/empty": 0}
    store.delete(iter(["a/one", "a/b/empty", "a/absent"]))
    assert store.list("") == {"ab/other": 2}
    assert store.traits.warnings() == []


def test_awkward_names_survive(store):
    names = ["epoch=1-loss=0.5.ckpt", "a b+c", "100%25", "ü/模型", "q?x#y&z", "<a>'\"", "x" * 255]
    keys = [f"run/{name}" for name in [*names, "line\nbreak", ".hidden", "~:*"]]
    for key in keys:
        store.put(key, key.encode())
    assert store.list("run/") == {key: len(key.encode()) for key in keys}
    assert [store.get(key) for key in keys] == [key.encode() for key in keys]
    store.delete(keys)
    assert store.list("") == {}


def test_a_backslash_is_no_separator(store):
    store.put("back\\slash", b"x")
    assert (store.get("back\\slash"), store.list("")) == (b"x", {"back\\slash": 1})


@pytest.mark.parametrize("key", ["../x", "/x", "a/../../x", "a//b", "", "a/", ".", "a\0"])
def test_no_key_leaves_the_store(store, key):
    for act in (store.get, store.head, lambda k: store.put(k, b""), lambda k: store.delete([k])):
        with pytest.raises(StoreError, match="inside the archive"):
            act(key)
    with pytest.raises(StoreError, match="inside the archive"):
        store.list(f"{key}/")


@pytest.mark.quick_cases(1)
def test_more_than_a_page_of_keys(store):
    keys = [f"many/{n:04}" for n in range(1050)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda key: store.put(key, b"x"), keys))
    assert list(store.list("many/")) == keys
    store.delete(keys)
    assert store.list("") == {}


def test_a_reader_sees_old_or_new(store):
    versions = [bytes([n]) * 300_000 for n in range(10)]
    store.put("key", versions[0])
    with ThreadPoolExecutor(1) as pool:
        writing = pool.submit(lambda: [store.put("key", version) for version in versions])
        while not writing.done():
            assert store.get("key") in versions
        writing.result()
    assert store.get("key") == versions[-1]


def test_a_lock_excludes_others_until_it_is_released(place):
    with open_store(place).lock("run", 1) as lock:
        lock.check()
        assert lock.exclusive
        with pytest.raises(LockError, match="is held by"), open_store(place).lock("run", 0.05):
            pass
        with open_store(place).lock("other", 0) as other:
            other.check()
    with pytest.raises(LockError):
        lock.check()
    with open_store(place).lock("run", 0) as again:
        again.check()


def test_threads_take_turns(store):
    def count():
        with store.lock("run", 30):
            seen = int(store.get("count") or 0)
            time.sleep(0.005)
            store.put("count", b"%d" % (seen + 1))

    threads = [threading.Thread(target=count) for _ in range(6)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert store.get("count") == b"6"


def test_a_removed_lock_is_lost(store):
    with store.lock("run", 1) as lock:
        store.delete(store.list("locks/"))
        with pytest.raises(LockError, match="was lost"):
            lock.check()


def test_only_abandoned_uploads_below_the_prefix_are_aborted(store):
    data = content(LARGE)
    for name in ("run/one", "run/two", "run2/foreign"):
        interrupt(store, source(name, data), at=0)
    assert (store.list(""), unfinished(store)) == ({}, 3)
    store.abort_uploads("data/run/", known=["data/run/one", "data/run2/foreign"])
    assert unfinished(store) == 1
