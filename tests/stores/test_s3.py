"""Setting S3 up, rightly and wrongly, and the stores that differ from MinIO."""

import json
import socket
import traceback
from datetime import UTC, datetime, timedelta
from pathlib import Path

import boto3
import pytest

from ckptflow.errors import (
    AccessDeniedError,
    ColdObjectError,
    StoreError,
    TransientStoreError,
)
from ckptflow.settings import S3Options
from ckptflow.stores.locations import open_store
from ckptflow.stores.s3.connections import Connection
from ckptflow.stores.s3.route import Route
from ckptflow.transfer import hashing
from ckptflow.transfer.download import download
from ckptflow.transfer.objects import Download, TransferOptions
from ckptflow.transfer.pacing import unreported
from ckptflow.workdir.incoming import IncomingFile
from tests.minio import ACCESS_KEY, SECRET_KEY, free_port, running_minio
from tests.stores.helpers import (
    BLOCK,
    LARGE,
    SMALL,
    address,
    content,
    faults,
    fetch,
    interrupt,
    plain_client,
    send,
    source,
    unfinished,
)
from tests.support import ckptflow


@pytest.fixture
def routed(monkeypatch):
    """The method and key of each request for a single object."""
    requests, route_send = [], Route.send

    def recording(self, method, key, *rest):
        requests.extend([(method, key.removeprefix("team/archive/"))] if key else [])
        return route_send(self, method, key, *rest)

    monkeypatch.setattr(Route, "send", recording)
    return requests


@pytest.mark.parametrize(
    ("variables", "kind", "message"),
    [
        ({"AWS_SECRET_ACCESS_KEY": "wrongsecret"}, AccessDeniedError, "credentials are wrong"),
        ({"AWS_ACCESS_KEY_ID": "wrongkey"}, AccessDeniedError, "credentials are wrong"),
        ({"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""}, AccessDeniedError, "no usable"),
        ({"AWS_PROFILE": "absent"}, AccessDeniedError, "absent"),
        ({"AWS_ENDPOINT_URL": "127.0.0.1 9000"}, StoreError, "not a valid URL"),
        ({"AWS_ENDPOINT_URL": "http://127.0.0.1:{}"}, TransientStoreError, "cannot be reached"),
    ],
)
def test_a_wrong_set_up_is_explained(minio_location, monkeypatch, variables, kind, message):
    for name, value in variables.items():
        monkeypatch.setenv(name, value.format(free_port()))
    store = open_store(minio_location, s3=S3Options(timeout=0.5))
    for use in (lambda: store.get("a"), lambda: send(store, source("a", b""))):
        with pytest.raises(StoreError, match=message) as caught:
            use()
        assert type(caught.value) is kind
        shown = "".join(traceback.format_exception(caught.value))
        assert not any(text in shown for text in ("127.0.0.1", "wrongsecret", "wrongkey"))


@pytest.mark.parametrize("used_before", [False, True])
def test_a_missing_bucket_is_no_missing_key(minio_location, used_before):
    store = open_store(minio_location)
    if used_before:
        assert store.get("a") is None
    plain_client().delete_bucket(Bucket=address(store, "a")["Bucket"])
    for use in (store.get, store.head, lambda k: store.put(k, b""), lambda k: store.list("")):
        with pytest.raises(StoreError, match="the bucket does not exist"):
            use("a")


def test_an_unknown_certificate_is_refused(tls_location, monkeypatch):
    monkeypatch.delenv("AWS_CA_BUNDLE")
    with pytest.raises(StoreError, match=r"certificate is not trusted.*AWS_CA_BUNDLE"):
        open_store(tls_location).get("a")


def test_a_name_that_is_not_utf8_is_explained(minio_location):
    with pytest.raises(StoreError, match="UTF-8"):
        open_store(minio_location).put("caf\udce9", b"")


def test_an_unknown_storage_class_is_explained(minio_location):
    with pytest.raises(StoreError, match="Check the storage class"):
        send(open_store(minio_location), source("a", b"x"), storage_class="TEPID")


@pytest.mark.slow
def test_a_refusal_in_the_middle_of_an_upload_is_heard_over_tls(tls_location, monkeypatch):
    monkeypatch.setattr(hashing, "BLOCK_SIZE", size := 32 << 20)  # more than the sockets hold
    store = open_store(tls_location)
    with pytest.raises(StoreError, match="Check the storage class"):
        send(store, source("a", bytes(size)), storage_class="TEPID")


def test_the_buckets_region_is_followed(minio_server, tmp_path, monkeypatch):
    with running_minio(tmp_path / "minio", region="eu-west-3") as server:
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.endpoint)
        monkeypatch.setenv("AWS_DEFAULT_REGION", "eu-west-3")
        plain_client().create_bucket(Bucket="paris")
        monkeypatch.setenv("AWS_DEFAULT_REGION", "us-west-2")
        store = open_store("s3://paris")
        assert fetch(store, *send(store, source("model", content(LARGE)))) == [content(LARGE)]


@pytest.mark.usefixtures("minio_server")
def test_the_environments_proxy_and_the_addressing_style_are_used(proxy, monkeypatch):
    bucket = address(open_store(proxy.location), "a")["Bucket"]
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://localhost:{free_port()}")
    monkeypatch.setenv("http_proxy", proxy.endpoint)
    monkeypatch.setenv("no_proxy", "")
    monkeypatch.setenv("NO_PROXY", "")
    store = open_store(proxy.location)
    store.put("a", b"x")
    assert store.get("a") == b"x"
    with store.bucket.client.open("GET", "a", {}) as reply:  # or each write waits for an ACK
        assert reply.connection.sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)

    Path("config").write_text("[default]\ns3 =\n  addressing_style = virtual\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", "config")
    proxy.domain = "localhost"
    assert open_store(proxy.location).get("a") == b"x"
    assert proxy.requests[-1].headers["host"].startswith(f"{bucket}.localhost:")


