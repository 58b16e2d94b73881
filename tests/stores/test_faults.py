"""Through a faulty proxy: each fault is retried or reported, and no wrong byte is accepted."""

from pathlib import Path

import pytest

from ckptflow.errors import (
    AccessDeniedError,
    DamagedObjectError,
    StoreError,
    TransientStoreError,
)
from ckptflow.settings import S3Options
from ckptflow.stores.buckets.retries import ATTEMPTS
from ckptflow.stores.locations import open_store
from ckptflow.transfer.confirm import absent_keys
from ckptflow.transfer.objects import TransferOptions
from ckptflow.transfer.pacing import unreported
from ckptflow.transfer.upload import upload
from tests.stores.helpers import (
    BLOCK,
    LARGE,
    SMALL,
    STREAMED,
    content,
    faults,
    fetch,
    interrupt,
    send,
    source,
    unfinished,
)

EITHER_WAY = ["500", "503", "reset", "stall"]
WRITING = [*EITHER_WAY, "lost_reply", "flip_up"]
READING = [*EITHER_WAY, "cut_reply", "flip_down"]
CONTENTS = {"small": content(SMALL), "streamed": content(STREAMED), "large": content(BLOCK + 9)}


@pytest.fixture
def impatient(proxy):
    """A store that gives up on silence soon, and hardly pauses between attempts."""
    return open_store(proxy.location, s3=S3Options(timeout=0.5))


def sources():
    return [source(name, data) for name, data in CONTENTS.items()]


@pytest.mark.parametrize("kind", WRITING)
def test_an_upload_outlasts_a_fault_in_each_request(proxy, impatient, kind):
    targets = ["small", "streamed", "partNumber=1"]
    if kind not in ("flip_up", "stall"):
        targets += [r"large\?uploads", r"large\?uploadId"]
    injected = [proxy.inject(kind, match=target) for target in targets]
    done = []
    objects = send(impatient, *sources(), progress=done.append)
    assert all(fault.hits for fault in injected)
    assert [impatient.get(stored.key) for stored in objects] == list(CONTENTS.values())
    assert (sum(done), unfinished(impatient)) == (sum(map(len, CONTENTS.values())), 0)


@pytest.mark.parametrize("kind", READING)
def test_a_download_outlasts_a_fault_in_each_request(proxy, impatient, kind):
    objects = send(impatient, *sources())
    injected = [proxy.inject(kind, match=name) for name in CONTENTS]
    done = []
    assert fetch(impatient, *objects, progress=done.append) == list(CONTENTS.values())
    assert all(fault.hits for fault in injected)
    assert sum(done) == sum(map(len, CONTENTS.values()))


@pytest.mark.parametrize("kind", WRITING)
def test_small_writes_outlast_a_fault(proxy, impatient, kind):
    injected = [proxy.inject(kind, match=target) for target in ("probe", "manifest", r"\?delete")]
    for key in ("manifest", "a", "b"):
        impatient.put(key, b"content")
    impatient.delete(["a", "b"])
    assert all(fault.hits for fault in injected)
    assert (impatient.get("manifest"), impatient.list("")) == (b"content", {"manifest": 7})


@pytest.mark.quick_cases(8)
@pytest.mark.parametrize("kind", READING)
@pytest.mark.parametrize("skip", [0, 1])
def test_small_reads_outlast_a_fault(proxy, impatient, kind, skip):
    impatient.put("runs/manifest", b"content")
    injected = [proxy.inject(kind, match="manifest"), proxy.inject(kind, match="runs/&", skip=skip)]
    assert impatient.get("runs/manifest") == b"content"
    assert impatient.list("runs/") == {"runs/manifest": 7}
    assert all(fault.hits for fault in injected)


@pytest.mark.parametrize("kind", [*EITHER_WAY, "flip_down"])
def test_the_first_contact_outlasts_a_fault(proxy, impatient, kind):
    fault = proxy.inject(kind)
    assert (impatient.get("absent"), fault.hits) == (None, 1)


