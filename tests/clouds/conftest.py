import pytest

from ckptflow.stores.azure import clients as azure_clients
from ckptflow.stores.gcs import clients as gcs_clients
from ckptflow.transfer import hashing
from tests.clouds.azure import Azure
from tests.clouds.gcs import Gcs
from tests.clouds.servers import AzurePlace, GcsPlace, azurite
from tests.proxy import Proxy

BLOCK = 1 << 16  # neither cloud has a smallest part


@pytest.fixture(autouse=True)
def _small_blocks(monkeypatch):
    monkeypatch.setattr(hashing, "BLOCK_SIZE", BLOCK)


@pytest.fixture(autouse=True)
def _new_clients():
    """An earlier test's may still be connected to its server, whose port can come again."""
    azure_clients._cached.cache_clear()
    gcs_clients._cached.cache_clear()


@pytest.fixture(scope="session")
def azurite_server(tmp_path_factory):
    with azurite(tmp_path_factory.mktemp("azurite")) as server:
        yield server


def _used(place, monkeypatch):
    place.point_at(place.server.port, monkeypatch)
    return place


@pytest.fixture
def gcs(monkeypatch):
    with Gcs() as server:
        yield _used(GcsPlace(server), monkeypatch)


@pytest.fixture
def azure(monkeypatch):
    with Azure() as server:
        yield _used(AzurePlace(server), monkeypatch)


@pytest.fixture(name="azurite")
def on_azurite(azurite_server, monkeypatch):
    return _used(AzurePlace(azurite_server), monkeypatch)


@pytest.fixture(params=["gcs", "azure", pytest.param("azurite", marks=pytest.mark.stores)])
def cloud(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def proxy(cloud, monkeypatch):
    with Proxy(cloud.server.port) as proxy:
        cloud.point_at(proxy.server_port, monkeypatch)
        yield proxy
