"""When plain boto3 takes over from the fast route, and that it meets faults as well."""

import re

import pytest

from ckptflow.errors import DamagedObjectError
from ckptflow.settings import S3Options
from ckptflow.stores.locations import open_store
from ckptflow.stores.s3 import fast_route
from ckptflow.stores.s3.plain_route import PlainRoute
from tests.stores.helpers import BLOCK, SMALL, content, faults, fetch, send, source, unfinished

CONTENTS = {"small": content(SMALL), "large": content(BLOCK + 9)}


def sources():
    return [source(name, data) for name, data in CONTENTS.items()]


def route_of(store):
    return type(store.client.route())


def test_the_installed_botocore_allows_the_fast_route(minio_location):
    assert route_of(open_store(minio_location)) is fast_route.FastRoute


@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [
        (fast_route, "S3SigV4Auth", lambda: "takes other arguments"),
        (fast_route, "signed", lambda *_: {"Authorization": "signs differently"}),
        (fast_route, "Wire", lambda: "takes other arguments"),
        (fast_route, "_SCOPE", re.compile("another kind of signature")),
    ],
)
def test_a_route_that_cannot_be_built_is_replaced(minio_location, monkeypatch, owner, name, value):
    monkeypatch.setattr(owner, name, value)
    store = open_store(minio_location)
    store.put("a", b"x")
    assert (route_of(store), store.get("a"), store.warnings()) == (PlainRoute, b"x", [])


@pytest.mark.usefixtures("plain_route")
@pytest.mark.parametrize("kind", ["500", "503", "reset", "stall", "lost_reply", "flip_up"])
def test_an_upload_outlasts_a_fault(proxy, kind):
    store = open_store(proxy.location, s3=S3Options(timeout=0.5))
    injected = [proxy.inject(kind, match=target) for target in ("small", "partNumber=1")]
    objects = send(store, *sources())
    assert all(fault.hits for fault in injected)
    assert [store.get(stored.key) for stored in objects] == list(CONTENTS.values())
    assert (route_of(store), unfinished(store)) == (PlainRoute, 0)


@pytest.mark.usefixtures("plain_route")
@pytest.mark.parametrize("kind", ["500", "reset", "stall", "cut_reply", "flip_down"])
def test_a_read_outlasts_a_fault(proxy, kind):
    store = open_store(proxy.location, s3=S3Options(timeout=0.5))
    objects = send(store, *sources())
    store.put("manifest", b"content")
    injected = [proxy.inject(kind, match=name) for name in [*CONTENTS, "manifest"]]
    assert fetch(store, *objects) == list(CONTENTS.values())
    assert store.get("manifest") == b"content"
    assert all(fault.hits for fault in injected)


@pytest.mark.usefixtures("plain_route")
def test_lasting_damage_on_the_way_down_is_reported(proxy, proxied):
    proxied.put("manifest", b"content")
    proxy.inject("flip_down", None, match="manifest")
    with pytest.raises(DamagedObjectError):
        proxied.get("manifest")


@pytest.mark.usefixtures("plain_route")
def test_cold_objects_are_stored_and_confirmed(moto_location):
    store = open_store(moto_location)
    objects = send(store, *sources(), storage_class="GLACIER")
    assert faults(store, objects, "sure") == {}
    assert [store.thaw(stored.key) for stored in objects] == [5, 5]