def test_credentials_are_refreshed(minio_location, monkeypatch):
    def issue(secret):
        fields = {"Version": 1, "AccessKeyId": ACCESS_KEY, "SecretAccessKey": secret}
        soon = datetime.now(UTC) + timedelta(minutes=5)  # near enough to be refreshed each time
        Path("issued").write_text(json.dumps(fields | {"Expiration": soon.isoformat()}))

    Path("config").write_text("[default]\ncredential_process = cat issued\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", "config")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    issue(SECRET_KEY)
    store = open_store(minio_location)
    assert store.get("a") is None
    issue("another")
    with pytest.raises(AccessDeniedError, match="credentials are wrong"):
        store.get("a")


@pytest.mark.parametrize(
    ("helper", "cause"),
    [
        ("cat issued", "have expired"),
        ("echo secret", "cannot be had"),
        ("./absent", "cannot be had"),
    ],
)
def test_a_credential_helper_that_fails_is_named(minio_location, monkeypatch, helper, cause):
    fields = {"Version": 1, "AccessKeyId": ACCESS_KEY, "SecretAccessKey": SECRET_KEY}
    Path("issued").write_text(json.dumps(fields | {"Expiration": "2020-01-01T00:00:00Z"}))
    Path("config").write_text(f"[default]\ncredential_process = {helper}\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", "config")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    with pytest.raises(AccessDeniedError, match=f"credentials {cause}.*credential_process"):
        open_store(minio_location).get("a")


def test_the_first_listing_gets_the_whole_timeout(proxy, monkeypatch):
    monkeypatch.setattr("ckptflow.stores.buckets.retries.CONTACT_SECONDS", 0.2)
    proxy.latency = 0.5
    assert open_store(proxy.location).get("a") is None


def test_temporary_credentials_work(minio_location, monkeypatch):
    role = {"RoleArn": "arn:aws:iam::123456789012:role/any", "RoleSessionName": "test"}
    issued = boto3.Session().client("sts").assume_role(**role)["Credentials"]
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", issued["AccessKeyId"])
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", issued["SecretAccessKey"])
    monkeypatch.setenv("AWS_SESSION_TOKEN", issued["SessionToken"])
    store = open_store(minio_location)
    assert fetch(store, *send(store, source("model", content(LARGE)))) == [content(LARGE)]


def test_objects_copied_by_another_tool_are_read_rather_than_condemned(minio_location):
    store, data = open_store(minio_location), content(LARGE)
    objects = send(store, source("a", data), source("b", data))
    plain_client().put_object(**address(store, "data/a"), Body=data, ChecksumAlgorithm="SHA256")
    plain_client().put_object(**address(store, "data/b"), Body=data, ChecksumAlgorithm="CRC32")
    assert faults(store, objects, "quick") == faults(store, objects, "sure") == {}


def test_unverified_checksums_force_a_read_back(moto_location, routed):
    store = open_store(moto_location)
    objects = send(store, source("small", content(SMALL)), source("large", content(BLOCK + 1)))
    reads = [("GET", "data/large"), ("GET", "data/large"), ("GET", "data/small")]
    assert sorted(request for request in routed if request[0] == "GET") == reads
    routed.clear()
    assert faults(store, objects, "sure") == {}
    assert sorted(request for request in routed if request[0] == "GET") == reads
    assert ["does not verify" in text for text in store.traits.warnings()] == [True]


