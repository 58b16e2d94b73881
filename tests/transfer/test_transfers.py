"""Uploads, downloads and confirmation, against every store."""

import os
import threading
from dataclasses import replace
from pathlib import Path

import pytest
from blake3 import blake3

from ckptflow.errors import DamagedObjectError, SourceChangedError, StoreError, UsageError
from ckptflow.stores.locations import open_store
from ckptflow.transfer import hashing, pacing
from ckptflow.transfer.objects import TransferOptions
from ckptflow.transfer.pacing import unreported
from ckptflow.transfer.upload import upload
from tests.stores.helpers import (
    BLOCK,
    LARGE,
    SMALL,
    STREAMED,
    after,
    content,
    faults,
    fetch,
    interrupt,
    send,
    source,
    unfinished,
)

each_size = pytest.mark.parametrize("size", [SMALL, STREAMED, LARGE])


@pytest.fixture
def folder(tmp_path):
    return open_store(str(tmp_path / "archive"))


@pytest.fixture
def bytes_read(monkeypatch):
    """The sizes of the reads from source files."""
    sizes, pread = [], os.pread

    def counting(descriptor, size, offset):
        if any(os.path.samestat(os.fstat(descriptor), p.stat()) for p in Path("src").iterdir()):
            sizes.append(size)
        return pread(descriptor, size, offset)

    monkeypatch.setattr(os, "pread", counting)
    return sizes


def test_files_come_back_byte_for_byte_and_are_read_once(store, bytes_read):
    sizes = [0, 1, 1 << 20, STREAMED, BLOCK, BLOCK + 1, 2 * BLOCK]
    contents = [content(size, size) for size in sizes]
    up, down = [], []
    uploads = [source(f"step={n} a+b", data) for n, data in enumerate(contents)]
    objects = send(store, *uploads, progress=up.append)
    assert sum(bytes_read) == sum(sizes)
    assert [store.get(stored.key) for stored in objects] == contents
    assert fetch(store, *objects, progress=down.append) == contents
    assert sum(up) == sum(down) == sum(sizes)
    assert objects[5].content.blocks == tuple(
        blake3(block).hexdigest() for block in (contents[5][:BLOCK], contents[5][BLOCK:])
    )
    assert [faults(store, objects, level) for level in ("quick", "sure", "deep")] == [{}] * 3
    assert (len(store.list("")), unfinished(store)) == (len(sizes), 0)


def test_batches_end_in_order_and_one_failure_stops_no_other(store):
    batches = [[source(f"{n}/a", b"a"), source(f"{n}/b", b"b")] for n in range(3)] + [[]]
    batches[1][1].path.unlink()
    outcomes = list(upload(store, batches, TransferOptions(jobs=1), unreported))
    assert [(index, type(outcome)) for index, outcome in outcomes] == [
        (0, list),
        (1, SourceChangedError),
        (2, list),
        (3, list),
    ]


def overwrite_keeping_mtime(path):
    before = path.stat()
    while path.stat().st_ctime_ns == before.st_ctime_ns:  # the clock of files is coarse
        with path.open("r+b") as file:
            file.write(b"other")
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@each_size
@pytest.mark.parametrize(
    "change", [overwrite_keeping_mtime, os.unlink, lambda p: os.truncate(p, 9)]
)
def test_a_file_that_changes_commits_nothing(location, size, change):
    store, item = open_store(location), source("model", content(size))
    with pytest.raises(SourceChangedError, match="model"):
        send(store, item, progress=after(0, lambda: change(item.path)), jobs=1)
    assert (store.list(""), unfinished(store)) == ({}, 0)


def test_a_file_that_changes_after_its_own_upload_fails_the_batch(folder):
    first, second = source("first", b"1" * 10), source("second", b"2" * 10)
    with pytest.raises(SourceChangedError, match="first"):
        send(folder, first, second, progress=after(10, first.path.unlink), jobs=1)