@pytest.mark.parametrize("kind", ["500", "reset", "flip_up"])
@pytest.mark.usefixtures("minio_server")
def test_a_lasting_fault_fails_only_its_batch(proxy, impatient, kind):
    proxy.inject(kind, None, match="cursed")
    batches = [[source("cursed", content(STREAMED))], [source("fine", b"x")]]
    outcomes = dict(upload(impatient, batches, TransferOptions(jobs=1), unreported))
    assert isinstance(outcomes[0], TransientStoreError)
    assert "data/cursed" in str(outcomes[0])
    assert list(impatient.list("")) == ["data/fine"]


@pytest.mark.slow
def test_a_store_that_dies_fails_the_rest_without_trying_each(proxy, proxied):
    proxy.inject("reset", None)
    batches = [[source(str(n), b"x")] for n in range(50)]
    outcomes = dict(upload(proxied, batches, TransferOptions(jobs=2), unreported))
    assert [type(outcomes[n]) for n in range(50)] == [TransientStoreError] * 50
    assert len({request.target for request in proxy.seen("PUT")}) <= 4
    proxy.heal()
    assert proxied.list("") == {}


def test_lasting_damage_on_the_way_down_is_reported(proxy, proxied):
    (stored,) = send(proxied, source("model", content(SMALL)))
    proxy.inject("flip_down", None, match="model")
    with pytest.raises(DamagedObjectError, match="data/model"):
        fetch(proxied, stored)
    with pytest.raises(DamagedObjectError, match="data/model"):
        proxied.get(stored.key)


def test_an_unreachable_store_condemns_no_object(proxy, impatient):
    objects = send(impatient, source("model", b"x"))
    proxy.inject("503", None)
    with pytest.raises(TransientStoreError):
        faults(impatient, objects, "quick")


def test_a_full_store_says_so(proxy, proxied):
    proxy.inject("full", None)
    with pytest.raises(StoreError, match="the store is full"):
        send(proxied, source("model", content(LARGE)))
    assert unfinished(proxied) == 0


def test_reading_needs_no_right_to_write(proxy, proxied):
    objects = send(proxied, *sources())
    refusal = proxy.inject("read_only", None)
    reader = open_store(proxy.location, s3=S3Options(timeout=2))
    assert fetch(reader, *objects) == list(CONTENTS.values())
    assert (reader.get("data/small"), len(reader.list(""))) == (CONTENTS["small"], 3)
    assert faults(reader, objects, "quick") == faults(reader, objects, "deep") == {}
    assert refusal.hits == 0
    assert faults(reader, objects, "sure") == {}
    for write in (lambda: reader.put("a", b""), lambda: reader.delete(["data/small", "b"])):
        with pytest.raises(AccessDeniedError, match="denied"):
            write()


@pytest.mark.parametrize(
    ("kind", "warning", "reads_back"),
    [
        ("ignore_checksums", "does not verify", True),
        ("refuse_checksums", None, False),  # it still checks MD5
        ("store_framing", "read twice", False),
    ],
)
@pytest.mark.usefixtures("minio_server")
def test_a_store_that_mishandles_checksums_keeps_no_wrong_byte(proxy, kind, warning, reads_back):
    proxy.inject(kind, None)
    flips = [proxy.inject("flip_up", match=name) for name in [*CONTENTS, "manifest"]]
    store = open_store(proxy.location, s3=S3Options(timeout=2))
    objects = send(store, *sources())
    store.put("manifest", b"content")
    assert all(flip.hits for flip in flips)
    assert bool(proxy.seen("GET", "data/")) == reads_back
    assert [warning in text for text in store.traits.warnings()] == [True] * bool(warning)
    proxy.inject("flip_down", match="manifest")
    assert store.get("manifest") == b"content"
    assert [store.get(stored.key) for stored in objects] == list(CONTENTS.values())
    assert (faults(store, objects, "sure"), len(store.list(""))) == ({}, 4)