def test_parts_are_resumed_copied_and_aborted_where_prefixes_work(moto_location, routed):
    store, data = open_store(moto_location), content(LARGE)
    interrupt(store, source("a", data))
    interrupt(store, source("old/abandoned", data), at=0)
    store.abort_uploads("data/old/")
    routed.clear()
    twins = send(store, source("a", data, resume=True))
    send(store, source("b", data, twins=tuple(twins)))
    assert [request for request in routed if request[0] == "PUT"] == [("PUT", "data/a")]
    assert (store.get("data/b"), unfinished(store)) == (data, 0)


@pytest.mark.parametrize(("storage_class", "hours"), [("GLACIER", 5), ("DEEP_ARCHIVE", 12)])
def test_cold_objects_are_all_thawed_at_the_first_try(moto_location, storage_class, hours):
    store, contents = open_store(moto_location), [content(SMALL), content(BLOCK + 1), b"third"]
    uploads = [source(str(n), data) for n, data in enumerate(contents)]
    objects = send(store, *uploads, storage_class=storage_class)
    store.put("manifest", b"warm")
    assert store.get("manifest") == b"warm"
    assert faults(store, objects, "quick") == faults(store, objects, "sure") == {}
    assert set(faults(store, objects, "deep").values()) == {ColdObjectError}

    wanted = [Download(stored, IncomingFile(Path("out", stored.key))) for stored in objects]
    outcomes = download(store, [wanted[:2], wanted[2:]], TransferOptions(jobs=1), unreported)
    _, error = next(outcomes)
    outcomes.close()
    assert isinstance(error, ColdObjectError)
    assert f"again in {hours} hours" in str(error)
    assert fetch(store, *objects) == contents


def test_a_cold_twin_is_sent_instead(moto_location):
    store = open_store(moto_location)
    twins = send(store, source("old", b"same"), storage_class="GLACIER")
    send(store, source("new", b"same", twins=tuple(twins)))
    assert store.get("data/new") == b"same"


def test_a_listing_of_several_pages_keeps_odd_names(minio_location, monkeypatch):
    store = open_store(minio_location)
    keys = [f"a +%é&=/{name}" for name in ("b c", "b+c", "%20", "<&>", "日本", "~*?#")]
    for key in keys:
        store.put(key, b"x")
    page = store.bucket.client.list
    monkeypatch.setattr(store.bucket.client, "list", lambda at, q: page(at, q | {"max-keys": "2"}))
    assert store.list("a +%é&=/") == dict.fromkeys(keys, 1)


def test_a_line_break_in_a_setting_is_not_sent(proxy, proxied):
    with pytest.raises(StoreError, match="storage class"):
        send(proxied, source("a", b"x"), storage_class="COLD\r\nOther: header")
    assert proxy.seen("PUT") == []


def test_connections_are_kept(minio_location, monkeypatch):
    store = open_store(minio_location)
    objects = send(store, source("a", content(LARGE)), jobs=1)
    monkeypatch.setattr("urllib3.connection.HTTPConnection.connect", pytest.fail)
    assert (store.head("b"), store.get("b"), store.head("data/a").size) == (None, None, LARGE)
    assert fetch(store, *objects, jobs=1) == [content(LARGE)]


def test_a_connection_on_which_a_write_was_refused_is_not_used_again(minio_location):
    """MinIO hangs up a moment later, and the next request would have to wait for its retry."""
    store = open_store(minio_location)
    store.put("a", b"x")
    route, key = store.bucket.client.route(), store.bucket.client.prefix + "a"
    for headers, status in (({}, 200), ({"If-None-Match": "*"}, 412)):
        reply = route.send("PUT", key, "", headers, b"y")
        assert (reply.status, reply.connection.is_closed) == (status, status == 412)
        reply.read()


def test_only_the_headers_that_are_read_are_parsed():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        theirs.sendall(
            b'HTTP/1.1 200 OK: fine\r\nETAG: "1"\r\nX-Amz-Meta-A: b\r\n folded\r\nVary: Origin\r\n'
            b"Transfer-Encoding: chunked\r\n\r\n6\r\na: b\r\n\r\n0\r\n\r\n"
        )
        (reply := Connection.response_class(ours)).begin()
        assert reply.getheaders() == [("ETAG", '"1"'), ("Transfer-Encoding", "chunked")]
        assert reply.read() == b"a: b\r\n"


@pytest.mark.parametrize("command", [("archive", "exp", "--archive"), ("latest",)])
def test_a_directory_bucket_is_refused(command):
    assert "S3 Express" in ckptflow(*command, "s3://fast--use1-az4--x-s3/exp", status=2).err
