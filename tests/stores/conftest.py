import sys

import pytest

from ckptflow.settings import S3Options
from ckptflow.stores.locations import open_store
from ckptflow.transfer import hashing
from tests.stores.helpers import BLOCK


@pytest.fixture(autouse=True)
def _small_blocks(monkeypatch):
    monkeypatch.setattr(hashing, "BLOCK_SIZE", BLOCK)


@pytest.fixture
def plain_route(monkeypatch):
    """As if botocore no longer had what the fast route imports."""
    monkeypatch.setitem(sys.modules, "ckptflow.stores.s3.fast_route", None)


@pytest.fixture(params=["folder", "minio", "tls", "minio-plain", "tls-plain"])
def place(request, tmp_path):
    if request.param == "folder":
        return str(tmp_path / "archive")
    server, _, plain = request.param.partition("-")
    if plain:
        request.getfixturevalue("plain_route")
    return request.getfixturevalue(f"{server}_location")


@pytest.fixture
def store(place):
    return open_store(place)


@pytest.fixture
def proxied(minio_server, proxy):
    """A store behind the proxy, past its first contact and its probe, which moto fails."""
    store = open_store(proxy.location, s3=S3Options(timeout=2))
    assert store.verifies_checksums()
    proxy.requests.clear()
    return store
