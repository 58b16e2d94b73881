import pytest

from ckptflow.stores.locations import open_store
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
def proxied(proxy):
    """A store behind the proxy, past its first contact and its probe."""
    store = open_store(proxy.location)
    assert store.verifies_checksums()
    proxy.requests.clear()
    return store