def test_closing_stops_the_work(location):
    store = open_store(location)
    batches = [[source("small", b"x")], [source("large", content(LARGE))]]
    outcomes = upload(store, batches, TransferOptions(max_bandwidth=100_000), unreported)
    assert next(outcomes)[0] == 0
    outcomes.close()
    for thread in threading.enumerate():
        if thread.name == "transfer":
            thread.join(20)  # the large file alone would take 100 seconds
            assert not thread.is_alive()
    assert list(store.list("")) == ["data/small"]


@pytest.mark.parametrize("size", [LARGE, LARGE - 100, BLOCK + 5])
@pytest.mark.quick_cases(6)
def test_an_upload_resumes_rightly_when_the_file_is_another_by_now(store, size):
    old = content(LARGE)
    interrupt(store, source("model", old))
    new = (old[:BLOCK] + content(LARGE, 1))[:size]
    objects = send(store, source("model", new, resume=True))
    assert store.get("data/model") == new
    assert (faults(store, objects, "sure"), unfinished(store)) == ({}, 0)


@each_size
@pytest.mark.quick_cases(6)
def test_a_finished_object_of_other_bytes_is_not_taken_for_the_file(store, size):
    send(store, source("model", content(size)))
    send(store, source("model", content(size, 1), resume=True))
    assert store.get("data/model") == content(size, 1)


@pytest.mark.quick_cases(16)
@each_size
@pytest.mark.parametrize("fate", ["sound", "damaged", "short", "gone"])
def test_a_twin_gives_the_right_bytes_whatever_became_of_it(location, size, fate):
    store, data = open_store(location), content(size)
    (twin,) = send(store, source("old", data))
    if fate == "gone":
        store.delete([twin.key])
    elif fate != "sound":
        store.put(twin.key, content(size - (fate == "short"), 1))
    done = []
    (copy,) = send(store, source("new", data, twins=(twin,)), progress=done.append)
    assert (replace(copy, key=twin.key), store.get(copy.key), sum(done)) == (twin, data, size)
    assert (faults(store, [copy], "sure"), unfinished(store)) == ({}, 0)


@pytest.mark.parametrize(("size", "extra"), [(SMALL, 0), (STREAMED, 0), (LARGE, BLOCK)])
def test_a_differing_twin_costs_at_most_one_block(folder, bytes_read, size, extra):
    twins = send(folder, source("a", content(size)), source("b", content(size, 1)))
    bytes_read.clear()
    send(folder, source("new", content(size, 2), twins=tuple(twins)))
    assert sum(bytes_read) == size + extra
    assert folder.get("data/new") == content(size, 2)


def test_a_twin_that_differs_only_at_its_end_is_not_copied(folder):
    (twin,) = send(folder, source("old", content(LARGE) + b"a"))
    send(folder, source("new", content(LARGE) + b"b", twins=(twin,)))
    assert folder.get("data/new") == content(LARGE) + b"b"


@each_size
def test_a_repair_takes_only_the_archived_content(store, size):
    data = content(size)
    (stored,) = send(store, source("model", data))
    store.put(stored.key, b"damaged")
    for other in (data[:-1] + bytes([data[-1] ^ 1]), data + b"x"):
        with pytest.raises(SourceChangedError, match="cannot repair"):
            send(store, source("model", other, expect=stored))
        assert store.get(stored.key) == b"damaged"
    assert send(store, source("model", data, expect=stored)) == [stored]
    assert faults(store, [stored], "sure") == faults(store, [stored], "deep") == {}


@pytest.mark.parametrize("level", ["quick", "sure", "deep"])
def test_each_kind_of_damage_is_named(store, level):
    names = ["sound", "gone", "short", "long", "other"]
    objects = send(store, *(source(name, content(SMALL)) for name in names))
    store.delete(["data/gone"])
    store.put("data/short", content(SMALL)[:-1])
    store.put("data/long", content(SMALL) + b"x")
    store.put("data/other", content(SMALL, 1))
    expected = {"data/gone": "missing_file", "data/short": "truncated", "data/long": "corrupt"}
    if store.traits.keeps_checksums or level != "quick":
        expected["data/other"] = "corrupt"
    assert faults(store, objects, level) == expected


