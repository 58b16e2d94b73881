import pytest

from ckptflow.settings import S3Options
from ckptflow.stores.locations import open_store
from ckptflow.stores.traits import Proof
from ckptflow.transfer import hashing
from tests.stores.helpers import BLOCK


@pytest.fixture(autouse=True)
def _small_blocks(monkeypatch):
    monkeypatch.setattr(hashing, "BLOCK_SIZE", BLOCK)


@pytest.fixture(params=["folder", "minio", "tls"])
def place(request, tmp_path):
    if request.param == "folder":
        return str(tmp_path / "archive")
    return request.getfixturevalue(f"{request.param}_location")


@pytest.fixture
def store(place):
    return open_store(place)


@pytest.fixture
def proxied(minio_server, proxy):
    """A store behind the proxy, past its first contact and its probe, which moto fails."""
    store = open_store(proxy.location, s3=S3Options(timeout=2))
    assert store.traits.proof() is Proof.CRC32
    proxy.requests.clear()
    return store
