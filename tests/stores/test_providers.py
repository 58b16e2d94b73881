"""ckptflow on stand-ins that act as each provider's documents say."""

import json

import pytest

from ckptflow.errors import StoreError
from ckptflow.settings import S3Options
from ckptflow.stores.buckets import key_pace
from ckptflow.stores.locations import open_store
from tests.pipeline.rivals import eventually
from tests.shortcuts import sample
from tests.stores import cycle
from tests.stores.helpers import (
    BLOCK,
    address,
    content,
    faults,
    interrupt,
    plain_client,
    send,
    source,
)
from tests.stores.providers import PROVIDERS
from tests.support import Trainer, ckptflow, contents


@pytest.fixture
def play(minio_server, proxy, monkeypatch):
    """Each stand-in is told by how it differs from MinIO."""
    monkeypatch.setattr(key_pace, "INTERVAL", 0.05)
    monkeypatch.setenv("CKPTFLOW_S3__TIMEOUT", "10")

    def play(name):
        proxy.provider = None
        provider = PROVIDERS[name]()
        if provider.is_versioned:
            plain_client().put_bucket_versioning(
                Bucket=proxy.location.split("/")[2], VersioningConfiguration={"Status": "Enabled"}
            )
        cycle.configure(proxy.location, provider.settings)
        proxy.provider = provider
        return provider

    return play


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize("name", PROVIDERS)
def test_the_whole_cycle(play, monkeypatch, name):
    cycle.whole_cycle(monkeypatch, is_versioned=play(name).is_versioned)


@pytest.mark.parametrize("name", sample(PROVIDERS, "gcs", "ceph"))
@pytest.mark.slow
def test_eight_writers_at_once(play, name):
    play(name)
    cycle.eight_writers()


def test_a_demanded_header_is_named_and_can_come_from_a_variable(play, proxy, monkeypatch):
    play("aws")
    cycle.configure(proxy.location)
    Trainer("exp").save(10)

    assert "requester_pays under [s3]" in ckptflow("archive", "exp", status=3).err
    monkeypatch.setenv("CKPTFLOW_S3__REQUESTER_PAYS", "true")
    assert "kms_key_id" in ckptflow("doctor", status=3).out
    monkeypatch.setenv("CKPTFLOW_S3__KMS_KEY_ID", "alias/checkpoints")
    ckptflow("archive", "exp")


def test_tags_reach_sent_and_copied_data_and_nothing_else(play, proxy):
    aws = play("aws")
    options = S3Options(kms_key_id="alias/checkpoints", requester_pays=True, tags={"a b": "c/d"})
    store = open_store(proxy.location, s3=options)

    twins = send(store, source("small", b"x"), source("large", content(BLOCK + 1)))
    send(store, source("copy", b"x", twins=tuple(twins)))
    store.put("manifest", b"")

    tags = {key.rpartition("/")[2]: tags for key, tags in aws.tags.items() if "locks/" not in key}
    assert tags == dict.fromkeys(("small", "large", "copy"), "a%20b=c%2Fd") | {"manifest": None}


def test_tags_that_a_store_refuses_are_blamed(play, proxy):
    play("b2")
    with pytest.raises(StoreError, match=r"settings under \[s3\]"):
        send(open_store(proxy.location, s3=S3Options(tags={"a": "b"})), source("a", b"x"))


@pytest.mark.slow
def test_a_rule_on_the_tag_freezes_nothing_but_data(play):
    aws, trainer = play("aws"), Trainer("exp").save(10)
    ckptflow("archive", "exp")
    aws.freeze(lambda key, tags: tags == "kind=checkpoint%20data")

    ckptflow("archive", trainer.save(20).folder)
    sampled = ckptflow("verify", "--sample", "100%")
    assert ("sound" in sampled.out, "4 cold objects" in sampled.err) == (True, True)
    restore = ("restore", "exp", "--step", 10, "--to", "back")
    assert "again in 5 hours" in ckptflow(*restore, status=3).err
    aws.let_hours_pass()
    ckptflow(*restore)
    assert contents("back", "checkpoint-10") == contents("exp", "checkpoint-10")