@pytest.mark.parametrize(
    ("kept", "kind"), [(None, "missing_file"), (100, "truncated"), (LARGE, "corrupt")]
)
def test_a_damaged_object_is_not_restored(store, kept, kind):
    (stored,) = send(store, source("model", content(LARGE)))
    if kept:
        store.put(stored.key, (content(LARGE)[:-5] + b"other")[:kept])
    else:
        store.delete([stored.key])
    with pytest.raises(DamagedObjectError, match="data/model") as caught:
        fetch(store, stored)
    assert caught.value.kind == kind


def test_a_manifest_with_too_few_hashes_confirms_nothing(folder):
    item = source("model", content(LARGE))
    (stored,) = send(folder, item)
    short = replace(stored, content=replace(stored.content, blocks=stored.content.blocks[:1]))
    assert faults(folder, [short], "sure") == {stored.key: "corrupt"}
    assert not hashing.matches(item.source, item.location, short.content)
    with pytest.raises(DamagedObjectError):
        fetch(folder, short)


@pytest.mark.parametrize("size", [0, SMALL, LARGE])
def test_a_file_matches_its_own_content_only(folder, size):
    data = content(size)
    item = source("model", data)
    (stored,) = send(folder, item)
    assert hashing.matches(item.source, item.location, stored.content)
    for other in (data + b"x", b"?" + data[1:], data[:-1] + b"?"):
        item.path.write_bytes(other)
        assert not hashing.matches(item.source, item.location, stored.content)
    item.path.unlink()
    with pytest.raises(FileNotFoundError):
        hashing.matches(item.source, item.location, stored.content)


@pytest.mark.parametrize("size", [BLOCK * 10_000, BLOCK * 10_000 + 1, 10**12, 5 * 2**40])
def test_huge_files_fit_the_limits_on_parts(size):
    spans = hashing.spans(size, hashing.block_size_for(size))
    assert len(spans) <= 10_000
    assert spans[0].size <= 5 << 30
    assert sum(span.size for span in spans) == size


def test_bandwidth_is_limited_both_ways(folder, monkeypatch):
    clock = [0.0]

    class Time:
        monotonic = staticmethod(lambda: clock[0])

    monkeypatch.setattr(pacing, "time", Time)
    monkeypatch.setattr(pacing.stopping, "pause", lambda s=0: clock.insert(0, clock[0] + max(s, 0)))
    objects = send(folder, source("model", content(10**6)), max_bandwidth=10**5, jobs=1)
    assert clock[0] == pytest.approx(10, abs=0.2)
    fetch(folder, *objects, max_bandwidth=10**5, jobs=1)
    assert clock[0] == pytest.approx(20, abs=0.4)


def test_jobs_limit_the_threads(folder):
    threads = set()
    uploads = [source(str(n), b"x") for n in range(40)]
    send(folder, *uploads, progress=lambda _: threads.add(threading.get_ident()), jobs=2)
    assert len(threads) <= 2
    with pytest.raises(UsageError, match="--jobs"):
        send(folder, *uploads, jobs=0)


@pytest.mark.parametrize("resume", [False, True])
def test_a_tap_sees_every_byte_at_its_offset(store, resume):
    data, seen = content(BLOCK + 5, 1), {}
    file = source("weights", data)
    if resume:
        send(store, file)
    send(store, replace(file, tap=seen.__setitem__, resume=resume))
    assert all(data.startswith(chunk, offset) for offset, chunk in seen.items())
    assert b"".join(seen[offset] for offset in sorted(seen)) == data


@pytest.mark.slow
@pytest.mark.parametrize("names", [("a", "a."), ("a/b", "a\\b"), ("a/b", "a./b")])
def test_names_that_azure_would_merge_are_refused_before_any_request(names):
    uploads = [source(name, name.encode()) for name in names]
    with pytest.raises(StoreError, match="cannot tell the names"):
        send(open_store("az://team/llm"), *uploads)
