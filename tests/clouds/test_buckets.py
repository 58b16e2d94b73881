"""What the shared code relies on in a `Bucket`."""

import gzip
import io
import os
import random
import socket
from dataclasses import dataclass
from types import SimpleNamespace

import pytest

from ckptflow.errors import DamagedObjectError, StoreError, TransientStoreError
from ckptflow.settings import S3Options
from ckptflow.stores.azure.bucket import AzureBucket
from ckptflow.stores.buckets.base import ABSENT
from ckptflow.stores.buckets.errors import ConditionError, ForbiddenError, GarbledError
from ckptflow.stores.gcs.bucket import GcsBucket

pytestmark = pytest.mark.slow


def opened(cloud, name=None):
    kind = GcsBucket if cloud.scheme == "gs" else AzureBucket
    bucket = kind(name or cloud.name, "top/", S3Options(timeout=60))
    bucket.retries = type(bucket.retries)(0.01)  # short pauses, but no short patience
    bucket.retries.is_answering = True
    return bucket


@pytest.fixture
def bucket(cloud, proxy):
    return opened(cloud)


@dataclass
class Part:
    index: int
    data: bytes

    def chunks(self, *, paced=True):
        yield self.data


def parts_of(number, size=1000, seed=0):
    made = random.Random(seed)
    return [Part(index, made.randbytes(size)) for index in range(number)]


def filled(bucket, parts, total=None, storage_class=None, resume=False):
    writer = bucket.writer("big", total or len(parts), storage_class, resume)
    for part in reversed(parts):
        writer.write(part)
    return writer


def holds(cloud, parts):
    return cloud.get("top/big") == b"".join(part.data for part in parts)


def test_conditions_are_enforced(bucket):
    bucket.put("lock", io.BytesIO(b"one"), ABSENT)
    first, data = bucket.get("lock")
    assert (data, first.size, first.etag) == (b"one", 3, bucket.head("lock").etag)
    assert -2 < first.age < 300
    bucket.put("lock", io.BytesIO(b"two"), first.etag)
    for refused in (
        lambda: bucket.put("lock", io.BytesIO(b"x"), ABSENT),
        lambda: bucket.put("lock", io.BytesIO(b"x"), first.etag),
        lambda: bucket.put("absent", io.BytesIO(b"x"), first.etag),
        lambda: bucket.delete(["lock"], first.etag),
        lambda: next(bucket.read("lock", 0, 1, 1, first.etag)),
    ):
        with pytest.raises(ConditionError):
            refused()
    (second,) = bucket.list("").objects
    assert (second, bucket.get("lock")[1]) == (bucket.head("lock"), b"two")
    bucket.delete(["lock"], second.etag)
    assert bucket.list("").objects == []


def test_a_listing_has_levels_and_pages(bucket, cloud):
    cloud.server.page_size = 2
    for key in ("a/1", "a/2/x", "a/3", "a/4/y", "ab"):
        cloud.put(f"top/{key}", b"x")
    pages = [bucket.list("a/", one_level=True)]
    while pages[-1].token:
        pages.append(bucket.list("a/", one_level=True, token=pages[-1].token))
    assert [each.key for page in pages for each in page.objects] == ["a/1", "a/3"]
    assert [each for page in pages for each in page.folders] == ["a/2/", "a/4/"]


def test_a_range_comes_in_full_chunks_and_must_be_there(bucket, cloud):
    cloud.put("top/a", data := bytes(range(100)))
    assert [*bucket.read("a", 1, 100, 2)] == [data[n : n + 2] for n in range(1, 100, 2)]
    for start, end in ((90, 101), (100, 101)):
        with pytest.raises(DamagedObjectError, match="shorter"):
            next(bucket.read("a", start, end, 50))


def test_nothing_is_unzipped(bucket, cloud):
    cloud.put("top/a", packed := gzip.compress(bytes(1000)), encoding="gzip")
    assert bucket.get("a")[1] == packed
    assert b"".join(bucket.read("a", 0, len(packed), 100)) == packed


def test_only_a_missing_object_is_missing(bucket, cloud, proxy):
    calls = (
        lambda at: at.head("a"),
        lambda at: at.get("a"),
        lambda at: next(at.read("a", 0, 1, 1)),
    )
    for call in calls:
        with pytest.raises(DamagedObjectError, match="is missing"):
            call(bucket)
    for call in (*calls, lambda at: at.delete(["a"]), lambda at: at.put("a", io.BytesIO())):
        with pytest.raises(StoreError, match=r"(bucket|container) does not exist\. Create it"):
            call(opened(cloud, "no-such-one"))

    class Stranger:
        def answer(self, request):
            return 404, b"<html>Not here</html>"

    proxy.provider = Stranger()
    for call in calls:
        with pytest.raises(TransientStoreError):
            call(bucket)


@pytest.mark.parametrize("body", [b"", b"<html>Log in</html>", b"[]"])
def test_a_strangers_success_is_no_answer(bucket, proxy, body):
    proxy.provider = SimpleNamespace(answer=lambda request: (200, body))
    for call in (bucket.list, bucket.head, lambda key: bucket.get(key, dated=False)):
        with pytest.raises(TransientStoreError):
            call("a")