def test_frozen_records_are_all_thawed_at_once_and_hold_up_no_upload(play):
    aws, trainer = play("aws"), Trainer("exp").save(10, 20)
    ckptflow("run", "--direct", "exp")
    aws.freeze(lambda key, tags: "/manifests/" in key or "/_data/" in key)
    manifests = sorted(key for key in aws.cold if "/manifests/" in key)

    ckptflow("archive", trainer.save(30).folder)
    refused = ckptflow("restore", "exp", "--step", 10, "--to", "back", status=3)
    assert "thaw of all such records has been requested" in refused.err
    assert (sorted(aws.thaws), len(manifests)) == (manifests, 2)
    aws.let_hours_pass()
    assert "3 versions" in ckptflow("verify").out


def test_one_write_a_second_draws_one_refusal_and_no_warning(play, proxy, monkeypatch):
    r2 = play("r2")
    monkeypatch.setattr(key_pace, "INTERVAL", 1.0)
    store = open_store(proxy.location)

    for _ in range(3):
        with store.lock("run", 10) as lock:
            lock.check()

    assert (len(r2.throttled) <= 1, store.traits.warnings()) == (True, [])
    eventually(lambda: store.get("locks/run") == b"")


@pytest.mark.parametrize("name", sample(["gcs", "ceph"], "gcs"))
def test_data_goes_with_its_md5_and_a_swap_is_still_found(play, proxy, monkeypatch, name):
    play(name)
    downloads = cycle.record_downloads(monkeypatch)
    store, data = open_store(proxy.location, s3=S3Options(timeout=2)), content(BLOCK + 1)
    flips = [proxy.inject("flip_up", match=target) for target in ("small", "partNumber=1")]
    interrupt(store, source("large", data), at=BLOCK)

    objects = send(store, source("small", b"right"), source("large", data, resume=True))

    assert all(put.has("content-md5") for put in proxy.seen("PUT", "data/"))
    assert [flip.hits for flip in flips] == [1, 1]
    assert (faults(store, objects, "sure"), downloads) == ({}, [])
    proxy.provider = None
    plain_client().put_object(**address(store, "data/small"), Body=b"wrong")
    assert faults(store, objects, "quick") == {"data/small": "corrupt"}


@pytest.mark.slow
def test_what_a_release_stored_without_md5_is_read_only_once(play, proxy, monkeypatch):
    play("ceph")
    Trainer("exp").save(10)
    ckptflow("archive", "exp")
    store = open_store(proxy.location)
    [key] = store.list("runs/exp/_meta/manifests/")
    manifest = json.loads(store.get(key))
    for file in manifest["files"]:
        file["checksum"] = "crc32:AAAAAA=="
    store.put(key, json.dumps(manifest).encode())
    downloads = cycle.record_downloads(monkeypatch)

    ckptflow("verify")
    ckptflow("verify")

    assert len(downloads) == 4
    store.put(downloads[0], bytes(store.head(downloads[0]).size))
    assert "damaged" in ckptflow("verify", status=1).out


@pytest.mark.parametrize("may_ask", sample([True, False], False))
def test_expire_claims_no_space_in_a_versioned_bucket(play, proxy, may_ask):
    play("b2")
    if not may_ask:
        proxy.inject("forbidden", None, match=r"\?versioning")
    Trainer("exp").save(10, 20, 30)
    ckptflow("archive", "exp")
    Trainer("exp").remove(10)

    for apply in ([], ["--apply"]):
        assert "That frees 0 B" in ckptflow("expire", "exp", "--keep-last", 2, *apply).out

    proxy.provider = None
    kept = plain_client().list_object_versions(Bucket=proxy.location.split("/")[2])
    keys = [each["Key"] for each in kept["Versions"] + kept["DeleteMarkers"]]
    assert [key for key in keys if "/locks/." in key] == []