def test_a_verifying_store_is_not_read_back_or_probed_twice(proxy, proxied):
    objects = send(proxied, *sources())
    assert faults(proxied, objects, "sure") == faults(proxied, objects, "quick") == {}
    assert proxy.seen("GET") == proxy.seen("PUT", "probe") == []
    assert len([request for request in proxy.requests if "small" in request.target]) == 3


def test_a_resumed_upload_sends_only_what_is_lacking(proxy, proxied):
    data = content(LARGE)
    interrupt(proxied, source("model", data))
    proxy.requests.clear()
    changed = data[:BLOCK] + content(LARGE - BLOCK, 1)
    objects = send(proxied, source("model", changed, resume=True))
    assert proxy.seen("PUT", "partNumber=1") == []
    assert len(proxy.seen("PUT")) == 2
    proxy.requests.clear()
    assert send(proxied, source("model", changed, resume=True)) == objects
    assert [request.method for request in proxy.requests] == ["HEAD"]
    assert proxied.get("data/model") == changed


def test_parts_outlast_an_outage(proxy, impatient):
    proxy.inject("503", None, match="partNumber=3")
    with pytest.raises(TransientStoreError):
        send(impatient, source("model", content(LARGE)), jobs=1)
    proxy.heal()
    proxy.requests.clear()
    send(impatient, source("model", content(LARGE), resume=True))
    assert len(proxy.seen("PUT")) == 1


def test_a_resumed_download_fetches_only_what_is_lacking(proxy, proxied):
    data = content(LARGE)
    objects = send(proxied, source("model", data))
    Path("out/data").mkdir(parents=True)
    Path("out/data/model").write_bytes(data[:BLOCK] + bytes(BLOCK) + data[2 * BLOCK :] + b"extra")
    assert fetch(proxied, *objects) == [data]
    assert [r.headers["range"] for r in proxy.seen("GET")] == [f"bytes={BLOCK}-{2 * BLOCK - 1}"]


@pytest.mark.parametrize("size", [SMALL, LARGE])
def test_a_twin_is_copied_without_moving_its_bytes(proxy, proxied, size):
    twins = send(proxied, source("old", content(size)))
    proxy.requests.clear()
    objects = send(proxied, source("new", content(size), twins=tuple(twins)))
    assert faults(proxied, objects, "sure") == {}
    assert (sum(request.size for request in proxy.requests), proxy.seen("GET")) == (0, [])


@pytest.mark.parametrize("size", [SMALL, LARGE])
def test_a_copy_that_keeps_failing_is_sent_instead(proxy, impatient, size):
    twins = send(impatient, source("old", content(size)))
    fault = proxy.inject("500", ATTEMPTS, method="PUT", match="data/new")
    send(impatient, source("new", content(size), twins=tuple(twins)), jobs=1)
    assert (impatient.get("data/new"), unfinished(impatient)) == (content(size), 0)
    assert fault.hits == len([r for r in proxy.requests if r.has("x-amz-copy-source")])


def test_a_store_that_never_answers_is_waited_for_once(proxy, impatient):
    proxy.inject("reset", None)
    with pytest.raises(TransientStoreError):
        send(impatient, source("a", b""), source("b", b""), jobs=1)
    assert len(proxy.requests) <= ATTEMPTS
    proxy.heal()
    assert impatient.get("data/a") is None


def test_many_objects_are_looked_for_by_a_listing_and_the_rest_singly(proxy, proxied):
    objects = send(proxied, *(source(str(number), b"x") for number in range(60)))
    proxied.delete(["data/7"])
    proxied.put("data/8", b"longer")
    proxy.requests.clear()

    assert absent_keys(proxied, objects) == {"data/7", "data/8"}
    assert len(proxy.seen("HEAD")) == 2