@pytest.mark.parametrize("size", [100_000, 9 << 20])  # Google's SDK has a way for each
def test_a_flipped_byte_is_noticed_each_way(bucket, proxy, size):
    data = random.Random(0).randbytes(size)
    proxy.inject("flip_up", skip=int(size > 8 << 20 and bucket.scheme == "gs"))
    with pytest.raises(GarbledError):
        bucket.put("a", io.BytesIO(data))
    assert bucket.list("").objects == []
    bucket.put("a", io.BytesIO(data))
    proxy.inject("flip_down")
    with pytest.raises(GarbledError):
        bucket.get("a")
    assert bucket.get("a")[1] == data


@pytest.mark.parametrize("fault", ["500", "503", "reset", "forbidden"])
def test_the_sdk_makes_one_attempt(bucket, proxy, fault):
    proxy.inject(fault, times=None)
    calls = (bucket.list, bucket.head, bucket.get, lambda key: bucket.put(key, io.BytesIO(b"x")))
    for call in calls:
        with pytest.raises(ForbiddenError if fault == "forbidden" else TransientStoreError) as info:
            call("a")
        assert "127.0.0.1" not in str(info.value) and info.value.__cause__ is None
    assert len(proxy.requests) == len(calls)


def test_an_endpoint_that_is_down_or_silent_is_an_outage(cloud, monkeypatch):
    with socket.socket() as own:
        own.bind(("127.0.0.1", 0))
        cloud.point_at(own.getsockname()[1], monkeypatch)
        with pytest.raises(TransientStoreError, match="cannot be reached"):
            opened(cloud).head("a")
        own.listen()
        with pytest.raises(TransientStoreError, match="does not answer"):
            type(opened(cloud))(cloud.name, "", S3Options(timeout=0.05)).head("a")


def test_a_forked_process_has_connections_of_its_own(bucket, proxy, monkeypatch):
    connections, accept = [], proxy.process_request
    monkeypatch.setattr(proxy, "process_request", lambda *a: (connections.append(a), accept(*a)))
    bucket.list(""), bucket.list("")
    if not (child := os.fork()):
        try:
            bucket.list("")
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    bucket.list("")
    assert (len(proxy.requests), len(connections)) == (4, 2)


@pytest.mark.parametrize("number", [1, 3, 34])
def test_parts_make_an_object_of_its_class(bucket, cloud, number):
    writer = filled(bucket, parts := parts_of(number), storage_class=cloud.cool_class)
    assert number == 1 or bucket.list("").objects == []
    writer.commit()
    assert holds(cloud, parts) and writer.etag == bucket.head("big").etag
    assert (cloud.class_of("top/big"), cloud.unfinished()) == (cloud.cool_class, 0)


def test_an_unknown_class_is_refused(bucket, cloud):
    with pytest.raises(StoreError, match=f"no storage class 'GLACIER'.*{cloud.cool_class}"):
        bucket.writer("big", 1, "GLACIER", False)


def test_only_parts_that_still_match_are_kept(bucket, cloud, proxy):
    parts = parts_of(4)
    filled(bucket, [parts[0], parts_of(2, seed=1)[1], parts[2]], total=4)
    proxy.requests.clear()
    filled(opened(cloud), parts, resume=True).commit()
    assert len(proxy.seen(**cloud.part_request)) == 2
    assert holds(cloud, parts) and cloud.unfinished() == 0


def test_a_flipped_part_is_sent_again(bucket, cloud, proxy):
    fault = proxy.inject("flip_up", **cloud.part_request)
    filled(bucket, parts := parts_of(2, 100_000)).commit()
    assert fault.hits and holds(cloud, parts)


@pytest.mark.parametrize("number", [2, 34])
def test_the_reply_to_a_commit_may_be_lost(bucket, cloud, proxy, number):
    writer = filled(bucket, parts := parts_of(number))
    proxy.requests.clear()
    fault = proxy.inject("lost_reply", **cloud.commit_request)
    writer.commit()
    assert fault.hits and holds(cloud, parts) and writer.etag == bucket.head("big").etag
    assert (proxy.seen(**cloud.part_request), cloud.unfinished()) == ([], 0)


def test_two_processes_send_the_same_file(bucket, cloud):
    parts = parts_of(3)
    first, second = filled(bucket, parts), filled(opened(cloud), parts[:1], total=3)
    first.commit()
    second.write(parts[1]), second.write(parts[2])
    second.commit()
    assert holds(cloud, parts) and second.etag == bucket.head("big").etag
    assert cloud.unfinished() == 0


def test_aborting_spares_what_is_finished(bucket, cloud):
    filled(bucket, parts_of(2)).abort()
    assert (cloud.unfinished(), cloud.names("")) == (0, [])
    cloud.put("top/empty", b"")
    late = filled(bucket, parts := parts_of(2))
    filled(bucket, parts).commit()
    late.abort()
    bucket.abort_uploads("", [])
    assert holds(cloud, parts) and cloud.names("") == ["top/big", "top/empty"]
