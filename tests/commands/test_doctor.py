"""`ckptflow doctor`, and the `[s3]` table."""

import json
import time
from pathlib import Path

import pytest

from ckptflow.config.loading import load_settings
from ckptflow.deployments import diagnosis
from ckptflow.stores.locations import open_configured
from ckptflow.stores.s3.bucket_rules import judge
from tests.flows.support import Receiver
from tests.minio import find_minio
from tests.stores.helpers import plain_client, unfinished
from tests.support import PROJECT, ckptflow


@pytest.fixture(autouse=True)
def _without_prefect(monkeypatch):
    """tests/flows/on_cloud.py tries that part."""
    monkeypatch.setattr(diagnosis, "diagnose", list)


def doctor(*arguments, status=0):
    """The messages that are not ok, by check."""
    result = ckptflow("doctor", "--json", *arguments, status=status).json
    assert result["ok"] == (status == 0)
    return {row["check"]: row["message"] for row in result["checks"] if row["status"] != "ok"}


def test_a_sound_set_up_passes_and_is_left_as_it_was(archive, trainer, tmp_path):
    # moto verifies no checksum, and never clears away unfinished uploads.
    is_moto = archive.location.startswith("s3:") and not find_minio()
    trainer.save(10)
    before = sorted(tmp_path.rglob("*"))

    assert "1 run with 1 checkpoint" in archive("doctor", "exp").out
    found = doctor("exp", "--archive", archive.location)
    assert found.keys() == ({"checksums", "lifecycle"} if is_moto else set()), found
    assert (sorted(tmp_path.rglob("*")), archive.store.list("")) == (before, {})
    assert unfinished(archive.store) == 0


def test_each_fault_is_reported_beside_the_others(trainer):
    trainer.save(10)
    Path("archive").mkdir()
    Path("file").touch()
    Path("ckptflow.toml").write_text("""
        archive = "archive"
        catalog = "file/catalog"
        sources.gone.path = "unmounted"
        sources.here = { path = "exp", prune = { keep_last = 1 } }
    """)

    found = doctor(status=3)

    assert "A file is where a folder must be" in found["access"]
    assert "unmounted" in found["runs"]
    assert "same file system" in found["prune"]


@pytest.mark.parametrize(
    ("fault", "where", "status", "check", "remedy"),
    [
        ("read_only", {}, 3, "access", "Cannot write"),
        ("forbidden", {"method": "DELETE"}, 3, "access", "Cannot delete"),
        ("forbidden", {"method": "POST"}, 3, "access", "Cannot write"),
        ("forbidden", {"method": "GET", "match": "uploads"}, 0, "uploads", "s3:ListBucketMulti"),
        ("forbidden", {"match": "lifecycle"}, 0, "lifecycle", "s3:GetLifecycleConfiguration"),
        ("ignore_checksums", {}, 0, "checksums", "neither CRC-32 nor MD5"),
    ],
)
def test_what_a_bucket_lacks_is_named(proxy, fault, where, status, check, remedy):
    proxy.inject(fault, None, **where)

    assert remedy in doctor("--archive", proxy.location, status=status)[check]


def test_a_versioned_bucket_needs_the_manuals_rule_and_keeps_no_trial(minio_location):
    client, bucket = plain_client(), {"Bucket": minio_location.split("/")[2]}
    client.put_bucket_versioning(**bucket, VersioningConfiguration={"Status": "Enabled"})
    assert "NoncurrentVersionExpiration" in doctor("--archive", minio_location)["versioning"]

    rule = {"ID": "old", "Status": "Enabled", "Filter": {"Prefix": "team/"}}
    rule["NoncurrentVersionExpiration"] = {"NoncurrentDays": 7}
    client.put_bucket_lifecycle_configuration(**bucket, LifecycleConfiguration={"Rules": [rule]})

    assert doctor("--archive", minio_location) == {}
    assert client.list_object_versions(**bucket).keys().isdisjoint({"Versions", "DeleteMarkers"})


COLD = {"Transitions": [{"Days": 30, "StorageClass": "GLACIER"}]}
TAGGED = {"Filter": {"And": {"Prefix": "llm/", "Tags": [{"Key": "kind", "Value": "data"}]}}}


@pytest.mark.parametrize(
    ("rule", "complaint"),
    [
        ({"Prefix": "", **COLD}, "moves manifests"),
        ({"Filter": {"Prefix": "llm/runs/"}, **COLD}, "moves manifests"),
        ({"Filter": {"Prefix": "logs/"}, **COLD}, None),
        (TAGGED | COLD, None),
        (TAGGED | {"Expiration": {"Days": 90}}, "only copy"),
        ({"Filter": {"Tag": {"Key": "a", "Value": "b"}}, "Expiration": {"Days": 1}}, None),
        ({"Filter": {}, "Expiration": {"ExpiredObjectDeleteMarker": True}}, None),
    ],
)
def test_lifecycle_rules_are_judged_by_what_they_select(rule, complaint):
    *found, last = judge([rule], "llm/", {"kind": "data"})

    assert [complaint in each for each in found] == [True] * bool(complaint)
    assert "AbortIncompleteMultipartUpload" in last


def test_the_manuals_rules_draw_no_complaint():
    manual = (PROJECT / "docs/storage.md").read_text()
    rules = json.loads(manual.partition("```json")[2].partition("```")[0])["Rules"]

    assert (len(rules), list(judge(rules, "llm/", {"ckptflow": "data"}))) == (2, [])


def test_a_wrong_clock_is_a_warning(archive, monkeypatch):
    now = time.time
    for module in ("folder", "buckets"):
        clock = type("Clock", (), {"time": staticmethod(lambda: now() - 600)})
        monkeypatch.setattr(f"ckptflow.stores.{module}.diagnosis.time", clock)

    assert "10 min behind" in doctor("--archive", archive.location)["clock"]


def test_the_webhook_is_called_only_when_asked_and_never_shown(monkeypatch):
    assert "needs a webhook" in ckptflow("doctor", "--test-webhook", status=2).err
    with Receiver() as receiver:
        monkeypatch.setenv("CKPTFLOW_WEBHOOK", receiver.url)
        unasked = ckptflow("doctor")
        assert receiver.messages == []
        asked = ckptflow("doctor", "--test-webhook")
        receiver.shutdown()

    assert ["ckptflow doctor" in message["text"] for message in receiver.messages] == [True]
    assert "very-secret" not in unasked.out + asked.out + asked.err


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ('sse = "aes"', "s3.sse: Input should be 'AES256'"),
        ('sse = "AES256"\nkms_key_id = "k"', "kms_key_id needs"),
        ("requester_pay = true", "Did you mean requester_pays?"),
        ('timeout = "soon"', "s3.timeout: 'soon' is not a duration"),
        ('tags = { "" = "x" }', "S3 takes 10 tags"),
    ],
)
def test_a_mistake_under_s3_is_reported_with_its_key(table, message):
    Path("ckptflow.toml").write_text(f"[s3]\n{table}")

    assert message in ckptflow("doctor", status=2).err


def test_variables_outrank_the_table_key_by_key(monkeypatch):
    Path("ckptflow.toml").write_text('[s3]\ntimeout = "1m"\nsse = "AES256"')
    monkeypatch.setenv("CKPTFLOW_S3__TIMEOUT", "5s")
    monkeypatch.setenv("CKPTFLOW_S3__TAGS", '{"Kind": "data"}')

    client = open_configured("s3://bucket", load_settings()).bucket.client

    assert (client.options.timeout, client.options.sse, client.tagging) == (
        5,
        "AES256",
        "Kind=data",
    )
