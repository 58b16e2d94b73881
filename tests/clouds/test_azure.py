"""What only Azure has. No test runs its default chain of credentials."""

import ssl

import azure.identity as identity
import pytest
from azure.core.credentials import AccessToken
from azure.core.exceptions import ClientAuthenticationError

from ckptflow.errors import AccessDeniedError, ColdObjectError, StoreError, TransientStoreError
from ckptflow.stores import proven
from ckptflow.stores.azure import clients
from tests.clouds.azure import Azure
from tests.clouds.conftest import BLOCK
from tests.clouds.servers import ACCOUNT, KEY
from tests.clouds.test_buckets import filled, opened, parts_of
from tests.minio import _make_certificate
from tests.proxy import Proxy
from tests.support import Archive, Trainer, contents

pytestmark = pytest.mark.slow
either = pytest.mark.parametrize(
    "cloud", ["azure", pytest.param("azurite", marks=pytest.mark.stores)], indirect=True
)


@pytest.fixture
def use(monkeypatch):
    def use(**variables):
        monkeypatch.setattr(identity, "DefaultAzureCredential", Nobody)
        monkeypatch.delenv("AZURE_STORAGE_CONNECTION_STRING")
        for name, value in variables.items():
            monkeypatch.setenv(f"AZURE_STORAGE_{name}", value)

    return use


class Nobody:
    def get_token(self, *scopes, **options):
        raise ClientAuthenticationError("secret")


@either
@pytest.mark.parametrize(("name", "key"), [("ACCOUNT", "KEY"), ("ACCOUNT_NAME", "ACCOUNT_KEY")])
def test_an_account_with_its_key(cloud, proxy, use, name, key):
    use(**{name: ACCOUNT, key: KEY}, SERVICE_ENDPOINT=f"{proxy.endpoint}/{ACCOUNT}")
    assert opened(cloud).list("").objects == []
    assert proxy.requests[0].headers["authorization"].startswith(f"SharedKey {ACCOUNT}:")


@either
def test_a_signature_is_sent_and_never_shown(cloud, proxy, use, caplog):
    caplog.set_level("INFO")
    use(
        ACCOUNT=ACCOUNT,
        SAS_TOKEN="?sv=1&sig=secret",
        SERVICE_ENDPOINT=f"{proxy.endpoint}/{ACCOUNT}",
    )
    for fault in ("reset", "forbidden", "500"):
        proxy.inject(fault)
        with pytest.raises(StoreError) as info:
            opened(cloud).head("a")
        assert "secret" not in str(info.value) + caplog.text
    assert all("sig=secret" in request.target for request in proxy.requests)


@pytest.mark.stores
def test_a_wrong_key_is_denied(azurite, monkeypatch):
    monkeypatch.setenv(azurite.variable, azurite.address(azurite.server.port).replace(KEY, "AAAA"))
    with pytest.raises(AccessDeniedError):
        opened(azurite).head("a")


def test_a_token_goes_to_a_trusted_endpoint(azure, use, tmp_path, monkeypatch):
    class Somebody:
        def get_token(self, *scopes, **options):
            return AccessToken(" ".join(scopes), 2**40)

    server, context = Azure(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate := _make_certificate(tmp_path), tmp_path / "private.key")
    server.socket = context.wrap_socket(server.socket, server_side=True)
    server.containers, server.token = azure.server.containers, "https://storage.azure.com/.default"
    use(ACCOUNT=ACCOUNT, SERVICE_ENDPOINT=f"https://127.0.0.1:{server.port}/{ACCOUNT}")
    monkeypatch.setattr(identity, "DefaultAzureCredential", Somebody)
    with server:
        bucket = opened(azure)
        with pytest.raises(StoreError, match="not trusted"):
            bucket.list("")
        monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(certificate))
        assert bucket.list("").objects == [] and bucket.is_encrypted


def test_no_token_is_an_outage_only_if_there_was_one(azure, use):
    use(ACCOUNT=ACCOUNT, SERVICE_ENDPOINT=f"https://127.0.0.1:{azure.server.port}/{ACCOUNT}")
    with pytest.raises(AccessDeniedError, match="az login"):
        opened(azure).list("")
    proven.note_opened(azure.uri)
    with pytest.raises(TransientStoreError, match="credential service"):
        opened(azure).list("")


def test_an_account_alone_names_its_endpoint(use):
    use(ACCOUNT=ACCOUNT)
    assert clients.service().url == f"https://{ACCOUNT}.blob.core.windows.net/"  # with no request


@pytest.mark.parametrize(
    ("variables", "remedy"),
    [
        ({}, "Set AZURE_STORAGE_ACCOUNT"),
        ({"ACCOUNT": "Not A Name"}, "bare name"),
        ({"CONNECTION_STRING": "secret"}, "is malformed"),
        ({"ACCOUNT": ACCOUNT, "KEY": "secret"}, "key is malformed"),
        ({"ACCOUNT": ACCOUNT}, "form https://host"),
    ],
)
def test_bad_variables_are_named(azure, use, variables, remedy):
    use(**variables, SERVICE_ENDPOINT=f"http://127.0.0.1:{azure.server.port}/{ACCOUNT}")
    with pytest.raises(StoreError, match=remedy) as info:
        opened(azure).list("")
    assert "secret" not in str(info.value) and not isinstance(info.value, TransientStoreError)


def test_folders_of_a_hierarchical_namespace_are_no_objects(azure):
    azure.server.is_hierarchical = True
    store = Archive(azure.location).store
    store.put("a/b/c", b"x")
    assert (store.list(""), store.head("a/b"), store.get("a")) == ({"a/b/c": 1}, None, None)
    store.abort_uploads("")
    assert "team/archive/a/b" in azure.names("")


@either
def test_the_archive_tier_is_thawed_for_a_restore(cloud):
    archive, trainer = Archive(cloud.location), Trainer("exp", size=2 * BLOCK).save(10)
    archive("archive", "exp", "--storage-class", "Archive")
    assert "sound" in archive("verify").out
    restore = ("restore", "exp", "--copy", "--to", "back")

    assert "15 hours" in archive(*restore, status=3).err
    if hasattr(cloud.server, "end_thaws"):  # Azurite's take no time
        archive(*restore, status=3)
        cloud.server.end_thaws()
    archive(*restore)

    assert contents("back", "checkpoint-10") == contents(trainer.folder, "checkpoint-10")


def test_a_blob_in_the_archive_tier_counts_only_for_the_same_bytes(azure, monkeypatch):
    with Proxy(azure.server.port) as proxy:
        azure.point_at(proxy.server_port, monkeypatch)
        bucket, fault = opened(azure), proxy.inject("lost_reply", **azure.commit_request)
        for resume in (False, True):
            writer = filled(bucket, parts_of(2), storage_class="Archive", resume=resume)
            writer.commit()
            assert fault.hits and writer.etag == bucket.head("big").etag
        with pytest.raises(ColdObjectError, match="other bytes"):
            filled(bucket, parts_of(2, seed=1)).commit()


def test_doctor_sees_versions_and_soft_delete(azure):
    assert "7 days" in {c.name: c.message for c in opened(azure).diagnose(None)}["versioning"]
    azure.server.is_versioned = True
    bucket = opened(azure)
    assert {c.name: c.verdict for c in bucket.diagnose(None)}["versioning"] == "unknown"
    assert bucket.traits.keeps_deleted()
